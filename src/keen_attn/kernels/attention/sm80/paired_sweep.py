"""The steps of a backward sweep with two accumulators, of which each warp of a *pair* has one.

    the weigher:  scores = rows[0] @ columns[0].T              dv, or the mean key, += weights @ columns
    its partner:  weight gradients = rows[1] @ columns[1].T    dk, or dq, += score gradients @ columns[0]

Both run the same products at their own addresses. The weigher hands over the slopes through shared memory,
and its partner, which has less to do, starts the next copies. Beside a `GradientSweep`, a warp has twice the
rows or twice the features, so it loads less for each product.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.sm80.consumer import Consumer, WarpPlace
from keen_attn.kernels.attention.sm80.gradient_sweep import GradientSweep
from keen_attn.kernels.attention.sm80.steps import Cursor, Step
from keen_attn.kernels.attention.sm80.value_sweep import State, Sums
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80 import tiles


@dataclass(frozen=True)
class PairedSweep(GradientSweep):
    def begin(self, me: Consumer, rows: list[RowState], step: Step) -> Sums:
        _unless(me.weighs, lambda: me.loads.start_columns([0, 1], step, Int32(0)))
        return [tiles.accumulators(me.sweep.bands, me.loads.own_width(0))]

    def step(self, me: Consumer, state: State, step: Step, ahead: Cursor, stage: Int32) -> Step:
        rows, held, sums = state
        loads, stages = me.loads, me.sweep.column_stages[1]
        columns = [me.own_columns(i, stage) for i in range(2)]

        def copy() -> None:
            loads.start_columns(range(stages), loads.steps.step(ahead), stage ^ 1)

        tiles.await_copies()
        if early := me.sweep.bands == 1:  # 3% faster, but with two bands no faster
            _unless(me.weighs, copy)
        rest = me.either(*(me.own_rows(i)[1] for i in range(2)))
        products = me.dot_tiles(held[0], rest, me.either(*columns))

        def differentiate() -> None:
            _differentiate(me, rows, products, step, stage)
            if self.dq_sums is not None:
                cute.arch.sync_warp()  # this takes the place of the slopes
                self.offer_gradients(me, _words(products))

        ptx.choose(me.weighs, lambda: _weigh(me, rows, products, step, stage), ptx.idle if early else copy)
        _meet(me)
        _unless(me.weighs, differentiate)
        tiles.add_product(sums[0], _words(products), me.either(columns[me.sweep.by_keys], columns[0]))
        following = loads.steps.step(ahead)  # keeping the partner's would take registers that sm_120 lacks
        if self.dq_sums is not None or stages == 1:
            cute.arch.sync_threads()
        if stages == 1:
            _unless(me.weighs, lambda: loads.start_columns([1], following, stage))
        self.add_dq(me, step)
        return following

    def finish(self, me: Consumer, rows: RowState, place: WarpPlace, accs: list[cute.Tensor]) -> None:
        (acc,), dv = accs, self.dv

        def write_first() -> None:
            me.write(self.first, place, acc, me.weighting.score_scales(place))

        if dv is not None:
            return ptx.choose(
                me.weighs, lambda: me.write(dv, place, acc, rows.value_scales(place)), write_first
            )

        # The mean key crosses over where the operands were.
        size, mean = cute.size(acc) * 128, tiles.accumulators(1, cute.size(acc) * 2)[0]
        assert me.sweep.crews * size <= me.loads.layout.item
        addresses = _fours(me.loads.base + me.crew_index * size, cute.size(acc))

        def correct() -> None:
            for i, value in enumerate(_take(addresses)):
                mean[i] = value
            rows.correct(place, acc, mean)
            write_first()

        tiles.await_copies()
        ptx.choose(me.weighs, lambda: _give(addresses, [acc]))
        _meet(me)
        _unless(me.weighs, correct)


def _weigh(me: Consumer, rows: list[RowState], scores: list[cute.Tensor], step: Step, stage: Int32) -> None:
    me.hide(scores, step, stage)
    opened = [x.open(place, None) for x, place in zip(rows, me.places(step, stage), strict=True)]
    me.adjust(rows, scores, step, stage)
    every, dtype = range(cute.size(scores[0])), me.loads.dtype
    weights = [pipeline.weigh_for_backward(*band, dtype, every) for band in zip(opened, scores, strict=True)]
    _give(_slope_addresses(me), scores)
    for own, words in zip(scores, weights, strict=True):
        for i, word in enumerate(words):
            own[i] = word.bitcast(Float32)


def _differentiate(
    me: Consumer, rows: list[RowState], products: list[cute.Tensor], step: Step, stage: Int32
) -> None:
    opened = [x.open(place, None) for x, place in zip(rows, me.places(step, stage), strict=True)]
    for tile, own in zip(opened, products, strict=True):
        tile.subtract_delta(own)
    slopes, dtype = _take(_slope_addresses(me)), me.loads.dtype
    for tile, own in zip(opened, products, strict=True):
        taken: list[Float32] = []
        for i in range(0, cute.size(own), 2):
            taken += next(slopes), next(slopes)
            own[i // 2] = pipeline.chain(tile, taken, own, dtype, i).bitcast(Float32)


def _words(products: list[cute.Tensor]) -> list[tiles.Words]:
    """Each warp leaves its rounded left operand in the first half of its products."""
    return [[own[i].bitcast(Int32) for i in range(cute.size(own) // 2)] for own in products]


def _meet(me: Consumer) -> None:
    """Both warps wait at one instruction: compute-sanitizer follows no other form of this barrier."""
    cute.arch.barrier(barrier_id=1 + me.crew_index, number_of_threads=64)


def _fours(start: Int32, count: int) -> list[Int32]:
    return [start + ptx.lane() * 16 + first * 128 for first in range(0, count, 4)]


def _slope_addresses(me: Consumer) -> list[Int32]:
    """Half of a pair's slopes lie in its own rows of the exchange tile."""
    count, layout = me.sweep.bands * me.sweep.tile_columns // 4, me.loads.layout
    starts = (
        me.loads.base + part + me.crew_index * (count * 128) for part in (layout.partials, layout.exchange)
    )
    return [address for start in starts for address in _fours(start, count)]


def _give(addresses: list[Int32], accs: list[cute.Tensor]) -> None:
    values = [acc[i] for acc in accs for i in range(cute.size(acc))]
    for i, address in enumerate(addresses):
        ptx.store("shared", address, *values[4 * i : 4 * i + 4])


def _take(addresses: list[Int32]) -> Any:
    return (value for address in addresses for value in ptx.load("shared", address, 4, Float32))


def _unless(condition: Boolean, action: Any) -> None:
    ptx.choose(condition, ptx.idle, action)
