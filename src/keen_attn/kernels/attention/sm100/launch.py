"""Launching the sweeps of a pass on datacenter Blackwell. See `passes/family.py`."""

from typing import Any

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.sm100 import deltas
from keen_attn.kernels.attention.sm100 import sweep as kernel
from keen_attn.kernels.attention.sm100.compute import Results
from keen_attn.kernels.attention.stages.splits import SplitSums
from keen_attn.kernels.device.tensors import GlobalTensor

find_deltas = deltas.find


def attend(
    call: Call, plan: Plan, weighting: Any, operands: Any, out: Any, sums: SplitSums | None, stream: Any
) -> None:
    call.make_plans([plan], stream)
    kernel.launch(
        call.spec, plan, weighting, Results((GlobalTensor.of(out),), sums), operands, call.pages, True, stream
    )


def differentiate(
    call: Call, plans: Any, weighting: Any, operands: Any, gradients: Any, sums: None, stream: Any
) -> None:
    outputs = dict(zip(("dq", "dk", "dv"), map(GlobalTensor.of, gradients), strict=True))
    for plan in plans:
        sweep = plan.sweep
        rows, columns = operands[::-1] if sweep.by_keys else operands
        results = Results(tuple(outputs[name] for name in sweep.outputs), None)
        # Softmax's `dk` needs the remainders that the sweep by queries leaves.
        waits = plan is plans[0] or (call.spec.softmax and "dk" in sweep.outputs)
        own = rows[: 1 + sweep.differentiates], columns
        kernel.launch(call.spec, plan, weighting, results, own, None, waits, stream)
