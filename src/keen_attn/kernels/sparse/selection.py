"""The ids of a sparse call, and how its queries are dealt to the blocks. Ids may hold anything."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.wide import ROWS, SelectionNumbers

_SEARCHED = 256  # ids in one round of `extent`


def own_rows() -> list[Int32]:
    """The two rows of a warpgroup's tile that a thread has."""
    return [((ptx.thread() >> 5) & 3) * 16 + (ptx.lane() >> 2) + 8 * half for half in range(2)]


@dataclass(frozen=True)
class Work:
    """A tile of the heads of one query, with one split of its ids."""

    query: Int32
    head: Int32  # the first
    row: Int32  # of the results, in which each split has its own
    start: Int32  # among the query's ids
    end: Int32


@dataclass(frozen=True)
class Selection:
    ids: Int64  # int32 `[queries, count]`, with a unit last stride
    row_bytes: Int64
    count: Int32
    keys: Int32
    queries: Int32
    heads: Int32
    splits: Int32
    split_ids: Int32  # how many ids each split has
    blocks: Int32  # the width of a persistent grid
    rows: Constexpr[int] = ROWS  # heads in a tile

    @staticmethod
    def of(numbers: tuple) -> "Selection":
        n = SelectionNumbers(*numbers)
        return Selection(n.ids, n.row_bytes, *map(Int32, n[2:]))

    @property
    def head_tiles(self) -> Int32:
        return ptx.ceil_divide(self.heads, self.rows)

    def items(self) -> Int32:
        """How many pieces of work this block has. Neighbours share a query, and so its keys in L2."""
        return ptx.ceil_divide(self.queries * self.splits * self.head_tiles - ptx.block(), self.blocks)

    def work(self, item: Int32) -> Work:
        index = item * self.blocks + ptx.block()
        row = ptx.divide(index, self.head_tiles)
        query = ptx.divide(row, self.splits)
        start = (row - query * self.splits) * self.split_ids
        head = (index - row * self.head_tiles) * self.rows
        return Work(query, head, row, start, ptx.least(start + self.split_ids, self.count))

    def own_heads(self, work: Work) -> list[tuple[Int32, Boolean]]:
        return self.heads_of(work, own_rows())

    def heads_of(self, work: Work, rows: list[Int32]) -> list[tuple[Int32, Boolean]]:
        """For each row: its head or else the last one, and whether it exists."""
        return [(ptx.least(work.head + row, self.heads - 1), work.head + row < self.heads) for row in rows]

    def ids_of(self, work: Work) -> "Selection":
        """What to ask for the ids of this work."""
        return self

    def at(self, query: Int32, index: Int32) -> Int64:
        return self.ids + ptx.wide(query, self.row_bytes) + ptx.wide(index, 4)

    def read(self, query: Int32, index: Int32, exists: Boolean) -> Int32:
        """An id as it is stored, or -1."""
        return ptx.load_id(self.at(query, index), exists)

    def counts(self, key: Int32) -> Boolean:
        return Uint32(key) < Uint32(self.keys)

    @cute.jit
    def extent(self, work: Work) -> Int32:
        """For a warp: how many of the work's ids there are up to the last one that counts."""
        end, found = work.end, Int32(0)
        while (found == 0) & (end > work.start):
            places = [end - ptx.lane() - back for back in range(0, _SEARCHED, 32)]
            keys = [self.read(work.query, place - 1, place > work.start) for place in places]
            for i in cutlass.range_constexpr(len(keys)):
                found = ptx.most(found, ptx.select(self.counts(keys[i]), places[i] - work.start, 0))
            found = cute.arch.warp_redux_sync(found, "max")
            end -= _SEARCHED
        return found
