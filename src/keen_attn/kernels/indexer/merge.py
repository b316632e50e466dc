"""Choose among the candidates that the splits of a row's keys left.

Once few candidates reach the bound, they move to a shortlist in shared memory, where the remaining passes
cost little. The grid's second dimension is the row, and its first a block's place in that row's team.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.indexer import ranking
from keen_attn.kernels.indexer.problem import IndexProblem
from keen_attn.kernels.specs.indexer import CANDIDATE_BYTES

THREADS = ranking.BINS // 2
_WARPS = THREADS // 32

# Shared memory: the block's histogram, the team's, the shortlist and its length, how many ids the team has
# written (in its first block), and each split's count.
TOTALS = ranking.HISTOGRAM_BYTES
_LIST = TOTALS + ranking.HISTOGRAM_BYTES


@dataclass(frozen=True)
class Team:
    """The blocks that merge a row: here a single one."""

    size: Int32
    shared: Int32

    space: ClassVar[ptx.Space] = "shared"  # of the addresses that `in_block` gives
    shortlist: ClassVar[int] = 11264  # about the most that fits in 99 KiB

    @classmethod
    def shared_bytes(cls) -> int:
        return _LIST + cls.shortlist * CANDIDATE_BYTES + 8 + THREADS * 4  # threads outnumber splits

    def in_block(self, block: Any, address: Int32) -> Int32:
        return address

    def total(self, histogram: ranking.Histogram) -> ranking.Histogram:
        cute.arch.sync_threads()
        return histogram

    def finish(self) -> None:
        pass


@dataclass(frozen=True)
class _Candidates:
    """A row's candidates, as `ranking.raise_bound` takes them."""

    problem: IndexProblem
    team: Team
    row: Int32

    members = THREADS

    @property
    def listed(self) -> Int32:
        return self.team.shared + (_LIST + self.team.shortlist * CANDIDATE_BYTES)

    @property
    def written(self) -> Int32:
        return self.listed + 4

    @property
    def counts(self) -> Int32:
        return self.listed + 8

    def member(self) -> Int32:
        return ptx.thread()

    def sync(self) -> None:
        cute.arch.sync_threads()

    def total(self, histogram: ranking.Histogram) -> ranking.Histogram:
        return self.team.total(histogram)

    def place(self, chunk: ranking.Chunk, bound: Uint64, cursor: Int32) -> list[tuple[Any, ...]]:
        """For a warp: each rank, whether it reaches `bound`, and if so its place from the team's cursor."""
        wins = [exists & (rank >= bound) for rank, exists in chunk]
        own = sum(map(Int32, wins))
        through = ptx.running_sum(own)
        first = ptx.fetch_add(self.team.space, cursor, through, when=ptx.lane() == 31)
        place, placed = cute.arch.shuffle_sync(first, 31) + through - own, []
        for (rank, _), won in zip(chunk, wins, strict=True):
            placed.append((rank, won, place))
            place += Int32(won)
        return placed


@dataclass(frozen=True)
class _Splits(_Candidates):
    """The lists in global memory."""

    _CHUNK = 512

    def list_of(self, split: Int32) -> tuple[Int32, Int32]:
        """The block that made the split's list, and the row's place among that block's queries."""
        group = ptx.divide(self.row, self.problem.spec.group)
        return group * self.problem.splits + split, self.row - group * self.problem.spec.group

    @cute.jit
    def visit(self, visitor: ranking.Visitor) -> None:
        splits, first = self.problem.splits, (ptx.thread() >> 5) * self.team.size + ptx.block()
        chunks = splits * ptx.ceil_divide(self.problem.most_listed, self._CHUNK)
        for chunk in cutlass.range(first, chunks, self.team.size * _WARPS, unroll=1):
            place = ptx.divide(chunk, splits)
            split = chunk - place * splits
            count = ptx.load("shared", self.counts + split * 4)
            if place * self._CHUNK < count:
                address = self.problem.list_address(*self.list_of(split))
                visitor(
                    ranking.read_chunk("global", address, place * self._CHUNK, count, self._CHUNK, ptx.lane())
                )

    def shortlist(self, bound: Uint64) -> None:
        def keep(chunk: ranking.Chunk) -> None:
            for rank, won, place in self.place(chunk, bound, self.team.in_block(ptx.block(), self.listed)):
                ranking.store("shared", self.team.shared + _LIST + place * CANDIDATE_BYTES, rank, won)

        self.visit(keep)


@dataclass(frozen=True)
class _Shortlists(_Candidates):
    """What each block has kept in its shared memory."""

    _CHUNK = 128

    @cute.jit
    def visit(self, visitor: ranking.Visitor) -> None:
        count = ptx.load("shared", self.listed)
        for first in cutlass.range((ptx.thread() >> 5) * self._CHUNK, count, _WARPS * self._CHUNK, unroll=1):
            visitor(
                ranking.read_chunk("shared", self.team.shared + _LIST, first, count, self._CHUNK, ptx.lane())
            )

    def write(self, bound: Uint64) -> None:
        def write(chunk: ranking.Chunk) -> None:
            for rank, won, place in self.place(chunk, bound, self.team.in_block(0, self.written)):
                ptx.store("global", self.problem.out.at(self.row, place), ranking.key_of(rank), when=won)

        self.visit(write)


@cute.jit
def merge_row(problem: IndexProblem, team: Team, row: Int32) -> None:
    splits, shortlists = _Splits(problem, team, row), _Shortlists(problem, team, row)
    count = ptx.load(
        "global", problem.count_address(*splits.list_of(ptx.least(ptx.thread(), problem.splits - 1)))
    )
    scored = problem.scored_range(row)[1] > 0
    ptx.store("shared", splits.counts + ptx.thread() * 4, count)
    if scored:
        ptx.store("shared", splits.listed, 0, 0, when=ptx.thread() == 0)
        bound, kept = ranking.first_bound(splits, team.shared, problem.topk)
        if kept > team.shortlist:
            bound, kept = ranking.raise_bound(splits, team.shared, bound, problem.topk, Int32(team.shortlist))
        splits.shortlist(bound)
        bound, _ = ranking.raise_bound(shortlists, team.shared, bound, problem.topk, problem.topk)
        shortlists.write(bound)
        team.finish()
