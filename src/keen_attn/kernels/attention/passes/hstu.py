"""The compiled functions of HSTU attention. Their two factors are `alpha` and the inverse of the divisor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.call import Call, fake_arguments
from keen_attn.kernels.attention.passes.family import Family
from keen_attn.kernels.attention.stages.finish import SplitSums
from keen_attn.kernels.attention.weights.silu import ExactSilu, Silu
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import AttentionSpec, PageNumbers, Tiling


def build(spec: AttentionSpec, family: Family) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    passes, beside = _Passes(spec, family), 3 * spec.beside
    if spec.page_rows:
        return passes.paged, fake_arguments(spec, (3, 5, beside, beside, 3), len(PageNumbers._fields))
    if spec.sweeps[0].outputs == ("out",):
        return passes.forward, fake_arguments(spec, (3,) * 4)
    return passes.backward, fake_arguments(spec, (3,) * 7)


@dataclass(frozen=True)
class _Passes:
    spec: AttentionSpec
    family: Family

    @cute.jit
    def forward(
        self, q: Any, k: Any, v: Any, out: Any, alpha: Float32, scale: Float32, numbers: tuple, stream: Any
    ) -> None:
        arguments = Silu.of(alpha, scale, _is_grouped(q, k)), ((q,), (k, v)), out, stream
        Call.of(self.spec, numbers, q, k).choose(partial(_attend, self.family), arguments)

    @cute.jit
    def paged(
        self,
        q: Any,
        cache: Any,
        k: Any,
        v: Any,
        out: Any,
        alpha: Float32,
        scale: Float32,
        numbers: tuple,
        stream: Any,
    ) -> None:
        call = Call.of(self.spec, numbers, q, cache, PageNumbers)
        columns = cache[None, 0, None, None, None], cache[None, 1, None, None, None]
        beside = (k, v) if cutlass.const_expr(self.spec.beside) else ()
        call.choose(
            partial(_attend, self.family),
            (Silu.of(alpha, scale, _is_grouped(q, cache)), ((q,), columns, beside), out, stream),
        )

    @cute.jit
    def backward(
        self,
        dout: Any,
        q: Any,
        k: Any,
        v: Any,
        dq: Any,
        dk: Any,
        dv: Any,
        alpha: Float32,
        scale: Float32,
        numbers: tuple,
        stream: Any,
    ) -> None:
        silu = ExactSilu if cutlass.const_expr(self.spec.sweeps[0].family == "sm80") else Silu
        arguments = silu.of(alpha, scale, _is_grouped(q, k)), ((q, dout), (k, v)), (dq, dk, dv), stream
        Call.of(self.spec, numbers, q, k).choose(partial(_differentiate, self.family), arguments)


def _is_grouped(q: cute.Tensor, k: cute.Tensor) -> Boolean:
    return Int32(q.shape[-2]) > Int32(k.shape[-2])


def _attend(
    family: Family,
    call: Call,
    sweeps: tuple[Tiling],
    weighting: Silu,
    operands: Any,
    out: Any,
    stream: Any,
) -> None:
    plan, destination = call.plan(sweeps[0], may_split=call.n.sums != 0), GlobalTensor.of(out)
    sums = SplitSums(call.n.sums, plan.heads, plan.sweep.tile_rows, call.spec.value_dim)
    family.attend(call.writing((out,)), plan, weighting, operands, out, sums, stream)
    sums.merge(plan, destination, weighting.value_scale, stream)


def _differentiate(
    family: Family,
    call: Call,
    sweeps: tuple[Tiling, ...],
    weighting: Silu,
    operands: Any,
    gradients: Any,
    stream: Any,
) -> None:
    marking = call.writing(gradients[:1], gradients[1:])
    if not sweeps[0].adds_dq:
        return family.differentiate(marking, sweeps, weighting, operands, gradients, None, stream)
    sums = family.query_sums(sweeps[0], call.n.sums, call.rows_q, Int32(call.q.shape[1]), call.spec.head_dim)
    family.differentiate(call, sweeps, weighting, operands, gradients, sums, stream)
    sums.round(GlobalTensor.of(gradients[0]), weighting.score_scale, stream)
    marking.make_plans([], stream)  # only now, since the rounding writes every row
