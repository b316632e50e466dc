"""The indexer's problem over a paged cache. A key's id is its position in its request until the very end.

Lengths and pages may hold anything. Those who score keys only stay in bounds, and the last kernel judges.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32, Uint64

from keen_attn.kernels.attention.schedule.problem import Ints
from keen_attn.kernels.device import ptx
from keen_attn.kernels.indexer.problem import IndexProblem
from keen_attn.kernels.specs.dsa_paged import LONG_SPLIT, PagedIndexerNumbers, PagedIndexerSpec
from keen_attn.kernels.specs.faults import Fault
from keen_attn.kernels.specs.indexer import HEAD_DIM, SPLIT_KEYS, IndexerNumbers


@dataclass(frozen=True)
class PagedKeys:
    address: Int64
    page_bytes: Int64
    pages: Int32
    page_size_log2: Int32
    table: Ints
    table_row_bytes: Int64

    def page_of(self, request: Int32, key: Int32, exists: Boolean) -> Int32:
        """The low word of its entry in the table, or -1."""
        row = self.table.address + ptx.wide(request, self.table_row_bytes)
        return ptx.load_id(row + ptx.wide(key >> self.page_size_log2, self.table.step & -2), exists)

    def offset_of(self, key: Int32) -> Int32:
        return key & ((Int32(1) << self.page_size_log2) - 1)

    def locate(self, key: Int32, page: Int32) -> tuple[Int64, Int64]:
        """The address of a key's codes, or 0 if its page is outside the cache, and that of its scale."""
        start, offset = self.address + ptx.wide(Uint32(page), self.page_bytes), Uint32(self.offset_of(key))
        codes = ptx.select(Uint32(page) < Uint32(self.pages), start + ptx.wide(offset, HEAD_DIM), 0, Int64)
        return codes, start + (Int64(HEAD_DIM) << Int64(self.page_size_log2)) + ptx.wide(offset, 4)


@dataclass(frozen=True)
class PagedProblem(IndexProblem):
    """Every group of queries has `splits` blocks. `keys` is the room in a row of the table."""

    first_row: Int32
    request_rows: Int32
    least_splits: Int32
    sm_count: Int32
    cache: PagedKeys

    @staticmethod
    def over(n: IndexerNumbers, paged: PagedIndexerNumbers, spec: PagedIndexerSpec) -> "PagedProblem":
        table = Ints(paged.table, paged.table_step), paged.table_row_bytes
        sizes = Int32(paged.pages), Int32(paged.page_size_log2)
        cache = PagedKeys(paged.cache, paged.page_bytes, *sizes, *table)
        counts = map(Int32, (paged.first_row, paged.request_rows, paged.least_splits, paged.sm_count))
        return PagedProblem(*vars(IndexProblem.of(n, spec)).values(), *counts, cache)  # type: ignore[call-arg]

    def request_of(self, row: Int32) -> Int32:
        return ptx.divide(self.first_row + row, self.request_rows)

    def range_of(self, row: Int32) -> tuple[Int32, Int32]:
        return Int32(0), ptx.clamp(self.ends.at(self.first_row + row), 0, self.keys)

    def id_of(self, row: Int32, key: Int32, exists: Boolean | bool = True) -> Int32:
        page = self.cache.page_of(self.request_of(row), key, Boolean(exists))
        return ptx.select(Boolean(exists), page << self.cache.page_size_log2 | self.cache.offset_of(key), -1)

    @property
    def most_listed(self) -> Int32:
        return self.capacity

    @property
    def merging_blocks(self) -> Int32:
        return 2 * self.sm_count

    def split_range(self, first_row: Int32, split: Int32) -> tuple[Int32, Int32]:
        """The first key of a split and its end. Only a long request uses more than the least splits."""
        length, step = Int32(0), self.spec.warps * self.spec.key_tile
        for query in range(self.spec.group):
            length = ptx.most(length, self.scored_range(first_row + query)[1])
        used = ptx.clamp(ptx.ceil_divide(length, LONG_SPLIT), self.least_splits, self.splits)
        size = ptx.most(ptx.ceil_divide(length, used * step) * step, SPLIT_KEYS)
        return split * size, ptx.least((split + 1) * size, length)

    @cute.jit
    def fault(self, request: Int32, threads: cutlass.Constexpr[int]) -> Int32:
        """For a block: a `Fault` of the request's lengths, or else of the pages that they need, or 0."""
        least, longest, stray = Int32(0), Int32(0), Boolean(False)
        for query in cutlass.range(ptx.lane(), self.request_rows, 32, unroll=1):
            length = self.ends.at(request * self.request_rows + query)
            least, longest = ptx.least(least, length), ptx.most(longest, length)
        least, longest = cute.arch.warp_redux_sync(least, "min"), cute.arch.warp_redux_sync(longest, "max")
        cache, last = self.cache, ptx.least(longest, self.keys) - 1
        for entry in cutlass.range(ptx.thread(), (last >> cache.page_size_log2) + 1, threads, unroll=4):
            page = cache.table.wide_at(entry, ptx.wide(request, cache.table_row_bytes))
            stray |= Uint64(page) >= Uint64(cache.pages)
        fault = ptx.select(ptx.at_barrier("or", stray, 0, threads), int(Fault.PAGE_IDS), 0)
        fault = ptx.select(longest > self.keys, int(Fault.TOO_FEW_PAGES), fault)
        return ptx.select(least < 0, int(Fault.KEY_OFFSETS), fault)
