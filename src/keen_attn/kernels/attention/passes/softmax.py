"""The compiled functions of softmax attention. Their two factors are `scale * log2(e)` and `scale`.

Tensors are `[batch, rows, heads, width]`. Packed ones have a batch of 1.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from keen_attn.kernels.attention.call import Call, fake_arguments
from keen_attn.kernels.attention.passes.family import Family
from keen_attn.kernels.attention.schedule.plan import Redo
from keen_attn.kernels.attention.stages.deltas import Anchoring, Deltas
from keen_attn.kernels.attention.stages.gain import Sizes, find_gains
from keen_attn.kernels.attention.stages.group_sums import GroupSums
from keen_attn.kernels.attention.stages.leaks import LeakSums, Repair
from keen_attn.kernels.attention.stages.mean_keys import Deferred
from keen_attn.kernels.attention.stages.verdicts import Judge
from keen_attn.kernels.attention.weights.anchored import Anchored
from keen_attn.kernels.attention.weights.rests import Rests
from keen_attn.kernels.attention.weights.softmax import RowStats, Softmax, lift_of
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import ROW_STATS_BYTES, AttentionSpec, SoftmaxNumbers, Tiling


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
        call.choose(partial(_attend, self.family), (_skewed(q, k, v), *_skewed(out), factor, scale, stream))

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


def _softmax(call: Call, factor: Float32, scale: Float32, deltas: Int64, kind: Any = Softmax) -> Softmax:
    row_stats = RowStats(call.more.stats, call.rows_q), RowStats(deltas, call.rows_q)
    lift = lift_of(call.q.element_type)
    return kind(factor, 1.0 / factor, scale, *row_stats, call.more.gains, lift, call.modifications)


def _anchored(call: Call, softmax: Softmax, v: cute.Tensor, deltas: Int64) -> Anchored:
    """What the forward saves has, for each query and head: 16 bytes for `stats`, 16 of anchors, the rest."""
    heads = Int32(call.q.shape[2])
    anchors, rests = (call.more.stats + ptx.wide(heads, call.rows_q) * size for size in (16, 32))
    fields: dict[str, Any] = vars(softmax) | {"deltas": RowStats(deltas, call.rows_q)}
    return Anchored(**fields, anchors=anchors, rests=Rests.of(rests, heads, v.shape[3], v.element_type))


def _attend(
    family: Family,
    call: Call,
    sweeps: tuple[Tiling],
    inputs: Any,
    out: Any,
    factor: Float32,
    scale: Float32,
    stream: Any,
) -> None:
    (q, k, v), softmax = inputs, _softmax(call, factor, scale, call.n.sums)
    results = [out, _by_heads(call, call.more.stats, ROW_STATS_BYTES)]
    if call.spec.anchored:
        softmax = _anchored(call, softmax, v, call.n.sums)
        results.append(_by_heads(call, softmax.anchors, 16))
    family.attend(
        call.writing(tuple(results)), call.plan(sweeps[0]), softmax, ((q,), (k, v)), out, None, stream
    )


def _by_heads(call: Call, address: Int64, size: int) -> GlobalTensor:
    """`[heads, rows]` records of that size, unless the forward saves nothing."""
    width = ptx.select(call.more.stats == 0, 0, size // 2)
    return GlobalTensor(address, Int64(size), ptx.wide(call.rows_q, size), width, None, call.q.element_type)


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
    """Its scratch has any `LeakSums`, and the deltas. When anchored, then those deltas, and estimates."""
    (q, k, v, dout, out), spec, problem = inputs, call.spec, call.problem
    operands, marking = ((q, dout), (k, v)), call.writing(gradients[:1], gradients[1:])
    lengths, defers = (Int32(q.shape[1]), Int32(k.shape[1])), spec.anchored or spec.wide
    sums = _leak_sums(call, sweeps[0]) if defers else None
    softmax = _softmax(
        call, factor, scale, call.n.sums if sums is None else sums.end, Deferred if defers else Softmax
    )
    if softmax.lift:
        _find_gains(call, dout, v, softmax.lift, stream)

    shape = spec.value_dim, sweeps[0].score_parts, sweeps[0].family == "sm80"
    deltas = partial(Deltas, softmax, GlobalTensor.of(dout), GlobalTensor.of(out), lengths[0], problem.heads)
    if sums is None or not spec.anchored:
        family.find_deltas(deltas(None, None, *shape), stream)
        return family.differentiate(marking, sweeps, softmax, operands, gradients, sums, stream)

    anchored = _anchored(call, softmax, v, softmax.deltas.at(problem.heads, Int32(0)))
    family.find_deltas(deltas(anchored.rests, Anchoring(anchored, sums), *shape), stream)
    family.differentiate(call, sweeps, anchored, operands, gradients, sums, stream)
    dq, dk, dv = map(GlobalTensor.of, gradients)
    if sums.groups is not None:
        sums.groups.round(dk, dv, softmax, lengths[1], stream)
    estimates, verdicts = anchored.deltas.at(problem.heads, Int32(0)), Redo(sums.verdicts, problem.heads, 0)
    judge = Judge(problem, estimates, verdicts, call.more.tally, q.element_type)
    Repair(anchored, sums, judge, lengths, GlobalTensor.of(q), GlobalTensor.of(k), dq, dk).run(stream)

    redoing = dataclasses.replace(marking, verdicts=sums.verdicts)
    family.differentiate(redoing, spec.redo, softmax, operands, gradients, sums, stream)


def _find_gains(call: Call, dout: cute.Tensor, v: cute.Tensor, lift: int, stream: Any) -> None:
    def sizes(address: Int64, x: cute.Tensor, rows: Int32) -> Sizes:
        return Sizes(address, GlobalTensor.of(x), Int32(x.shape[2]), rows, Int32(x.shape[1]), width)

    problem, width = call.problem, call.spec.value_dim
    of_dout = sizes(call.more.gains, dout, problem.rows_q)
    find_gains(problem, of_dout, sizes(of_dout.at(problem.heads, 0), v, problem.rows_k), lift, stream)


def _leak_sums(call: Call, sweep: Tiling) -> LeakSums:
    problem, spec, address, groups = call.plan(sweep).problem, call.spec, call.n.sums, None
    key_heads = Int32(call.k.shape[2])
    if sweep.adds_dq:
        keys = ptx.select(problem.members < problem.group, problem.rows_k, 0)
        groups = GroupSums.at(address, keys, key_heads, (spec.head_dim, spec.value_dim))
        address = groups.end
    patched = problem.rows_k if spec.anchored else Int32(0)
    return LeakSums(
        address, call.rows_q, problem.heads, spec.head_dim, patched, key_heads, problem.batch, groups
    )


def _skewed(*tensors: cute.Tensor) -> tuple[cute.Tensor, ...]:
    """With the leading stride that `Problem.padded` describes."""

    def skewed(x: cute.Tensor) -> cute.Tensor:
        skew = ptx.select(Int32(x.shape[0]) == 1, 0, x.stride[0] - ptx.wide(x.shape[1], x.stride[1]), Int64)
        return cute.make_tensor(x.iterator, cute.make_layout(x.shape, stride=(skew, *x.stride[1:])))

    return tuple(map(skewed, tensors))
