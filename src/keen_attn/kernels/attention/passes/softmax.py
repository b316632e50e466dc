"""The passes of softmax attention. A call's two factors are `scale * log2(e)` and `scale`."""

import dataclasses
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.passes.family import Launches
from keen_attn.kernels.attention.schedule.plan import Redo
from keen_attn.kernels.attention.stages.bias_anchors import Relearning, add_anchors
from keen_attn.kernels.attention.stages.deltas import Anchoring, Deltas
from keen_attn.kernels.attention.stages.gain import Sizes, find_gains
from keen_attn.kernels.attention.stages.group_sums import GroupSums
from keen_attn.kernels.attention.stages.leaks import LeakSums, Repair
from keen_attn.kernels.attention.stages.mean_keys import Deferred
from keen_attn.kernels.attention.stages.normalisers import sum_pulls
from keen_attn.kernels.attention.stages.verdicts import Judge
from keen_attn.kernels.attention.weights.anchored import Anchored
from keen_attn.kernels.attention.weights.capped import Capped
from keen_attn.kernels.attention.weights.forward import SLOPE_ROOM, lift_of
from keen_attn.kernels.attention.weights.rests import Rests
from keen_attn.kernels.attention.weights.row_stats import RowStats
from keen_attn.kernels.attention.weights.scaled import Scaled, Scales
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.attention.weights.terms import Extras
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import ROW_STATS_BYTES, Tiling


def _softmax(call: Call, v: cute.Tensor, deltas: Int64, kind: Any = Softmax) -> Softmax:
    (factor, scale), gains = call.factors[:2], call.at.scratch + call.n.gains
    row_stats = RowStats(call.at.stats, call.rows_q), RowStats(deltas, call.rows_q)
    scoring, lift = call.scoring, lift_of(v.element_type, call.spec.bends)
    extras = Extras(call.modifier(scale), scoring.dropout, scoring.at.get("sink"), scoring.at.get("dlse"))
    if extras.modifier is not None and call.spec.bends:  # bent scores are scaled already
        factor = extras.modifier.exponent_factor
    return kind(factor, 1.0 / factor, scale, *row_stats, gains, lift, extras)


def _anchored(call: Call, softmax: Softmax, v: cute.Tensor, deltas: Int64) -> Anchored:
    """What the forward saves has, for each query and head: 16 bytes for `stats`, 16 of anchors, the rest."""
    heads = Int32(call.q.shape[-2])
    anchors, rests = (call.at.stats + ptx.wide(heads, call.rows_q) * size for size in (16, 32))
    fields: dict[str, Any] = vars(softmax) | {"deltas": RowStats(deltas, call.rows_q)}
    anchored = Anchored(**fields, anchors=anchors, rests=Rests.of(rests, heads, v.shape[-1], v.element_type))
    return Capped.of(anchored, softmax.deltas) if softmax.is_capped else anchored


def forward(call: Call, v: cute.Tensor) -> tuple[Softmax, tuple[GlobalTensor, ...]]:
    """The weighting, and what it saves."""
    softmax, stats = _softmax(call, v, call.sums), _by_heads(call, call.at.stats, ROW_STATS_BYTES)
    if call.spec.quantised and not call.spec.decodes:
        softmax = Scaled(**vars(softmax), scales=Scales.of(call.scoring.at, call.factors[-1]))
    if not call.spec.anchored:
        return softmax, (stats,)
    anchored = _anchored(call, softmax, v, call.sums)
    return anchored, (stats, _by_heads(call, anchored.anchors, 16))


