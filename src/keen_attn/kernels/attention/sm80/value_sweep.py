"""The steps of the forward pass: `acc += weights(rows @ columns.T) @ values`.

With two stages, a step copies the next one's operands and has one barrier. With one, it has two: the values
arrive while the scores are found, and the next keys while the values are summed.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.attention.sm80.consumer import Consumer, Held, WarpPlace
from keen_attn.kernels.attention.sm80.steps import Cursor, Step
from keen_attn.kernels.attention.stages.splits import SplitSums
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.tensors import GlobalTensor

Sums = list[list[cute.Tensor]]  # for each output, an accumulator for each band
State = tuple[list[RowState], Held, Sums]  # what a warp keeps from step to step


@dataclass(frozen=True)
class ValueSweep:
    out: GlobalTensor
    split_sums: SplitSums | None

    def begin(self, me: Consumer, rows: list[RowState], step: Step) -> Sums:
        me.loads.start_columns(range(me.sweep.column_stages[1]), step, Int32(0))
        return [tiles.accumulators(me.sweep.bands, me.loads.own_width(1))]

    def step(self, me: Consumer, state: State, step: Step, ahead: Cursor, stage: Int32) -> Step:
        """Returns the next one. Its addresses are worked out behind the first product."""
        rows, held, sums = state
        tiles.await_copies()
        if me.sweep.column_stages[1] == 1:
            me.loads.start_columns([1], step, stage)
        scores, following = me.dot(0, held, stage), me.loads.steps.step(ahead)
        if me.sweep.column_stages[1] == 1:
            me.crew.offer(scores)
            tiles.await_copies()
            me.loads.start_columns([0], following, stage)
            me.crew.collect(scores)
        else:
            me.loads.start_columns([0, 1], following, stage ^ 1)
            me.crew.add_up(scores)
        me.hide(scores, step, stage)
        me.adjust(rows, scores, step, stage)

        # The branches of all bands come first, so that the exponentials can hide behind the last product.
        opened = [x.open(*rest) for x, *rest in zip(rows, me.places(step, stage), scores, strict=True)]
        for tile, acc in zip(opened, sums[0], strict=True):
            tile.rescale(acc)
        values = me.own_columns(1, stage)
        weights = [pipeline.weigh(*band, values.dtype) for band in zip(opened, scores, strict=True)]
        tiles.add_product(sums[0], weights, values)
        return following

    def finish(self, me: Consumer, rows: RowState, place: WarpPlace, accs: list[cute.Tensor]) -> None:
        first = me.crew.member * (cute.size(accs[0]) * 2)
        scales = rows.save(place, accs[0], rows.value_scales(place))
        place.write_or_split(self.out, self.split_sums, rows, accs[0], scales, first)
