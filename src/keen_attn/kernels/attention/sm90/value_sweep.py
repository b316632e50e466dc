"""The consumer of the forward pass: `acc += weights(rows @ columns.T) @ values`. By keys, it gives `dv`.

The loop runs over steps and ignores where items end: the scores of the next step are always started
together with the product of this one, so the tensor cores stay busy while a finished tile is written.
Registers: the accumulator, one tile of fp32 scores, one of 16-bit weights, and the held rows.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.attention.schedule.stream import CARRIES, DONE, FIRST, LAST, PARTIAL, Cue
from keen_attn.kernels.attention.sm90.consumer import Consumer, WarpgroupPlace
from keen_attn.kernels.attention.stages.mean_keys import Correction
from keen_attn.kernels.attention.stages.splits import SplitSums
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.weighting import Pending, RowState, TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.device.tensors import GlobalTensor


@dataclass(frozen=True)
class ValueSweep:
    out: GlobalTensor | Correction
    split_sums: SplitSums | None

    @cute.jit
    def run(self, me: Consumer) -> None:
        shared, sweep = me.shared, me.plan.sweep
        acc, scores = tiles.accumulator(shared.widths[1]), tiles.accumulator(sweep.tile_columns)
        weights, held = tiles.operand(sweep.tile_columns, shared.dtypes[1]), me.held_registers(0)
        rows = me.weighting.follow(sweep)

        count = Int32(0)
        step = me.receive(count)
        me.open_rows(0, step, held)
        tiles.dot_rows(scores, me.own_rows(0, step), held, shared.column_tile(0, count))
        seen = me.seen(step)
        warpgroup.wait_group(0)
        opening = _take_scores(rows, scores, WarpgroupPlace(me, step, count), seen)
        tiles.set_operand(weights, pipeline.weigh(opening, scores, shared.dtypes[1]))
        following = me.receive(count + 1, count)
        me.turns.open()

        registers = acc, scores, weights, held
        while not step.has(DONE):
            if step.has(CARRIES):
                me.carry(step, rows, [acc])
            going = Boolean(True)  # a loop of its own spares each step the branch around that
            while going:
                after = self.step(me, rows, registers, step, following, count, False)
                step, following, count = following, after, count + 1
                if cutlass.const_expr(sweep.plain_loop):
                    while me.is_plain(rows, following, count + 1) & ~step.has(CARRIES):
                        cues = step.without(LAST), following.without(FIRST | PARTIAL)
                        after = self.step(me, rows, registers, *cues, count, True)
                        step, following, count = following, after, count + 1
                going = ~step.has(DONE | CARRIES)
        me.turns.close()

    def step(
        self,
        me: Consumer,
        rows: RowState,
        registers: Any,
        step: Cue,
        following: Cue,
        count: Int32,
        plain: bool,
    ) -> Cue:
        """Sum one step's weights, and find those of the following step. Returns the step after that."""
        (acc, scores, weights, held), shared, sweep = registers, me.shared, me.plan.sweep
        me.open_rows(0, following, held)
        me.turns.wait()
        # After the last step this scores stale data, which costs less than a second copy of the loop.
        tiles.dot_rows(scores, me.own_rows(0, following), held, shared.column_tile(0, count + 1))
        tiles.add_product(acc, weights, shared.column_tile(1, count), ~step.has(FIRST))
        me.turns.hand_on()
        seen = me.seen(following)
        if sweep.looks_ahead:
            after = me.receive(count + 2, count + 1)
        warpgroup.wait_group(1)
        tile = _take_scores(rows, scores, WarpgroupPlace(me, following, count + 1, plain), seen)
        if early := sweep.overlap // 2:
            pipeline.weigh_early(tile, scores, early)
            me.keep_order(count)
        warpgroup.wait_group(0)
        shared.columns[1].release(count)
        ptx.choose(step.has(LAST), lambda: self.finish(rows, WarpgroupPlace(me, step, count), acc))
        tile.rescale(acc)
        tiles.set_operand(weights, pipeline.weigh(tile, scores, shared.dtypes[1], early))
        return after if sweep.looks_ahead else me.receive(count + 2, count + 1)

    def finish(self, rows: RowState, place: WarpgroupPlace, acc: cute.Tensor) -> None:
        me, scales = place.me, rows.value_scales(place)
        if isinstance(self.out, Correction):
            self.out.write(me.weighting, place, acc, scales)
        else:
            place.write_or_split(self.out, self.split_sums, rows, acc, rows.save(place, acc, scales))


def _take_scores(
    rows: RowState, scores: cute.Tensor, place: WarpgroupPlace, seen: list[Int32]
) -> TileWeights:
    me = place.me
    me.shared.columns[0].release(place.count)
    me.close_rows(0, place.step)
    pending = Pending(me.unanimous, lambda: None) if me.plan.sweep.plain_loop else None
    me.prepare(place, scores, seen, place.needs_adjusting(rows), lambda: rows.adjust(place, scores, pending))
    return rows.open(place, scores)