def _by_heads(call: Call, address: Int64, size: int) -> GlobalTensor:
    """`[heads, rows]` records of that size, unless the forward saves nothing."""
    width = ptx.select(call.at.stats == 0, 0, size // 2)
    return GlobalTensor(address, Int64(size), ptx.wide(call.rows_q, size), width, None, call.q.element_type)


def differentiate(
    family: Launches, call: Call, sweeps: Any, operands: Any, out: Any, gradients: Any, stream: Any
) -> None:
    softmax = _differentiate(family, call, sweeps, operands, out, gradients, stream)
    if "sink" in call.spec.extras:
        sum_pulls(softmax, call.scoring.at["pulls"], call.problem.heads, stream)


def _differentiate(
    family: Launches, call: Call, sweeps: Any, operands: Any, out: Any, gradients: Any, stream: Any
) -> Softmax:
    """Its scratch has any `LeakSums`, and the deltas. When anchored, then those deltas, and estimates."""
    ((q, dout), (k, v)), spec, problem = operands, call.spec, call.problem
    marking, lengths = call.writing(gradients[:1], gradients[1:]), call.lengths
    sums = _leak_sums(family, call, sweeps[0]) if spec.anchored or spec.wide else None
    defers = any(sweep.outputs == ("out",) for sweep in spec.all_sweeps)
    softmax = _softmax(call, v, call.sums if sums is None else sums.end, Deferred if defers else Softmax)
    if softmax.lift:
        _find_gains(call, dout, v, softmax, stream)

    shape = spec.value_dim, sweeps[0].score_parts, sweeps[0].family == "sm80"
    deltas = partial(Deltas, softmax, GlobalTensor.of(dout), GlobalTensor.of(out), lengths[0], problem.heads)
    if sums is None or not spec.anchored:
        plans = marking.planned(sweeps, stream)
        if sweeps[0].finds_deltas:
            operands = (q, dout, out), (k, v)
        else:
            family.find_deltas(deltas(None, None, *shape), stream)
        family.differentiate(call, plans, softmax, operands, gradients, sums, stream)
        return softmax

    anchored = _anchored(call, softmax, v, softmax.deltas.at(problem.heads, Int32(0)))
    plans = call.planned(sweeps, stream)
    family.find_deltas(deltas(anchored.rests, Anchoring(anchored, sums), *shape), stream)
    family.differentiate(call, plans, anchored, operands, gradients, sums, stream)
    dq, dk, dv = map(GlobalTensor.of, gradients)
    if sums.groups is not None:
        sums.groups.round(dk, dv, softmax, lengths[1], stream)
    estimates, verdicts = anchored.deltas.at(problem.heads, Int32(0)), Redo(sums.verdicts, problem.heads, 0)
    judge = Judge(problem, estimates, verdicts, call.at.tally, q.element_type)
    Repair(anchored, sums, judge, lengths, GlobalTensor.of(q), GlobalTensor.of(k), dq, dk).run(stream)

    if spec.learned and spec.modifies:  # a table that only a mask reads gets no gradient
        add_anchors(anchored, sums, judge, sweeps[0], stream)
        softmax = Relearning(**vars(softmax), anchored_deltas=anchored.deltas)

    plans = dataclasses.replace(marking, verdicts=sums.verdicts).planned(spec.redo, stream)
    family.differentiate(call, plans, softmax, operands, gradients, sums, stream)
    return softmax


def _find_gains(call: Call, dout: cute.Tensor, v: cute.Tensor, softmax: Softmax, stream: Any) -> None:
    def sizes(address: Int64, x: cute.Tensor, rows: Int32) -> Sizes:
        return Sizes(address, GlobalTensor.of(x), Int32(x.shape[-2]), rows, Int32(x.shape[-3]), width)

    problem, width = call.problem, call.spec.value_dim
    of_dout = sizes(call.at.scratch + call.n.gains, dout, problem.rows_q)
    of_v = sizes(of_dout.at(problem.heads, 0), v, problem.rows_k)
    dlse = None if softmax.extras.dlse is None else dataclasses.replace(of_dout, address=softmax.extras.dlse)
    find_gains(problem, of_dout, of_v, dlse, softmax.lift, SLOPE_ROOM * softmax.bends, stream)


def _leak_sums(family: Launches, call: Call, sweep: Tiling) -> LeakSums:
    problem, spec, address, groups = call.plan(sweep).problem, call.spec, call.sums, None
    key_heads = Int32(call.k.shape[-2])
    if sweep.adds_dq:
        keys = ptx.select(problem.members < problem.group, problem.rows_k, 0)
        groups = GroupSums.at(address, keys, key_heads, (spec.head_dim, spec.value_dim))
        address = groups.end
    patched = problem.rows_k if spec.anchored else Int32(0)
    fields = address, call.rows_q, problem.heads, spec.dq_width
    return family.query_sums(sweep, fields, (patched, key_heads, problem.batch, groups))
