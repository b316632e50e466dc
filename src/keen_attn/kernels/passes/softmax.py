"""The compiled functions of softmax attention. Their two factors are `scale * log2(e)` and `scale`.

Tensors are `[batch, rows, heads, width]`. Packed ones have a batch of 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.anchored import Anchored
from keen_attn.kernels.common.call import Call, fake_arguments
from keen_attn.kernels.common.centres import Centres
from keen_attn.kernels.common.finish import Destination
from keen_attn.kernels.common.group_sums import GroupSums
from keen_attn.kernels.common.leaks import LeakSums, Repair
from keen_attn.kernels.common.softmax import Notes, Softmax
from keen_attn.kernels.passes.family import Family
from keen_attn.kernels.specs import AttentionSpec, SoftmaxNumbers, Tiling


def build(spec: AttentionSpec, family: Family) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    passes = _Passes(spec, family)
    function, count = (passes.forward, 4) if spec.sweeps[0].outputs == ("out",) else (passes.backward, 8)
    return function, fake_arguments(spec, (4,) * count, len(SoftmaxNumbers._fields))


@dataclass(frozen=True)
class _Passes:
    spec: AttentionSpec
    family: Family

    @cute.jit
    def forward(
        self, q: Any, k: Any, v: Any, out: Any, factor: Float32, scale: Float32, numbers: tuple, stream: Any
    ) -> None:
        call = Call.of(self.spec, numbers, q, k, SoftmaxNumbers)
        operands = _skewed(q), _skewed(k, v)
        call.choose(
            partial(_attend, self.family),
            (_softmax(call, v, factor, scale, call.n.sums), operands, *_skewed(out), stream),
        )

    @cute.jit
    def backward(
        self,
        q: Any,
        k: Any,
        v: Any,
        dout: Any,
        out: Any,
        dq: Any,
        dk: Any,
        dv: Any,
        factor: Float32,
        scale: Float32,
        numbers: tuple,
        stream: Any,
    ) -> None:
        call = Call.of(self.spec, numbers, q, k, SoftmaxNumbers)
        call.choose(
            partial(_differentiate, self.family),
            (_skewed(q, k, v, dout, out), _skewed(dq, dk, dv), factor, scale, stream),
        )


def _softmax(call: Call, v: cute.Tensor, factor: Float32, scale: Float32, centres: Int64) -> Softmax:
    fields = factor, 1.0 / factor, scale, Notes(call.more.stats, call.rows_q), Notes(centres, call.rows_q)
    return (
        Anchored(*fields, Int32(call.q.shape[2]), Int32(v.shape[3]))
        if call.spec.anchored
        else Softmax(*fields)
    )


def _differentiate(
    family: Family,
    call: Call,
    sweeps: tuple[Tiling, ...],
    inputs: Any,
    gradients: Any,
    factor: Float32,
    scale: Float32,
    stream: Any,
) -> None:
    (q, k, v, dout, out), spec, sums, centres = inputs, call.spec, None, call.n.sums
    heads, lengths = Int32(q.shape[2]), (Int32(q.shape[1]), Int32(k.shape[1]))
    if spec.anchored:
        sums = _leak_sums(call, sweeps[0])
        centres = sums.patch_at(sums.key_heads, Int32(0), Int32(0))
    softmax = _softmax(call, v, factor, scale, centres)
    operands = Destination.of(dout), Destination.of(out)
    shape = spec.value_dim, sweeps[0].score_parts, sweeps[0].family == "sm80"
    family.find_centres(Centres(softmax, *operands, lengths[0], heads, sums, *shape), stream)
    family.differentiate(call, sweeps, softmax, ((q, dout), (k, v)), gradients, sums, stream)
    if sums is not None and isinstance(softmax, Anchored):
        dq, dk, dv = map(Destination.of, gradients)
        if sums.groups is not None:
            sums.groups.round(dk, dv, scale, lengths[1], stream)
        Repair(softmax, sums, lengths, Destination.of(q), Destination.of(k), dq, dk).run(stream)


def _leak_sums(call: Call, sweep: Tiling) -> LeakSums:
    problem, spec, address, groups = call.plan(sweep).problem, call.spec, call.n.sums, None
    key_heads = Int32(call.k.shape[2])
    if sweep.adds_dq:
        keys = ptx.select(problem.members < problem.group, problem.rows_k, 0)
        groups = GroupSums.at(address, keys, key_heads, (spec.head_dim, spec.value_dim))
        address = groups.end
    return LeakSums(address, call.rows_q, problem.heads, spec.head_dim, problem.rows_k, key_heads, groups)


def _skewed(*tensors: cute.Tensor) -> tuple[cute.Tensor, ...]:
    """With the leading stride that `Problem.padded` describes."""

    def skewed(x: cute.Tensor) -> cute.Tensor:
        skew = ptx.select(Int32(x.shape[0]) == 1, 0, x.stride[0] - ptx.wide(x.shape[1], x.stride[1]), Int64)
        return cute.make_tensor(x.iterator, cute.make_layout(x.shape, stride=(skew, *x.stride[1:])))

    return tuple(map(skewed, tensors))


def _attend(
    family: Family, call: Call, sweeps: tuple[Tiling], softmax: Softmax, operands: Any, out: Any, stream: Any
) -> None:
    family.attend(call, call.plan(sweeps[0]), softmax, operands, out, None, None, stream)
