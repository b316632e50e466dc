"""What every consumer warpgroup does besides its products: take steps, hide scores, and write results."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.band import Band, StepPlace
from keen_attn.kernels.attention.schedule.boolean_table import BooleanTable
from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.attention.schedule.stream import DONE, FIRST, LAST, LOADS, PARTIAL, STORES, Cue
from keen_attn.kernels.attention.sm90 import bias_loader
from keen_attn.kernels.attention.sm90.shared import Shared
from keen_attn.kernels.attention.stages import deltas
from keen_attn.kernels.attention.weights.weighting import RowState, Weighting
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.device.sm90.turns import FREE_BARRIER, Turns


@dataclass(frozen=True)
class Consumer(Band):
    plan: Plan
    shared: Shared
    weighting: Weighting
    warp: Int32  # among the consumers
    lane: Int32

    @property
    def thread(self) -> Int32:
        return self.warp * 32 + self.lane

    @property
    def index(self) -> Int32:
        """Which warpgroup this is."""
        return self.warp >> 2

    @property
    def turns(self) -> Turns:
        return Turns(self.index, self.plan.sweep.warpgroups * self.plan.sweep.take_turns)

    def first_row(self) -> Int32:
        return self.warp * 16

    def receive(self, count: Int32, second: Int32 | None = None) -> Cue:
        """Wait for a step and its first column operand, and for the second operand of step `second`."""
        first_channel, second_channel = self.shared.columns
        if second is None:
            first_channel.wait(count)
        else:
            first_channel.wait_with(count, second_channel, second)
        return self.shared.stream.cue(count)

    def is_plain(self, rows: RowState, step: Cue, count: Int32) -> Boolean:
        """Whether a step goes on with its item and has no score to hide or adjust, in the whole warpgroup."""
        needed = rows.needs_adjusting(WarpgroupPlace(self, step, count)) if rows.adjusts_together else None
        return ~step.has(FIRST | PARTIAL | DONE) & (Boolean(True) if needed is None else ~needed)

    def unanimous(self, condition: Boolean) -> Boolean:
        """In the warpgroup. A block whose barriers are not constants takes all 16, which limits residents."""
        barrier = FREE_BARRIER + 4 + self.index if self.plan.sweep.warpgroups > 1 else 1
        return cute.arch.vote_all_sync(ptx.at_barrier("and", condition, barrier, 128))  # known to be uniform

    def held_registers(self, operand: int) -> cute.Tensor | None:
        held = self.plan.sweep.held[operand]
        return tiles.operand(held, self.shared.dtypes[operand]) if held else None

    def own_rows(self, operand: int, step: Cue) -> tiles.Tile:
        tile = self.shared.row_tile(operand, self.row_use(step))
        return tile.take_rows(self.index * 64, 64) if tile.rows > 64 else tile

    def row_use(self, step: Cue) -> Int32:
        parts = self.plan.sweep.row_parts
        return step.item * parts + self.index if parts > 1 else step.item

    @cute.jit
    def open_rows(self, operand: cutlass.Constexpr[int], step: Cue, held: cute.Tensor | None) -> None:
        if step.has(FIRST):
            self.shared.rows[operand].wait(self.row_use(step))
            if cutlass.const_expr(held is not None):
                tiles.load_operand(held, self.own_rows(operand, step))

    def close_rows(self, operand: int, step: Cue) -> None:
        """Once the step's last product with that operand has finished, and so every load that fed it."""
        once = self.plan.sweep.reads_rows_once(operand, self.shared.widths)
        self.shared.rows[operand].release(self.row_use(step), when=step.has(FIRST if once else LAST))
        if operand == 1 and self.plan.sweep.finds_deltas:  # a release right after ldmatrix may pass it
            self.shared.rows[2].release(self.row_use(step), when=step.has(FIRST))

    def keep_order(self, count: Int32) -> None:
        """Wait again for a step's second column operand, which must not have been released yet.

        The assembler moves a wait for products above the arithmetic meant to hide it, but not above a loop.
        """
        self.shared.columns[1].wait(count)

    @cute.jit
    def seen(self, step: Cue) -> list[Int32]:
        """Two words with a bit for each of this thread's scores, if the step is a partial one."""
        words = [Int32(0), Int32(0)]
        if step.has(PARTIAL):
            words = self.seen_in_step(step)
        return words

    @cute.jit
    def hide(self, scores: cute.Tensor, step: Cue, seen: list[Int32]) -> None:
        if step.has(PARTIAL):
            self.hide_unseen(scores, seen)

    def prepare(
        self,
        place: "WarpgroupPlace",
        scores: cute.Tensor,
        seen: list[Int32],
        needed: Boolean | None,
        adjust: Any,
    ) -> None:
        """Modify, hide and `adjust` the scores. One branch serves two, since each costs narrow heads 2%."""
        self.weighting.modify(place, scores)
        if needed is None:
            return self.hide(scores, place.step, seen)

        def both() -> None:
            self.hide(scores, place.step, seen)
            ptx.choose(needed, adjust)

        ptx.choose(place.step.has(PARTIAL) | needed, both)

    def seen_in_step(self, step: Cue) -> list[Int32]:
        item = self.shared.stream.item(step.item)
        return self._allowed(self.seen_in(item, self.shared.stream.look_up(step)), item, step)

    def _allowed(self, seen: list[Int32], item: Item, cue: Cue) -> list[Int32]:
        if (table := BooleanTable.of(self.plan)) is None:
            return seen
        step = self.shared.stream.look_up(cue)
        words = table.words(item.sequence, step.head, item.row, step.column, self.warp * 32 + ptx.lane())
        return [a & b for a, b in zip(seen, words, strict=True)]

    def carry(self, step: Cue, rows: RowState, accs: list[cute.Tensor]) -> None:
        """Do what the step asks of the `Carry`."""
        carry, feature = self.plan.carry, 0
        decays = carry.decays(rows, self.first_row())
        for acc in accs:
            carry.exchange(acc, self.first_row(), feature, decays, step.has(LOADS), step.has(STORES))
            feature += cute.size(acc) * 2


