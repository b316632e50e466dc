"""The consumer of the backward pass. It is symmetric in queries and keys, so one loop gives `dq` or `dk`.

    scores = rows[0] @ columns[0].T        weight gradients = rows[1] @ columns[1].T
    first += score gradients @ columns[0]  (dq, or dk by keys)
    dv    += weights @ columns[1]          (by keys, where registers allow)
    mean  += weights @ columns[0]          (by queries, for softmax)
    dq    += score gradients.T @ rows[0]   (by keys; through shared memory and a bulk add to fp32 sums)

A warpgroup has two turns in a step: one for the first line, and one for the rest.
Registers: the accumulators, a tile each of fp32 scores and weight gradients, and the held rows.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.attention.schedule.stream import CARRIES, DONE, FIRST, LAST, PARTIAL, Cue
from keen_attn.kernels.attention.sm90 import dq_product
from keen_attn.kernels.attention.sm90.consumer import Consumer, WarpgroupPlace
from keen_attn.kernels.attention.stages.finish import QuerySums
from keen_attn.kernels.attention.stages.group_sums import GroupSums
from keen_attn.kernels.attention.stages.leaks import LeakSums
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.row_stats import ungained
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.attention.weights.weighting import Pending, RowState, TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.device.tensors import GlobalTensor

Product = tuple[cute.Tensor, cute.Tensor]
Held = tuple[cute.Tensor | None, cute.Tensor | None]


@dataclass(frozen=True)
class GradientSweep:
    first: GlobalTensor
    dv: GlobalTensor | None
    dq_sums: QuerySums | None

    @cute.jit
    def run(self, me: Consumer) -> None:
        rows = me.weighting.follow(me.plan.sweep)
        accs = tiles.accumulator(_features(me)[1]), self.second_accumulator(me, rows)
        held = me.held_registers(0), me.held_registers(1)

        count = Int32(0)
        step = _receive(me, count)
        me.turns.open()
        while not step.has(DONE):
            following = self.step(me, rows, accs, held, step, count, False)
            if cutlass.const_expr(me.plan.sweep.plain_loop):
                while me.is_plain(rows, following, count + 1) & ~following.has(CARRIES):
                    step, count = following, count + 1
                    following = self.step(me, rows, accs, held, step.without(FIRST | PARTIAL), count, True)
            if step.has(LAST) | following.has(CARRIES):
                if step.has(LAST):
                    self.finish(rows, WarpgroupPlace(me, step, count), *accs)
                else:
                    me.carry(following, rows, [acc for acc in accs if acc is not None])
            count += 1
            step = following
        me.turns.close()

    def step(
        self, me: Consumer, rows: RowState, accs: Held, held: Held, step: Cue, count: Int32, plain: bool
    ) -> Cue:
        weights, score_gradients, tile = self.differentiate(me, rows, step, count, held, plain)
        return self.accumulate(me, step, count, (accs[0], score_gradients), (accs[1], weights), tile)

    def releases_early(self, me: Consumer) -> bool:
        """The second column operand. A release may pass loads that queue behind a table's additions."""
        learns = me.plan.sweep.by_keys and isinstance(me.weighting, Softmax) and me.weighting.learns
        return self.dv is None and not learns

    def second_accumulator(self, me: Consumer, rows: RowState) -> cute.Tensor | None:
        if self.dv is not None:
            return tiles.accumulator(me.shared.widths[1])
        return tiles.accumulator(_features(me)[1]) if rows.needs_mean else None

    def finish(
        self, rows: RowState, place: WarpgroupPlace, first_acc: cute.Tensor, second_acc: cute.Tensor | None
    ) -> None:
        if not isinstance(self.dq_sums, LeakSums):
            self.write(rows, place, first_acc, second_acc)
        elif self.dq_sums.groups is None or not place.me.plan.sweep.by_keys:
            self.dq_sums.store_leaks(place, rows.leaks(place))
            self.dq_sums.store(place, first_acc)
        else:
            groups = self.dq_sums.groups
            ptx.choose(
                groups.in_use,
                lambda: _add_to_group(groups, place, first_acc, second_acc),
                lambda: self.write(rows, place, first_acc, second_acc),
            )

    def write(
        self, rows: RowState, place: WarpgroupPlace, first_acc: cute.Tensor, second_acc: cute.Tensor | None
    ) -> None:
        me = place.me
        if rows.needs_mean:
            rows.correct(place, first_acc, second_acc)
        place.write(self.first, first_acc, me.weighting.score_scales(place), _features(me)[0])
        if self.dv is not None:
            place.write(self.dv, second_acc, rows.value_scales(place))

    def differentiate(
        self, me: Consumer, rows: RowState, step: Cue, count: Int32, held: Held, plain: bool
    ) -> tuple[cute.Tensor, cute.Tensor, TileWeights]:
        """The step's weights and the gradients of its scores, in 16 bits."""
        shared, sweep = me.shared, me.plan.sweep
        scores, width = tiles.accumulator(sweep.tile_columns), sweep.tile_columns // sweep.gradient_parts

        def start_weight_gradients(first: int) -> cute.Tensor:
            columns = shared.column_tile(1, count).take_rows(first, width)
            tiles.dot_rows(acc := tiles.accumulator(width), me.own_rows(1, step), held[1], columns)
            return acc

        me.open_rows(1, step, held[1])
        me.open_rows(0, step, held[0])
        place = WarpgroupPlace(me, step, count, plain)
        needed = place.needs_adjusting(rows) if sweep.reads_ahead else None
        me.turns.wait()
        tiles.dot_rows(scores, me.own_rows(0, step), held[0], shared.column_tile(0, count))
        if not sweep.looks_ahead:
            shared.columns[1].wait(count)
        tile = rows.open(place, None)
        weight_gradients = start_weight_gradients(0)
        me.turns.hand_on()
        seen, needed = me.seen(step), needed if sweep.reads_ahead else place.needs_adjusting(rows)
        warpgroup.wait_group(1)

        def await_weight_gradients() -> cute.Tensor:
            warpgroup.wait_group(0)
            return weight_gradients

        pending = Pending(me.unanimous, await_weight_gradients)
        me.prepare(place, scores, seen, needed, lambda: rows.adjust(place, scores, pending))

        words: list[list[Int32]] = [[], []]
        for first in range(0, sweep.tile_columns, width):
            if first:
                tile, weight_gradients = tile.from_column(first), start_weight_gradients(first)
            own = tiles.take_columns(scores, first, width)
            early = pipeline.weigh_ahead(tile, own, shared.dtypes[0], sweep.overlap // 2)
            if sweep.reads_ahead:
                tile.read_deltas(sweep.overlap // 2)
            if sweep.overlap:
                me.keep_order(count)
            warpgroup.wait_group(0)
            if first + width == sweep.tile_columns:
                me.close_rows(1, step)
            if not sweep.adds_dq:
                me.close_rows(0, step)
            tile.subtract_delta(weight_gradients)
            if self.releases_early(me):  # the deltas came with this operand, and have now been read
                shared.columns[1].release(count)
            found = pipeline.differentiate(tile, own, weight_gradients, shared.dtypes[0], early())
            words = [before + more for before, more in zip(words, found, strict=True)]
        weights, score_gradients = (tiles.operand_of(each, shared.dtypes[0]) for each in words)
        if sweep.adds_dq:
            dq_product.share(me, count, score_gradients)
        return weights, score_gradients, tile

    def accumulate(
        self, me: Consumer, step: Cue, count: Int32, first: Product, second: Product, tile: TileWeights
    ) -> Cue:
        """Run the remaining products, each given as (accumulator, left operand). Returns the next step."""
        shared, sweep = me.shared, me.plan.sweep
        me.turns.wait()
        columns = shared.column_tile(0, count).take_features(*_features(me))
        if second[0] is not None:
            weighted = columns if self.dv is None else shared.column_tile(1, count)
            tiles.add_product(*second, weighted, ~step.has(FIRST))
        tiles.add_product(*first, columns, ~step.has(FIRST))
        if sweep.adds_dq:
            tile.close()
            return dq_product.add(me, step, count, lambda: _receive(me, count + 1))
        me.turns.hand_on()
        following = _receive(me, count + 1)
        warpgroup.wait_group(0)
        shared.columns[0].release(count)
        if not self.releases_early(me):
            shared.columns[1].release(count)
        return following


def _add_to_group(groups: GroupSums, place: WarpgroupPlace, dk: cute.Tensor, dv: cute.Tensor) -> None:
    stream, softmax = place.me.shared.stream, place.me.weighting
    assert isinstance(softmax, Softmax)
    if (gain := softmax.gain_in(place)) is not None:
        for i in range(cute.size(dk)):
            dk[i] = ungained(dk[i], gain)
    groups.add(dk, dv, stream.item(place.step.item), place.me.first_row(), stream.look_up(place.step).kv_head)


def _features(me: Consumer) -> tuple[int, int]:
    return me.plan.sweep.features or (0, me.shared.widths[0])


def _receive(me: Consumer, count: Int32) -> Cue:
    return me.receive(count, count if me.plan.sweep.looks_ahead else None)
