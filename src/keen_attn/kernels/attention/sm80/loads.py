"""A sweep's tiles in shared memory, and the copies that fill them. Whole warps share out each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Constexpr, Int32, Int64

from keen_attn.kernels.attention.schedule.mask_table import MaskTable
from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.problem import Sequence
from keen_attn.kernels.attention.sm80.steps import Step, Steps
from keen_attn.kernels.attention.weights.row_stats import RowStats, row_stat_place
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.tiles import Locate, Tile
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import ROW_STATS_BYTES
from keen_attn.kernels.specs.sm80 import WarpLayout


@dataclass(frozen=True)
class Operands:
    rows: tuple[GlobalTensor, ...]
    columns: tuple[GlobalTensor, ...]  # the cache, if there are `pages`
    beside: tuple[GlobalTensor, ...]  # the targets, if they are not in the cache
    pages: Pages | None
    widths: Constexpr[tuple[int, int]]


@dataclass(frozen=True)
class Loads:
    plan: Plan
    operands: Operands
    row_stats: tuple[RowStats, ...]
    hides_padding: bool
    base: Int32

    @property
    def layout(self) -> WarpLayout:
        return self.plan.sweep.layout(self.operands.widths, len(self.row_stats))

    @property
    def steps(self) -> Steps:
        plan, address = self.plan, self.base + self.layout.item
        return Steps(plan, MaskTable.of(plan), bool(self.operands.beside), self.hides_padding, address)

    @property
    def dtype(self) -> Any:
        return self.operands.rows[0].dtype

    def tile(self, offset: Any, rows: int, width: int, operand: int = 0) -> Tile:
        return Tile.at(self.base + offset, rows, width, self.operands.columns[operand].dtype)

    def own_width(self, operand: int) -> int:
        return self.operands.widths[operand] // self.plan.sweep.crew_size

    def row_tiles(self, operand: int, member: Any) -> list[Tile]:
        """A crew member's features of all the rows: those that it will hold, and the rest."""
        rows, held = self.plan.sweep.tile_rows, self.plan.sweep.held[operand]
        parts = zip(self.layout.rows[operand], (held, self.own_width(operand) - held), strict=True)
        return [self.tile(offset + member * (rows * width * 2), rows, width) for offset, width in parts]

    def column_tile(self, operand: int, stage: Int32) -> Tile:
        sweep, width, offset = self.plan.sweep, self.operands.widths[operand], self.layout.columns[operand]
        if sweep.column_stages[operand] > 1:
            offset += stage * (sweep.tile_columns * width * 2)
        return self.tile(offset, sweep.tile_columns, width, operand)

    def row_stats_at(self, index: int, which: int, stage: Int32) -> Int32:
        size = self.plan.sweep.tile_columns * ROW_STATS_BYTES
        return (
            self.base
            + self.layout.row_stats
            + stage * (len(self.row_stats) * size)
            + (index * size + which * size // 2)
        )

    def start_rows(self, step: Step) -> None:
        """Rows that need no columns may be spare ones that hold NaN, so they are not read."""
        item, sweep = self.steps.item(), self.plan.sweep
        (start, length), head = self.plan.rows(item.sequence), self.steps.heads()[sweep.by_keys]
        valid = ptx.select(step.valid == 0, 0, length - item.row)
        for i, x in enumerate(self.operands.rows):
            for tile in (tile for m in range(sweep.crew_size) for tile in self.row_tiles(i, m) if tile.width):
                locate = _in_order(x, start + item.row, head, item.sequence, valid)
                tiles.start_copy(tile, sweep.threads, locate, x.width)
                x = x.from_feature(tile.width)

    def start_columns(self, operands: Iterable[int], step: Step, stage: Int32) -> None:
        """The row statistics travel with the first operand."""
        sweep, sequence = self.plan.sweep, self.steps.item().sequence
        start = sequence.q_start if sweep.by_keys else sequence.k_start
        head = self.steps.heads(step)[not sweep.by_keys]
        for i in operands:
            x = self.operands.columns[i]
            if self.operands.pages is None:
                locate = _in_order(x, start + step.column, head, sequence, step.valid)
            else:
                locate = self._in_pages(i, self.operands.pages, head, sequence, step)
            tiles.start_copy(self.column_tile(i, stage), sweep.copiers, locate, x.width)
            for index, row_stats in enumerate(self.row_stats * (i == 0)):
                self._start_row_stats(index, row_stats.at(head, start + step.column), step.valid, stage)

    def _in_pages(self, operand: int, pages: Pages, head: Int32, sequence: Sequence, step: Step) -> Locate:
        def locate(row: Int32, further: int) -> tuple[Int64, Boolean]:
            key = step.column + row + further
            inside = key & ((Int32(1) << pages.size_log2) - 1)
            address = self.operands.columns[operand].at(inside, head, 0, pages.of(sequence, key))
            if self.operands.beside:
                packed = sequence.q_start + sequence.len_q - sequence.len_k + key
                beside = self.operands.beside[operand].at(packed, head, 0, sequence.index)
                address = ptx.select(step.column < sequence.first_beside, address, beside, Int64)
            return address, (row < step.valid - further) & pages.in_use(sequence, key)

        return locate

    def _start_row_stats(self, index: int, first: Int64, valid: Int32, stage: Int32) -> None:
        """As in the tile, what is past the sequence's end is zero."""
        column, which, columns = ptx.thread() >> 1, ptx.thread() & 1, self.plan.sweep.tile_columns
        assert 2 * columns <= self.plan.sweep.copiers
        ptx.asm(
            "cp.async.ca.shared.global [%0], [%1], 4, %2;",
            self.row_stats_at(index, 0, stage) + (which * columns + row_stat_place(column)) * 4,
            first + ptx.thread() * 4,
            ptx.select(column < valid, 4, 0),
            when=column < columns,
        )


def _in_order(x: GlobalTensor, first: Int32, head: Int32, sequence: Sequence, valid: Int32) -> Locate:
    def locate(row: Int32, further: int) -> tuple[Int64, Boolean]:
        return x.at(first + row, head, 0, sequence.index) + x.row_bytes * further, row < valid - further

    return locate
