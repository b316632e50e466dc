"""Which tiles of columns an item needs. A warp looks at 32 of them at once, and keeps them as bit sets."""

import dataclasses
import functools
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32

from keen_attn.kernels.attention.schedule.block_table import BlockTable
from keen_attn.kernels.attention.schedule.boolean_table import BooleanTable
from keen_attn.kernels.attention.schedule.mask_table import MaskTable
from keen_attn.kernels.attention.schedule.masks import Span, overlaps
from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.attention.schedule.problem import Sequence
from keen_attn.kernels.attention.schedule.stream import PARTIAL
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import MAX_ROWS


@dataclass(frozen=True)
class Walk:
    plan: Plan
    table: MaskTable | BooleanTable | BlockTable | None
    beside: bool  # whether the targets stand beside a cache
    hides_padding: bool  # whether the zeros that fill up a tile of keys would have a weight that counts

    def item(self, place: Int32) -> Item:
        """From shared memory. Reading it again is cheaper than the registers to keep it."""
        raise NotImplementedError

    def in_run(self, item: Item, head: Int32) -> tuple[Int32, Int32]:
        """Work is counted by tiles and then heads. In a run it goes the other way: this head and row."""
        work = item.split * self.plan.heads + head
        head = ptx.divide(work, item.slot)
        later = (work - head * item.slot - item.split) * self.plan.sweep.tile_rows
        return head, item.row + later if self.plan.sweep.by_keys else item.row - later

    def placed(self, item: Item, head: Int32) -> tuple[Int32, Item]:
        """The same for any item. One outside any run is in a run of length 1, unless it is a split."""
        place, run = (ptx.select(item.splits == 1, *choice) for choice in ((item.split, 0), (item.slot, 1)))
        head, row = self.in_run(dataclasses.replace(item, split=place, slot=run), head)
        return head, dataclasses.replace(item, row=row)

    def first_needed(self, place: Int32, base: Int32, needed: Int32, whole: Int32) -> tuple[Int32, ...]:
        """That tile's first column, how many it has, and `PARTIAL` or 0.

        Rows that need nothing get one step of zeros, so that consumers have no special case.
        """
        empty, bit = needed == 0, ptx.lowest_bit(needed) & 31
        start, stop = self.tile_span(self.item(place).sequence, base + bit)
        start, valid = ptx.select(empty, 0, start), ptx.select(empty, 0, stop - start)
        partial = ptx.select(empty | ((whole >> bit) & 1 != 0), 0, PARTIAL)
        if self.hides_padding:
            partial = ptx.select(self.is_padded(self.item(place), valid), PARTIAL, partial)
        return start, valid, partial

    def is_padded(self, item: Item, valid: Int32) -> Boolean:
        sweep = self.plan.sweep
        if not sweep.by_keys:
            return valid < sweep.tile_columns
        padded = item.row + sweep.tile_rows > item.sequence.len_k
        return padded | (valid < sweep.tile_columns) if self.plan.mask.hides_queries else padded

    @cute.jit
    def search(
        self, place: Int32, heads: Span, base: Int32, end: Int32, needed: Int32, whole: Int32
    ) -> tuple[Int32, ...]:
        """Move on until a needed tile is in view, or none is left."""
        while (needed == 0) & (base + 32 < end):
            base = self.skip_gap(self.item(place), base + 32, end)
            needed, whole = self.classify(self.item(place), heads, base, end)
        return base, needed, whole

    def skip_gap(self, item: Item, tile: Int32, end: Int32) -> Int32:
        """The first tile from this one on that may be needed, so that long gaps cost nothing."""
        sequence, ruled = item.sequence, self.plan.column_spans(item.sequence, item.row)
        reaches = [] if self.table is None else self.table.reaches(sequence, item.row)
        for spans in filter(None, (ruled[: len(ruled) * (len(ruled) > 1)], reaches)):
            column = self.tile_span(sequence, tile)[0]
            ahead = (ptx.select(ptx.most(a, column) < b, ptx.most(a, column), MAX_ROWS) for a, b in spans)
            tile = ptx.least(self.tile_of(sequence, functools.reduce(ptx.least, ahead)), end)
        return tile

    def classify(self, item: Item, heads: Span, base: Int32, end: Int32) -> tuple[Int32, Int32]:
        """Of the 32 tiles from `base`, as bit sets: those that are needed, and those that are shown whole."""
        sequence, tile = item.sequence, base + ptx.lane()
        rows = self.plan.row_span(sequence, item.row)
        columns = self.tile_span(sequence, ptx.least(tile, end - 1))
        queries, keys = (columns, rows) if self.plan.sweep.by_keys else (rows, columns)
        needed, whole = self.plan.mask.classify(sequence, queries, keys)
        if self.table is not None:
            touched, covered = self.table.classify(sequence, heads, queries[0], keys[0])
            needed, whole = needed & touched, whole & covered
            if reaches := self.table.reaches(sequence, item.row):
                needed &= overlaps(reaches, columns)
        return cute.arch.vote_ballot_sync(needed & (tile < end)), cute.arch.vote_ballot_sync(whole)

    @cute.jit
    def tile_range(self, item: Item) -> Span:
        start, end = self.plan.column_span(item.sequence, item.row)
        first = self.tile_of(item.sequence, start)
        count = ptx.select(start < end, self.tile_of(item.sequence, end - 1) + 1 - first, 0)
        skipped = Int32(0)
        if item.splits > 1:
            skipped = ptx.divide(count * item.split, item.splits)
            count = ptx.divide(count * (item.split + 1), item.splits)
        return first + skipped, first + count

    def tile_span(self, sequence: Sequence, tile: Int32) -> Span:
        """Keys beside the cache start a new tile, so that each tile has one source."""
        width = self.plan.sweep.tile_columns
        start, limit = tile * width, sequence.len_q if self.plan.sweep.by_keys else sequence.len_k
        if self.beside:
            seam = sequence.first_beside
            limit = ptx.select(start < seam, seam, limit)
            start = ptx.select(start < seam, start, start - ptx.ceil_divide(seam, width) * width + seam)
        return start, ptx.least(start + width, limit)

    def tile_of(self, sequence: Sequence, column: Int32) -> Int32:
        width = self.plan.sweep.tile_columns
        if self.beside:
            seam = sequence.first_beside
            column = ptx.select(column < seam, column, column - seam + ptx.ceil_divide(seam, width) * width)
        return ptx.divide(column, width)