@dataclass(frozen=True)
class WarpgroupPlace(StepPlace):
    """A consumer thread in one step, as a weighting sees it."""

    me: Consumer
    step: Cue
    count: Int32
    plain: bool = False  # whether `Consumer.is_plain` has held for it

    def needs_adjusting(self, rows: RowState) -> Boolean | None:
        return None if self.plain and rows.adjusts_together else rows.needs_adjusting(self)

    @property
    def first(self) -> Boolean:
        return self.step.has(FIRST)

    @property
    def band(self) -> Band:
        return self.me

    def item(self) -> Item:
        return self.me.shared.stream.item(self.step.item)

    def head(self) -> Int32:
        return self.me.shared.stream.look_up(self.step).head

    def kv_head(self) -> Int32:
        return self.me.shared.stream.look_up(self.step).kv_head

    def column(self) -> Int32:
        return self.me.shared.stream.look_up(self.step).column

    def find_deltas(self) -> list[Float32]:
        """In the first step of a sweep that `finds_deltas`: those of the thread's rows, without a gain."""
        me, step = self.me, self.step
        me.shared.rows[2].wait(me.row_use(step))
        return deltas.of_tiles(me.own_rows(1, step), me.own_rows(2, step))

    def bias_words(self) -> list[Int32]:
        return bias_loader.take(self.me.shared, self.count, self.me.index, self.me.thread)

    def _row_stats_at(self, index: int, which: int) -> Int32:
        return (
            self.me.shared.row_stats[index].buffer(self.count) + which * self.me.plan.sweep.tile_columns * 4
        )

    def row_stats(self, index: int, which: int, group: int) -> tuple[Float32, ...]:
        return ptx.load(
            "shared", self._row_stats_at(index, which) + (self.me.lane & 3) * 16 + group * 64, 4, Float32
        )

    def spread_row_stats(self, index: int, which: int) -> tuple[Int32, ...]:
        count = {32: 1, 64: 2, 128: 4}[self.me.plan.sweep.tile_columns]  # what one load can take
        words = ptx.load("shared", self._row_stats_at(index, which) + ptx.lane() * count * 4, count)
        return words if count > 1 else (words,)
