"""Exact selection among candidates, by a warp, a block or a cluster of blocks.

A candidate is one 64-bit *rank*: its score as an ordered integer, above the complement of its id. So a
higher rank is a better score or else a lower id, no two ranks are equal, and ties need no further thought.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.indexer import CANDIDATE_BYTES

_DIGIT = 10
BINS = 1 << _DIGIT
HISTOGRAM_BYTES = (BINS + 4) * 4  # a spare bin takes the rest, since a skipped atomic is a branch
_WIDEST = 64 - _DIGIT
_NEARBY = 47  # bins of this many bits span four octaves of scores, where a rising bound usually lands

Chunk = list[tuple[Uint64, Boolean]]  # a thread's ranks, and whether each exists
Visitor = Callable[[Chunk], None]  # called by whole warps


def rank_of(score: Float32, key: Int32) -> Uint64:
    """-0 ranks as 0. The GPU's arithmetic gives one NaN, 0x7FFFFFFF, which wraps to the lowest place."""
    bits = score.bitcast(Int32)
    return join(~key, ptx.select(bits < 0, 1 - bits, bits - 0x7FFFFFFF))


def join(low: Int32, high: Int32) -> Uint64:
    return Uint64(ptx.asm("mov.b64 %0, { %1, %2 };", low, high, returns=[Int64]))


def key_of(rank: Uint64) -> Int32:
    return ~Int32(rank)


def store(space: ptx.Space, address: Any, rank: Uint64, when: Boolean | None = None) -> None:
    ptx.asm(f"st.{space}.b64 [%0], %1;", address, Int64(rank), when=when)


def read_chunk(space: ptx.Space, address: Any, first: Int32, count: Int32, size: int, lane: Int32) -> Chunk:
    """For a warp: the `size` candidates from `first` on, of a list of `count`."""
    first += lane * 2
    address, left = address + first * CANDIDATE_BYTES, count - first
    code, chunk = f"ld.{space}.v2.b64 {{ %0, %1 }}, [%2];", []
    for i in range(0, size, 64):
        pair = ptx.asm(code, address + i * CANDIDATE_BYTES, returns=[Int64] * 2, when=i < left)
        chunk += [(Uint64(rank), i + j < left) for j, rank in enumerate(pair)]
    # Or the assembler moves each load down to its use, and they no longer overlap.
    cute.arch.sync_warp()
    return chunk


@dataclass(frozen=True)
class Histogram:
    """1,024 bins of `2 ** shift` ranks each, from `low` up. The last also counts every rank above it."""

    address: Int32
    low: Uint64
    shift: Int32

    def clear(self, member: Int32, members: int) -> None:
        for first in range(0, BINS * 4, members * 16):
            offset = first + member * 16
            ptx.store("shared", self.address + offset, 0, 0, 0, 0, when=offset < BINS * 4)

    def index(self, rank: Uint64, exists: Boolean) -> Int32:
        index = ptx.asm(
            "{ .reg .u64 d; sub.u64 d, %1, %2; shr.u64 d, d, %3; cvt.sat.u32.u64 %0, d;"
            f" min.u32 %0, %0, {BINS - 1}; }}",
            *(Int64(rank), Int64(self.low), self.shift),
            returns=[Int32],
        )
        return ptx.select(exists & (rank >= self.low), index, BINS)

    def add(self, chunk: Chunk) -> None:
        for rank, exists in chunk:
            ptx.asm("red.shared.add.u32 [%0], 1;", self.address + self.index(rank, exists) * 4)

    def locate(self, topk: Int32, lane: Int32) -> tuple[Int32, Int32]:
        """For a warp: the highest bin from which on there are `topk` ranks, and how many there are."""
        own = self.address + lane * 128
        total = sum(sum(ptx.load("shared", own + ((i + lane) & 7) * 16, 4)) for i in range(8))
        coarse, above, _ = _crossing(total, Int32(0), topk, lane)
        counts = ptx.load("shared", self.address + coarse * 128 + lane * 4)
        fine, _, kept = _crossing(counts, above, topk, lane)
        return coarse * 32 + fine, kept


