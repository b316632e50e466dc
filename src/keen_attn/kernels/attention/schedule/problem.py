"""The run-time facts of a call. Metadata may hold anything, so every value is clamped where it is read."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from keen_attn.kernels.device import ptx


@dataclass(frozen=True)
class Ints:
    """A strided int32 or int64 vector. With address 0, `step` is a constant that every index gives."""

    address: Int64
    step: Int64  # in bytes, plus 1 for int64

    def wide_at(self, index: Any, offset: Any = 0) -> Int64:
        """The element `offset` bytes after `index`."""
        return ptx.asm(
            "{ .reg .pred long; setp.ne.b32 long, %2, 0; mov.b64 %0, 0;"
            " @long ld.global.nc.s64 %0, [%1]; @!long ld.global.nc.s32 %0, [%1]; }",
            self.address + ptx.wide(index, self.step & -2) + offset,
            Int32(self.step) & 1,
            returns=[Int64],
        )

    def words_at(self, index: Int32) -> tuple[Int32, Int32]:
        """The low word, and the high one or else 0. Neither load waits for the other."""
        address, code = self.address + ptx.wide(index, self.step & -2), "ld.global.nc.b32 %0, [%1];"
        high = ptx.asm(code, address + 4, returns=[Int32], when=Int32(self.step) & 1 != 0)
        return ptx.asm(code, address, returns=[Int32]), high

    def at(self, index: Any, offset: Any = 0) -> Int32:
        """As `wide_at`, saturated."""
        return ptx.saturate(self.wide_at(index, offset))

    def bounds(self, index: Int32) -> tuple[Int64, Int64]:
        """Where that sequence starts and ends, if these are offsets."""
        return self.wide_at(index), self.wide_at(index + 1)

    @cute.jit
    def at_or_constant(self, index: Int32) -> Int32:
        value = Int32(self.step)
        if self.address != 0:
            value = self.at(index)
        return value


@dataclass(frozen=True)
class Offsets(Ints):
    """Where sequences start. With address 0, they all have the length `step`."""

    @cute.jit
    def at(self, index: Any, offset: Any = 0) -> Int32:
        value = Int32(self.step) * index
        if self.address != 0:
            value = ptx.saturate(self.wide_at(index))
        return value


@dataclass(frozen=True)
class Lengths(Ints):
    """In the place of offsets whose differences alone count."""

    def bounds(self, index: Int32) -> tuple[Int64, Int64]:
        return Int64(0), self.wide_at(index)


@dataclass(frozen=True)
class Sequence:
    """One sequence. It lies inside the packed tensors, and its counts are at most `len_k`."""

    q_start: Int32
    len_q: Int32
    k_start: Int32
    len_k: Int32
    num_targets: Int32
    num_contexts: Int32
    index: Int32

    @property
    def first_beside(self) -> Int32:
        """The first key that is not in the cache, when the targets stand beside it."""
        return self.len_k - ptx.least(self.num_targets, self.len_q)

    def position(self, row: Int32) -> Int32:
        """The key position at which a query row stands."""
        return row + self.len_k - self.len_q


@dataclass(frozen=True)
class Damage:
    """The sequences from `first` up to `end` lie among bad offsets. The others are disjoint and in order."""

    first: Int32  # -1 if the spare rows before the sequences are among them
    end: Int32  # likewise, one more than the batch for those after

    def covers(self, index: Int32) -> Boolean:
        return (self.first <= index) & (index < self.end)

    def rows(self, offsets: Ints, rows: Int32, batch: Int32) -> tuple[Int32, Int32]:
        """The rows that no other sequence has."""
        start = ptx.select(self.first < 0, 0, offsets.at(ptx.most(self.first, 0)))
        return start, ptx.select(self.end > batch, rows, offsets.at(ptx.least(self.end, batch)))


@dataclass(frozen=True)
class Problem:
    batch: Int32
    rows_q: Int32
    rows_k: Int32
    heads: Int32
    group: Int32  # query heads for each key head
    members: Int32  # how many of those share a piece of work by keys: all, but for `GroupSums`
    blocks: Int32  # the width of a persistent grid
    cu_q: Ints
    cu_k: Ints
    counts: tuple[Ints, Ints] | None  # of targets and of contexts
    paged: Constexpr[bool]  # then only the differences of `cu_k` count, and `rows_k` bounds each
    # Whether tensors have a leading dimension of sequences. Rows still count as if they were packed, and that
    # dimension's stride is the *skew*: how far each sequence is from where packing would put it.
    padded: Constexpr[bool]

    def side(self, keys: bool) -> tuple[Ints, Int32]:
        """The offsets and the number of rows, of the queries or of the `keys`."""
        return (self.cu_k, self.rows_k) if keys else (self.cu_q, self.rows_q)

    def sequence(self, index: Int32) -> Sequence:
        """Sequences -1 and `batch` are the spare rows before and after the real ones."""

        def extent(offsets: Ints, rows: Int32) -> tuple[Int32, Int32]:
            start = ptx.clamp(offsets.at(ptx.most(index, 0)), 0, rows)
            end = ptx.clamp(offsets.at(ptx.least(index + 1, self.batch)), 0, rows)
            start = ptx.select(index < 0, 0, start)
            return start, ptx.select(index >= self.batch, rows, end) - start

        real = ptx.clamp(index, 0, self.batch - 1)
        q_start, len_q = extent(self.cu_q, self.rows_q)
        if self.paged:
            start, end = self.cu_k.bounds(real)
            k_start, len_k = Int32(0), ptx.clamp(ptx.saturate(end - start), 0, self.rows_k)
        else:
            k_start, len_k = extent(self.cu_k, self.rows_k)
        targets = contexts = Int32(0)
        if self.counts is not None:
            targets, contexts = (ptx.clamp(counts.at_or_constant(real), 0, len_k) for counts in self.counts)
        return Sequence(q_start, len_q, k_start, len_k, targets, contexts, real)
