"""What a warp does with 16 rows of a tile besides its products: hide scores, and write results."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.schedule.masks import score_bits
from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.attention.scoring.evaluation import Coordinates
from keen_attn.kernels.attention.stages.splits import SplitSums
from keen_attn.kernels.attention.weights.weighting import RowState, Weighting
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import write_row
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import Tiling


class Band:
    plan: Plan
    weighting: Weighting

    def first_row(self) -> Int32:
        """In the tile."""
        raise NotImplementedError

    def seen_in(self, item: Item, step: Any) -> list[Int32]:
        """Two words with a bit for each of this thread's scores. They take no account of a boolean mask."""
        column = step.column
        if (
            self.plan.may_split is not None
        ):  # a split with no columns has a step at 0, where rows may see keys
            column = ptx.select(step.valid == 0, item.sequence.len_k, column)
        return (self._seen_by_column if self.plan.sweep.by_keys else self._seen_by_row)(item, column)

    def hide_unseen(self, scores: cute.Tensor, seen: list[Int32]) -> None:
        for word, bit, i in score_bits(self.plan.sweep):
            keep = seen[word] & Int32(cutlass.Uint32(1 << bit)) != 0
            scores[i] = ptx.select(keep, scores[i], self.weighting.hidden, Float32)

    def _seen_by_row(self, item: Item, column: Int32) -> list[Int32]:
        """A word for each of the thread's two queries, straight from its intervals."""
        lane = ptx.lane()

        def columns_below(key: Int32) -> Int32:
            distance = ptx.most(key - column - (lane & 3) * 2, 0)
            return (distance >> 3) * 2 + ptx.least(distance & 7, 2)

        def encode(start: Int32, end: Int32) -> Int32:
            return ptx.bits_between(columns_below(start), columns_below(end))

        row = item.row + self.first_row() + (lane >> 2)
        return [self.plan.mask.bits(item.sequence, row + 8 * half, encode) for half in range(2)]

    def _seen_by_column(self, item: Item, column: Int32) -> list[Int32]:
        """A word for each 64 queries. Each lane works out which of the warp's 16 keys two of them see."""
        lane = ptx.lane()
        first_key, words = item.row + self.first_row(), [Int32(0), Int32(0)]

        def encode(start: Int32, end: Int32) -> Int32:
            return ptx.bits_between(ptx.most(start - first_key, 0), ptx.clamp(end - first_key, 0, 16))

        for group in range(self.plan.sweep.tile_columns // 8):
            if group % 8 == 0:
                query = column + group * 8 + lane * 2
                even, odd = (self.plan.mask.bits(item.sequence, query + i, encode) for i in range(2))
                if self.plan.mask.hides_queries:
                    even, odd = (
                        ptx.select(query + i < item.sequence.len_q, x, 0) for i, x in enumerate((even, odd))
                    )
                pair = even | (odd << 16)
            bits = cute.arch.shuffle_sync(pair, group % 8 * 4 + (lane & 3)) >> (lane >> 2)
            words[group // 8] |= (bits & 0x01010101) << (group % 8)
        return words


class StepPlace:
    """What follows from a step's item, head and first column: the answers of a `Place`, and where rows go."""

    @property
    def band(self) -> Band:
        raise NotImplementedError

    def item(self) -> Item:
        raise NotImplementedError

    def head(self) -> Int32:
        """Of the queries."""
        raise NotImplementedError

    def kv_head(self) -> Int32:
        raise NotImplementedError

    def column(self) -> Int32:
        raise NotImplementedError

    def _rows(self, item: Item) -> list[Int32]:
        return [item.row + self.band.first_row() + (ptx.lane() >> 2) + 8 * half for half in range(2)]

    @property
    def sweep(self) -> Tiling:
        return self.band.plan.sweep

    @property
    def leads(self) -> Boolean | None:
        return ptx.slice_index() == 0 if self.sweep.slices > 1 else None

    def origin(self) -> Coordinates:
        item = self.item()
        corner = self._rows(item)[0], self.column() + (ptx.lane() & 3) * 2
        return Coordinates(item.sequence.index, self.head(), *corner[:: -1 if self.sweep.by_keys else 1])

    def queries(self) -> list[tuple[Int32, Int32, Boolean]]:
        item, head = self.item(), self.head()
        return [(head, item.sequence.q_start + row, row < item.sequence.len_q) for row in self._rows(item)]

    def first_query(self) -> tuple[Int32, Int32]:
        return self.head(), self.item().sequence.q_start

    def first_key(self) -> Int32:
        item = self.item()
        if self.band.plan.sweep.by_keys:
            return item.sequence.k_start + item.row + self.band.first_row()
        return item.sequence.k_start + self.column()

    def keys(self) -> tuple[Int32, Int32]:
        item = self.item()
        start, end = self.band.plan.column_span(item.sequence, item.row)
        return item.sequence.k_start + start, item.sequence.k_start + end

    def write(self, out: GlobalTensor, acc: cute.Tensor, scales: list[Float32], first: Any = 0) -> None:
        """Scale a thread's two rows into `out` from feature `first`. Each lane stores 16 bytes at once."""
        item, plan, feature = self.item(), self.band.plan, first + (ptx.lane() & 3) * 8
        (start, length), head = (
            plan.rows(item.sequence),
            self.kv_head() if plan.sweep.by_keys else self.head(),
        )
        for half, (row, scale) in enumerate(zip(self._rows(item), scales, strict=True)):
            address = out.at(start + row, head, feature, item.sequence.index)
            write_row(address, ptx.select(row < length, out.width - feature, 0), out.dtype, acc, half, scale)

    def write_or_split(
        self, out: GlobalTensor, sums: SplitSums | None, rows: RowState, acc: Any, scales: Any, first: Any = 0
    ) -> None:
        """The same, or else into the `sums` if the item is one split of its rows' columns."""
        if sums is None:
            return self.write(out, acc, scales, first)
        item = self.item()

        def write_split() -> None:
            head, quad = self.head(), ptx.lane() & 3
            for half, (row, row_max) in enumerate(
                zip(self._rows(item), rows.marks() or [None] * 2, strict=True)
            ):
                address, exists = sums.at(item.slot, head, row - item.row, 0), row < item.sequence.len_q
                for i in range(half * 2, cute.size(acc), 4):
                    pair = (x * scales[half] if sums.softmax else x for x in (acc[i], acc[i + 1]))
                    ptx.store("global", address + (first + quad * 2) * 4 + i // 4 * 32, *pair, when=exists)
                if sums.softmax:
                    offset = -ptx.real("lg2.approx", scales[half])
                    ptx.store("global", address + sums.width * 4, offset, row_max, when=exists & (quad == 0))

        ptx.choose(item.splits == 1, lambda: self.write(out, acc, scales, first), write_split)
