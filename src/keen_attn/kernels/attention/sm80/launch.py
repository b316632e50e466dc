"""Launching the sweeps of a pass in the warp-level family. See `passes/family.py`."""

from typing import Any

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.sm80 import sweep as kernel
from keen_attn.kernels.attention.sm80.gradient_sweep import GradientSweep
from keen_attn.kernels.attention.sm80.paired_sweep import PairedSweep
from keen_attn.kernels.attention.sm80.value_sweep import ValueSweep
from keen_attn.kernels.attention.stages.deltas import Deltas
from keen_attn.kernels.attention.stages.finish import QuerySums
from keen_attn.kernels.attention.stages.leaks import PlaneLeakSums
from keen_attn.kernels.attention.stages.plane_sums import PlaneSums
from keen_attn.kernels.attention.stages.splits import SplitSums
from keen_attn.kernels.device.tensors import GlobalTensor

find_deltas = Deltas.find


def query_sums(sweep: Any, fields: tuple, leak_fields: tuple = ()) -> QuerySums:
    return (PlaneLeakSums if leak_fields else PlaneSums)(*fields, 4 if sweep.vector_adds else 1, *leak_fields)  # type: ignore[call-arg]


def attend(
    call: Call, plan: Plan, weighting: Any, operands: Any, out: Any, sums: SplitSums | None, stream: Any
) -> None:
    call.make_plans([plan], stream)
    kernel.launch(
        call.spec, plan, weighting, ValueSweep(GlobalTensor.of(out), sums), operands, call.pages, stream
    )


def differentiate(
    call: Call, plans: Any, weighting: Any, operands: Any, gradients: Any, sums: Any, stream: Any
) -> None:
    dq, dk, dv = map(GlobalTensor.of, gradients)
    for plan in plans:
        by_keys, kind = plan.sweep.by_keys, PairedSweep if plan.sweep.paired else GradientSweep
        work = kind(dk, dv, sums if plan.sweep.adds_dq else None) if by_keys else kind(dq, None, None)
        kernel.launch(call.spec, plan, weighting, work, operands[::-1] if by_keys else operands, None, stream)
