"""The passes of HSTU attention. A call's two factors are `alpha` and the inverse of the divisor."""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.passes.family import Launches
from keen_attn.kernels.attention.weights.silu import ExactSilu, ModifiedSilu, Silu
from keen_attn.kernels.device.tensors import GlobalTensor


def _silu(call: Call, kind: type[Silu]) -> Silu:
    silu = kind.of(call.factors[0], call.factors[1], Int32(call.q.shape[-2]) > Int32(call.k.shape[-2]))
    return (
        silu if (modifier := call.modifier(call.factors[0])) is None else ModifiedSilu.around(silu, modifier)
    )


def forward(call: Call, v: cute.Tensor) -> tuple[Silu, tuple[GlobalTensor, ...]]:
    """The weighting, and what it saves."""
    return _silu(call, Silu), ()


def differentiate(
    family: Launches, call: Call, sweeps: Any, operands: Any, out: Any, gradients: Any, stream: Any
) -> None:
    weighting = _silu(call, ExactSilu if sweeps[0].family == "sm80" else Silu)
    marking = call.writing(gradients[:1], gradients[1:])
    if not sweeps[0].adds_dq:
        plans = marking.planned(sweeps, stream)
        return family.differentiate(call, plans, weighting, operands, gradients, None, stream)
    sums = family.query_sums(sweeps[0], (call.sums, call.rows_q, Int32(call.q.shape[-2]), call.spec.dq_width))
    plans = call.planned(sweeps, stream, sums)
    family.differentiate(call, plans, weighting, operands, gradients, sums, stream)
    length = call.lengths[0] if call.spec.padded else None
    sums.round(GlobalTensor.of(gradients[0]), weighting.score_scale, stream, length)
    marking.make_plans([], stream)  # only now, since the rounding writes every row
