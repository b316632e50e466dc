"""The loader warps: one for the row operands and one for each column operand, so none waits for another."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.problem import Sequence
from keen_attn.kernels.attention.schedule.stream import DONE, FIRST, Step
from keen_attn.kernels.attention.sm90.bias_loader import BiasLoader
from keen_attn.kernels.attention.sm90.dq_adder import DqAdder
from keen_attn.kernels.attention.sm90.shared import Shared
from keen_attn.kernels.attention.weights.row_stats import RowStats, row_stat_place
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Channel
from keen_attn.kernels.device.sm90.tiles import Source, Tile

Operand = tuple[TensorMap, Source]


def _page(plan: Plan, sequence: Sequence) -> tuple[Int32, ...]:
    """A `Source` takes the sequences of a padded tensor for its pages."""
    return (sequence.index,) if plan.problem.padded else ()


@dataclass(frozen=True)
class RowLoader:
    plan: Plan
    shared: Shared
    operands: tuple[Operand, ...]
    bias: BiasLoader | None = None

    @cute.jit
    def run(self) -> None:
        count = Int32(0)
        step = self.shared.stream.take(count)
        while not step.has(DONE):
            self.serve(count, step)
            count += 1
            step = self.shared.stream.take(count)
        if cutlass.const_expr(self.bias is not None):
            assert self.bias is not None
            self.bias.close(count)

    def serve(self, count: Int32, step: Step) -> None:
        if self.bias is not None:
            self.bias.prefetch(step)
        ptx.choose(step.has(FIRST), lambda: self.load(step))
        if self.bias is not None:
            self.bias.load(count, step)

    @cute.jit
    def load(self, step: Step) -> None:
        for part in cutlass.range(self.plan.sweep.row_parts, unroll=1):
            self.prefetch(self.box(step, part))
        for part in cutlass.range(self.plan.sweep.row_parts, unroll=1):
            self.copy(step.item * self.plan.sweep.row_parts + part, self.box(step, part))

    def prefetch(self, box: tuple[Int32, ...]) -> None:
        sweep, widths = self.plan.sweep, self.shared.widths
        for i, (tensor_map, source) in enumerate(self.operands[:2]):
            if sweep.row_stages[i] == 1 and not sweep.reads_rows_once(i, widths):
                with cute.arch.elect_one():
                    source.prefetch(tensor_map, widths[i], *box)

    def copy(self, use: Int32, box: tuple[Int32, ...]) -> None:
        # The last operand's buffer comes free first.
        for i, (tensor_map, source) in reversed(list(enumerate(self.operands))):
            channel = self.shared.rows[i]
            channel.acquire(use)
            with cute.arch.elect_one():
                channel.expect(use, channel.stage_bytes)
                source.load(tensor_map, self.shared.row_tile(i, use), channel.full_barrier(use), *box)

    def box(self, step: Step, part: Int32) -> tuple[Int32, ...]:
        item = self.shared.stream.item(step.item)
        (start, length), row = self.plan.rows(item.sequence), item.row + part * self.operands[0][1].box_rows
        head = step.kv_head if self.plan.sweep.by_keys else step.head
        # Rows that need no columns may be spare ones that hold NaN, so they are not read.
        return (
            start + row,
            ptx.select(step.valid == 0, 0, length - row),
            head,
            *_page(self.plan, item.sequence),
        )


@dataclass(frozen=True)
class ColumnLoader:
    plan: Plan
    shared: Shared
    index: int
    operand: Operand  # the cache, if there are `pages`
    pages: Pages | None
    beside: Operand | None  # the targets, if they are not in the cache
    row_stats: RowStats | None
    adder: DqAdder | None
    feature: Any = 0  # the first that is loaded

    @cute.jit
    def run(self) -> None:
        channel, count = self.shared.columns[self.index], Int32(0)
        step = self.shared.stream.take(count)
        while not step.has(DONE):
            sequence = self.shared.stream.item(step.item).sequence
            if cutlass.const_expr(self.pages is None):
                page = _page(self.plan, sequence)
                if cutlass.const_expr(self.plan.sweep.by_keys):
                    self.load(
                        count, self.operand, (sequence.q_start + step.column, step.valid, step.head, *page)
                    )
                else:
                    self.load(
                        count, self.operand, (sequence.k_start + step.column, step.valid, step.kv_head, *page)
                    )
            elif cutlass.const_expr(self.beside is None):
                self.load_pages(count, step, sequence)
            else:
                if step.column < sequence.first_beside:
                    self.load_pages(count, step, sequence)
                else:
                    row = sequence.q_start + sequence.len_q - sequence.len_k + step.column
                    self.load(
                        count, self.beside, (row, step.valid, step.kv_head, *_page(self.plan, sequence))
                    )
            self.add_dq(count)
            count += 1
            step = self.shared.stream.take(count)
        for closing in cutlass.range(count, count + channel.stages, unroll=1):
            if closing < count + 2:
                channel.acquire(closing)
                self.arrive_after_row_stats(closing)
                with cute.arch.elect_one():
                    channel.expect(closing, 0)
            self.add_dq(closing)
        if cutlass.const_expr(self.adder is not None):
            cute.arch.cp_async_bulk_wait_group(0)

    @cute.jit
    def add_dq(self, count: Int32) -> None:
        """The step whose buffer has just been filled again is the one that is about to stage its `dq`."""
        if cutlass.const_expr(self.adder is not None):
            assert self.adder is not None
            earlier = count - self.shared.columns[self.index].stages
            if earlier >= 0:
                self.adder.add(earlier)

    @cute.jit
    def load(self, count: Int32, operand: Operand, box: tuple[Int32, ...]) -> None:
        channel, (tensor_map, source) = self.shared.columns[self.index], operand
        tile = self.shared.column_tile(self.index, count)
        channel.acquire(count)
        if cutlass.const_expr(self.row_stats is not None):
            self.load_row_stats(count, *box[:3])
        with cute.arch.elect_one():
            channel.expect(count, channel.stage_bytes)
            source.load(tensor_map, tile, channel.full_barrier(count), *box, feature=self.feature)

    def load_row_stats(self, count: Int32, row: Int32, valid: Int32, head: Int32) -> None:
        """They are too finely aligned for TMA. As in the tile, what is past the sequence's end is zero."""
        assert self.row_stats is not None
        columns = self.plan.sweep.tile_columns
        for first in range(0, columns, 32):
            column = first + ptx.lane()
            source = self.row_stats.at(head, ptx.select(column < valid, row + column, 0))
            target = self.shared.row_stats[self.index].buffer(count) + row_stat_place(column) * 4
            for which in range(2):
                code, size = "cp.async.ca.shared.global [%0], [%1], 4, %2;", ptx.select(column < valid, 4, 0)
                ptx.asm(code, target + which * columns * 4, source + which * 4, size)
        self.arrive_after_row_stats(count)

    def arrive_after_row_stats(self, count: Int32) -> None:
        if self.row_stats is not None:
            barrier = self.shared.columns[self.index].full_barrier(count)
            ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", barrier)

    def by_lanes(self, boxes: int) -> bool:
        """Whether each lane finds its own box's coordinates. One lane would hold up a forward over eight."""
        return boxes > 4

    def landing(self, count: Int32) -> tuple[Channel, Tile]:
        """Where a step's pages go, and the channel that counts their bytes."""
        return self.shared.columns[self.index], self.shared.column_tile(self.index, count)

    @cute.jit
    def load_pages(self, count: Int32, step: Step, sequence: Sequence) -> None:
        """Lane `i` looks up the page of the tile's box `i`, while the buffer is still in use."""
        (channel, tile), (tensor_map, source) = self.landing(count), self.operand
        assert self.pages is not None
        pages = self.pages.of(sequence, step.column + ptx.lane() * source.box_rows)
        self.shared.columns[self.index].acquire(count)
        with cute.arch.elect_one():
            channel.expect(count, channel.stage_bytes)
        if cutlass.const_expr(self.by_lanes(tile.rows // source.box_rows)):
            first = ptx.lane() * source.box_rows
            row, valid = self.in_page(step, sequence, first)
            if first < tile.rows:
                part = tile.take_rows(first, source.box_rows)
                source.load(tensor_map, part, channel.full_barrier(count), row, valid, step.kv_head, pages)
        else:
            for box in cutlass.range(tile.rows // source.box_rows, unroll_full=True):
                first, page = box * source.box_rows, cute.arch.shuffle_sync(pages, box)
                row, valid = self.in_page(step, sequence, first)
                with cute.arch.elect_one():
                    part = tile.take_rows(first, source.box_rows)
                    source.load(tensor_map, part, channel.full_barrier(count), row, valid, step.kv_head, page)

    def in_page(self, step: Step, sequence: Sequence, first: Int32) -> tuple[Int32, Int32]:
        """The row at which the box from that column starts, and how many rows it may read."""
        assert self.pages is not None
        row = (step.column + first) & ((Int32(1) << self.pages.size_log2) - 1)
        return row, ptx.select(self.pages.in_use(sequence, step.column + first), step.valid - first, 0)
