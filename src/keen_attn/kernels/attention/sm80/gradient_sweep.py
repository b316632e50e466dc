"""The steps of the backward pass, by queries or by keys.

    scores = rows[0] @ columns[0].T        weight gradients = rows[1] @ columns[1].T
    first += score gradients @ columns[0]  (dq, or dk by keys)
    dv    += weights @ columns[1]          (by keys)
    mean  += weights @ columns[0]          (by queries, for softmax)
    dq    += score gradients.T @ rows[0]   (by keys; through shared memory and additions to fp32 sums)

A step has a second barrier before `first` if it adds to `dq`, or if the second operand has only one stage.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.attention.sm80.consumer import Consumer, Held, WarpPlace
from keen_attn.kernels.attention.sm80.steps import Cursor, Step
from keen_attn.kernels.attention.sm80.value_sweep import State, Sums
from keen_attn.kernels.attention.stages.leaks import LeakSums
from keen_attn.kernels.attention.stages.plane_sums import PlaneSums
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.anchored import SIGNS, tile_sign
from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.tiles import BAND, Tile, Words
from keen_attn.kernels.device.tensors import GlobalTensor


@dataclass(frozen=True)
class GradientSweep:
    first: GlobalTensor
    dv: GlobalTensor | None
    dq_sums: PlaneSums | None

    def begin(self, me: Consumer, rows: list[RowState], step: Step) -> Sums:
        me.loads.start_columns([0, 1], step, Int32(0))
        operands = (0, 1) if self.dv is not None else (0, 0) if rows[0].needs_mean else (0,)
        return [tiles.accumulators(me.sweep.bands, me.loads.own_width(i)) for i in operands]

    def step(self, me: Consumer, state: State, step: Step, ahead: Cursor, stage: Int32) -> Step:
        rows, held, sums = state
        loads, stages = me.loads, me.sweep.column_stages[1]
        tiles.await_copies()
        scores, following = me.dot(0, held, stage), loads.steps.step(ahead)
        loads.start_columns(range(stages), following, stage ^ 1)
        weights, gradients = _differentiate(me, rows, held, scores, step, stage)
        if self.dq_sums is not None:
            self.offer_gradients(me, gradients)
        if self.dv is not None:
            tiles.add_product(sums[1], weights, me.own_columns(1, stage))
        if self.dq_sums is not None or stages == 1:
            cute.arch.sync_threads()
        if stages == 1:
            loads.start_columns([1], following, stage)
        if rows[0].needs_mean:
            tiles.add_product(sums[0] + sums[1], gradients + weights, me.own_columns(0, stage))
        else:
            tiles.add_product(sums[0], gradients, me.own_columns(0, stage))
        self.add_dq(me, step)
        return following

    def offer_gradients(self, me: Consumer, gradients: list[Words]) -> None:
        """To `add_dq`, after a barrier."""
        tiles.store_operand(me.crew_rows(_exchange(me)), gradients, when=me.crew.member == 0)

    def add_dq(self, me: Consumer, step: Step) -> None:
        """For the whole block: add `gradients.T @ keys` to the sums. Warps split the features first."""
        if self.dq_sums is None:
            return
        loads, gradients, warps, warp = me.loads, _exchange(me), me.sweep.threads // 32, ptx.thread() >> 5
        keys = loads.tile(loads.layout.rows[0][0], me.sweep.tile_rows, loads.operands.widths[0])
        row, head = loads.steps.item().sequence.q_start + step.column, loads.steps.heads(step)[0]
        width = max(keys.width // warps, 16)
        across = keys.width // width
        queries = gradients.width * across // warps
        query, feature = ptx.divide(warp, across) * queries, (warp & (across - 1)) * width
        accs = tiles.accumulators(queries // BAND, width)
        tiles.dot_columns(accs, gradients.take_features(query, queries), keys.take_features(feature, width))
        self.dq_sums.add(accs, head, row + query, feature, step.valid - query)
        if isinstance(self.dq_sums, LeakSums):
            share = max(gradients.rows // across, 16)
            first = (warp & (across - 1)) * share
            own = gradients.take_features(query, queries).take_rows(first & (gradients.rows - 1), share)
            valid = ptx.select(first < gradients.rows, step.valid - query, 0)
            _add_leaks(self.dq_sums, own, tile_sign(loads.steps.item().row + first), head, row + query, valid)

    def finish(self, me: Consumer, rows: RowState, place: WarpPlace, accs: list[cute.Tensor]) -> None:
        if rows.needs_mean:
            rows.correct(place, *accs)
        me.write(self.first, place, accs[0], me.weighting.score_scales(place))
        if self.dv is not None:
            me.write(self.dv, place, accs[1], rows.value_scales(place))


def _add_leaks(sums: LeakSums, gradients: Tile, sign: Int32, head: Int32, row: Int32, valid: Int32) -> None:
    """For a warp: sum these keys' gradients for each query, plainly and with the probe's `SIGNS`.

    Every pair of a product's columns has both sums, so each of four lanes adds those of another row.
    """
    lane, accs = ptx.lane(), [[Float32(0.0)] * 4 for _ in range(gradients.width // BAND)]
    signs = (Int32(SIGNS) >> (lane & 3) * 2) & -(lane >> 2 & 1)
    ones = ptx.pack(gradients.dtype, Float32(1.0), Float32(1.0))
    right = [ones | (signs >> first & 1) << 15 | (signs >> first + 1) << 31 for first in (0, 8)]
    for key in range(0, gradients.rows, 16):
        lefts = (gradients.square(key, first, False, True) for first in range(0, gradients.width, BAND))
        accs = [
            ptx.warp_product(gradients.dtype, left, right, acc) for left, acc in zip(lefts, accs, strict=True)
        ]
    values, own = [x for acc in accs for x in acc], (lane >> 2) + (lane & 3) * 8
    assert len(values) <= 8
    leak, probe = values[:2]
    for i in range(2, len(values), 2):
        leak, probe = (
            ptx.select(lane & 3 == i // 2, *x, Float32) for x in ((values[i], leak), (values[i + 1], probe))
        )
    terms = [leak, (probe.bitcast(Int32) ^ sign).bitcast(Float32)]
    sums.add_floats(sums.leak_at(head, row + own), terms, own < ptx.least(valid, gradients.width))


def _exchange(me: Consumer) -> Tile:
    return me.loads.tile(me.loads.layout.exchange, me.sweep.tile_rows, me.sweep.tile_columns)


def _differentiate(
    me: Consumer, rows: list[RowState], held: Held, scores: list[cute.Tensor], step: Step, stage: Int32
) -> tuple[list[Words], list[Words]]:
    """The step's weights and the gradients of its scores, in 16 bits."""
    alone = me.sweep.crew_size == 1
    if not alone:
        weight_gradients = me.dot(1, held, stage)
        me.crew.add_up(scores + weight_gradients)
    me.hide(scores, step, stage)
    opened = [x.open(place, None) for x, place in zip(rows, me.places(step, stage), strict=True)]
    me.adjust(rows, scores, step, stage)
    if alone:  # after the branches, so that the weighting can hide behind it
        weight_gradients = me.dot(1, held, stage)
    bands = []
    for tile, own, gradients in zip(opened, scores, weight_gradients, strict=True):
        tile.subtract_delta(gradients)
        bands.append(pipeline.differentiate(tile, own, gradients, me.loads.dtype))
    return [band[0] for band in bands], [band[1] for band in bands]