def _crossing(count: Int32, above: Int32, topk: Int32, own_lane: Int32) -> tuple[Int32, Int32, Int32]:
    """Summing down from lane 31: the lane that reaches `topk`, and the sum before and after it."""
    through = ptx.running_sum(count, own_lane)
    before = above + cute.arch.shuffle_sync(through, 31) - through
    lane = 31 - Int32(cute.arch.clz(cute.arch.vote_ballot_sync(before + count >= topk) | 1))
    return lane, cute.arch.shuffle_sync(before, lane), cute.arch.shuffle_sync(before + count, lane)


@dataclass(frozen=True)
class _Widest(Histogram):
    """The bins that span all ranks, for which a rank's leading bits are its index."""

    def index(self, rank: Uint64, exists: Boolean) -> Int32:
        return ptx.select(exists, Int32(rank >> _WIDEST), BINS)


def _count(team: Any, histogram: Histogram, topk: Int32) -> tuple[Int32, Int32]:
    histogram.clear(team.member(), team.members)
    team.sync()
    team.visit(histogram.add)
    found = team.total(histogram).locate(topk, team.member() & 31)
    team.sync()
    return found


def first_bound(team: Any, address: Int32, topk: Int32) -> tuple[Uint64, Int32]:
    """What the first pass of `raise_bound` gives from a bound of 0, in a third of the instructions."""
    index, kept = _count(team, _Widest(address, Uint64(0), Int32(_WIDEST)), topk)
    return Uint64(index) << _WIDEST, kept


@cute.jit
def raise_bound(team: Any, address: Int32, bound: Uint64, topk: Int32, limit: Int32) -> tuple[Uint64, Int32]:
    """A rank that from `topk` to `limit` candidates reach, and how many do. At least `topk` reach `bound`.

    The histogram at `address` has `team.members` threads, with `member()`, `sync()` and `visit(visitor)`.
    `team.total(histogram)` waits for all visits, and gives the counts of the whole team.
    """
    guessing = bound != 0
    shift, kept = ptx.select(guessing, _NEARBY, _WIDEST), limit + 1
    while kept > limit:
        index, kept = _count(team, Histogram(address, bound, shift), topk)
        bound += Uint64(index) << Uint64(shift)
        shift = ptx.select(guessing & (index == BINS - 1), _WIDEST, ptx.most(shift - _DIGIT, 0))
        guessing = Boolean(False)
    return bound, kept


@dataclass(frozen=True)
class WarpList:
    """One list of candidates, with a warp as the team."""

    address: Int64
    count: Int32
    lane: Int32  # given by the caller, who so decides how early what follows from it is found

    members = 32
    _CHUNK = 1024  # what is in flight sets the speed, and the accumulator's registers are free by now

    def member(self) -> Int32:
        return self.lane

    def sync(self) -> None:
        cute.arch.sync_warp()

    def total(self, histogram: Histogram) -> Histogram:
        self.sync()
        return histogram

    @cute.jit
    def visit(self, visitor: Visitor) -> None:
        for first in cutlass.range(0, self.count, self._CHUNK, unroll=1):
            visitor(read_chunk("global", self.address, first, self.count, self._CHUNK, self.lane))

    def keep(self, bound: Uint64, final: Boolean, ids: Int64, id_bytes: Int64) -> None:
        """Move the candidates that reach `bound` to the front, or if `final`, their keys to `ids`."""
        kept = cute.make_rmem_tensor(1, Int32)
        kept[0] = 0
        lower_lanes = ptx.bits_between(Int32(0), self.lane)

        def move(chunk: Chunk) -> None:
            for rank, exists in chunk:
                stays = exists & (rank >= bound)
                lanes = cute.arch.vote_ballot_sync(stays)
                place = kept[0] + cute.arch.popc(lanes & lower_lanes)
                store("global", self.address + ptx.wide(place, CANDIDATE_BYTES), rank, stays & ~final)
                ptx.store("global", ids + place * id_bytes, key_of(rank), when=stays & final)
                kept[0] += cute.arch.popc(lanes)

        self.visit(move)
