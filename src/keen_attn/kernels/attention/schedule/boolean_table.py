"""A boolean mask as a sweep wants it: whether each tile is touched and covered, and each consumer's bits.

A dimension along which the mask is broadcast has one entry, so a padding mask's table is tiny.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from keen_attn.kernels.attention.schedule.block_table import BlockTable
from keen_attn.kernels.attention.schedule.masks import Blocks, Booleans, Span, score_bits
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.problem import Problem, Sequence
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling


@dataclass(frozen=True)
class BooleanTable:
    booleans: Booleans
    sweep: Constexpr[Tiling]

    @staticmethod
    def of(plan: Plan) -> "BooleanTable | BlockTable | None":
        if isinstance(plan.mask.booleans, Blocks):
            return BlockTable(plan.mask.booleans, plan.sweep)
        return None if plan.mask.booleans is None else BooleanTable(plan.mask.booleans, plan.sweep)

    @property
    def tile(self) -> tuple[int, ...]:
        return 1, 1, *self.sweep.tile_shape

    def counts(self) -> list[Int32]:
        """Of tiles, in each dimension."""
        return [ptx.ceil_divide(*pair) for pair in zip(self.booleans.sizes, self.tile, strict=True)]

    def entry(self, index: Int32) -> Int64:
        return self.booleans.table + ptx.wide(index, self.sweep.boolean_tile_bytes)

    def entry_of(self, *element: Int32) -> Int64:
        index = Int32(0)
        for place, width, count in zip(element, self.tile, self.counts(), strict=True):
            index = index * count + ptx.clamp(ptx.divide(place, width), 0, count - 1)
        return self.entry(index)

    @cute.jit
    def classify(self, sequence: Sequence, heads: Span, row: Int32, key: Int32) -> tuple[Boolean, Boolean]:
        """Whether the tile that holds this query row and this key is touched, and whether it is covered."""
        touched, covered = Int32(0), Int32(1)
        for head in cutlass.range(heads[0], ptx.least(heads[1], heads[0] + self.booleans.sizes[1]), unroll=1):
            entry = self.entry_of(sequence.index, head, row, key)
            flags = ptx.load("global", entry + self.sweep.tile_rows * 16, 2)
            touched, covered = touched | flags[0], covered & flags[1]
        return touched != 0, covered != 0

    def words(self, sequence: Sequence, head: Int32, row: Int32, column: Int32, thread: Int32) -> Any:
        pair = (column, row) if self.sweep.by_keys else (row, column)
        return ptx.load("global", self.entry_of(sequence.index, head, *pair) + thread * 8, 2)

    def reaches(self, sequence: Sequence, row: Int32) -> list[Span]:
        return []

    def clear(self, problem: Problem, threads: int) -> None:
        pass

    def fill(self, plan: Plan, stream: Any) -> None:
        batch, heads, queries, keys = self.counts()
        grid, block = [batch * heads * queries * keys, 1, 1], [self.sweep.tile_rows * 2, 1, 1]
        if plan.redo is not None:  # whose plan is nearly always empty
            grid[0] = ptx.least(grid[0], plan.problem.blocks * 8)
        _fill(self, plan).launch(grid=grid, block=block, stream=stream, use_pdl=self.sweep.chains)


@cute.kernel
def _fill(table: BooleanTable, plan: Plan) -> None:
    ptx.await_predecessor(table.sweep.chains)
    ptx.admit_successor(table.sweep.chains)
    if cutlass.const_expr(plan.redo is None):
        _fill_tile(table, ptx.block())
    else:
        tiles = ptx.select(plan.totals()[0] > 0, math.prod(table.counts()), 0)
        for index in cutlass.range(ptx.block(), tiles, cute.arch.grid_dim()[0], unroll=1):
            _fill_tile(table, index)


def _fill_tile(table: BooleanTable, index: Int32) -> None:
    """Each thread stands for a consumer. An element past an end repeats the last one."""
    mask, sweep, entry = table.booleans, table.sweep, table.entry(index)
    corner: list[Int32] = []
    for count, width in zip(table.counts()[::-1], table.tile[::-1], strict=True):
        rest = ptx.divide(index, count)
        corner, index = [(index - rest * count) * width, *corner], rest
    row, column = (ptx.thread() >> 5) * 16 + (ptx.lane() >> 2), (ptx.lane() & 3) * 2

    words, every = [Int32(0), Int32(0)], Int32(1)
    for word, bit, i in score_bits(sweep):
        pair = row + i // 2 % 2 * 8, column + i // 4 * 8 + i % 2
        offsets, address = (0, 0, *(pair[::-1] if sweep.by_keys else pair)), mask.address
        for first, offset, size, step in zip(corner, offsets, mask.sizes, mask.steps, strict=True):
            address += ptx.wide(ptx.least(first + offset, size - 1), step)
        seen = Int32(ptx.asm("ld.global.nc.u8 %0, [%1];", address, returns=[Int32]) != 0)
        words[word], every = words[word] | seen << bit, every & seen

    ptx.store("global", entry + ptx.thread() * 8, *words)
    some, threads = words[0] | words[1], sweep.tile_rows * 2
    flags = ptx.at_barrier("or", some != 0, 0, threads), ptx.at_barrier("and", every != 0, 0, threads)
    ptx.store("global", entry + sweep.tile_rows * 16, *flags, when=ptx.thread() == 0)
