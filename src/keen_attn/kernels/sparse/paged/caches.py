"""From a query's slots to the bytes of its keys. Its list goes on with its slots in the extra cache."""

from dataclasses import dataclass, fields
from typing import Any

from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, Uint64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.specs.dsa_paged import CacheNumbers, PagedSparseSpec


@dataclass(frozen=True, kw_only=True)
class TwoLists(Selection):
    """`count` is of both lists, and `keys` of the larger cache. So an id that `counts` may yet be skipped."""

    first_count: Int32
    extra_ids: Int64
    extra_row_bytes: Int64

    def at(self, query: Int32, index: Int32) -> Int64:
        extra = self.extra_ids + ptx.wide(query, self.extra_row_bytes) + ptx.wide(index - self.first_count, 4)
        return ptx.select(index < self.first_count, super().at(query, index), extra, Int64)


@dataclass(frozen=True)
class Cache:
    """See `CacheNumbers`."""

    address: Int64
    page_bytes: Int64
    slots: Int32
    page_size: Int32
    reciprocal: Int32
    shift: Int32

    @staticmethod
    def of(numbers: tuple) -> "Cache":
        n = CacheNumbers(*numbers)
        return Cache(n.address, n.page_bytes, *map(Int32, n[2:]))

    def unless(self, condition: Boolean, other: "Cache") -> "Cache":
        pairs = ((getattr(other, field.name), getattr(self, field.name)) for field in fields(self))
        return Cache(*(ptx.select(condition, yes, no, type(no)) for yes, no in pairs))


@dataclass(frozen=True)
class Record:
    """Where a key lies."""

    codes: Int64  # 0 if it is skipped
    scales: Int64

    @property
    def exists(self) -> Boolean:
        return self.codes != 0

    @property
    def mark(self) -> Int32:
        """In the place of an id, for those who hide the scores of skipped keys."""
        return ptx.select(self.exists, 0, -1)


@dataclass(frozen=True)
class Caches:
    first: Cache
    extra: Cache
    first_count: Int32
    dtype: Constexpr[Any]  # to which keys are widened
    spec: Constexpr[PagedSparseSpec]

    def locate(self, slot: Int32, index: Int32) -> Record:
        """`index` is the slot's place in its list."""
        cache = self.first.unless(index >= self.first_count, self.extra)
        page = Int32(Uint64(Uint32(slot)) * Uint64(Uint32(cache.reciprocal)) >> Uint64(Uint32(cache.shift)))
        start = cache.address + ptx.wide(Uint32(page), cache.page_bytes)
        offset, exists = Uint32(slot - page * cache.page_size), Uint32(slot) < Uint32(cache.slots)
        if self.spec.has_mantissas:
            codes = ptx.select(exists, start + ptx.wide(offset, 656), 0, Int64)
            return Record(codes, codes + 512)
        scales = start + ptx.wide(Uint32(cache.page_size), 576) + ptx.wide(offset, 8)
        return Record(ptx.select(exists, start + ptx.wide(offset, 576), 0, Int64), scales)
