"""Choose among the candidates that the parts of a split row left, with a cluster of blocks for each row.

One SM cannot read a long row's candidates fast enough. So each block counts a share of them, and then adds up
the whole cluster's histograms, which leads all the blocks to the same bound. Once few candidates reach it,
they move to shared memory, where the remaining passes cost little.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint64

from keen_attn.kernels.common import ptx, ranking
from keen_attn.kernels.common.index_problem import IndexProblem
from keen_attn.kernels.indexer_specs import CANDIDATE_BYTES

_THREADS, _MAX_CLUSTER = ranking.BINS // 2, 8
_WARPS = _THREADS // 32
_SHORTLIST = 12288  # the most that lets two blocks share an SM

# Shared memory: the block's histogram, the cluster's, the shortlist and its length, how many ids the cluster
# has written (in its first block), and each part's count.
_TOTALS = ranking.HISTOGRAM_BYTES
_LIST = _TOTALS + ranking.HISTOGRAM_BYTES
_LISTED = _LIST + _SHORTLIST * CANDIDATE_BYTES
_WRITTEN, _COUNTS = _LISTED + 4, _LISTED + 8


@cute.jit
def merge(problem: IndexProblem, stream: Any) -> None:
    if problem.split_groups > 0:
        rows = ptx.least(problem.split_groups * problem.spec.group, problem.rows)
        size = ptx.clamp(ptx.divide(2 * problem.blocks, rows), 1, _MAX_CLUSTER)
        _merge(problem, size).launch(
            grid=[size, rows, 1],
            block=[_THREADS, 1, 1],
            cluster=[size, 1, 1],
            smem=_COUNTS + _THREADS * 4,  # there are no more parts than SMs
            min_blocks_per_mp=2,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )


def _cluster_sync() -> None:
    """It orders shared memory alone. The usual one also waits for a fence that spans the GPU."""
    cute.arch.sync_threads()
    ptx.asm("fence.release.sync_restrict::shared::cta.cluster;")
    ptx.asm("barrier.cluster.arrive.relaxed.aligned;")
    ptx.asm("barrier.cluster.wait.aligned;")


def _in_block(rank: Any, address: Int32) -> Int32:
    return ptx.asm("mapa.shared::cluster.u32 %0, %1, %2;", address, Int32(rank), returns=[Int32])


def _place(chunk: ranking.Chunk, bound: Uint64, cursor: Int32) -> list[tuple[Any, ...]]:
    """For a warp: each rank, whether it reaches `bound`, and if so its place from a cursor in the cluster."""
    wins = [exists & (rank >= bound) for rank, exists in chunk]
    own = sum(map(Int32, wins))
    through = ptx.running_sum(own)
    first = ptx.fetch_add("shared::cluster", cursor, through, when=ptx.lane() == 31)
    place, placed = cute.arch.shuffle_sync(first, 31) + through - own, []
    for (rank, _), won in zip(chunk, wins, strict=True):
        placed.append((rank, won, place))
        place += Int32(won)
    return placed


@dataclass(frozen=True)
class _Cluster:
    """A team for `ranking.raise_bound`. A block's index in the grid's first dimension is its rank."""

    problem: IndexProblem
    size: Int32
    row: Int32
    shared: Int32

    members = _THREADS

    def member(self) -> Int32:
        return ptx.thread()

    def sync(self) -> None:
        cute.arch.sync_threads()

    def total(self, histogram: ranking.Histogram) -> ranking.Histogram:
        offset = ptx.thread() * 8
        _cluster_sync()
        peers = [ptx.least(i, self.size - 1) for i in range(_MAX_CLUSTER)]
        pairs = [ptx.load("shared::cluster", _in_block(i, histogram.address + offset), 2) for i in peers]
        totals = [sum(ptx.select(i < self.size, x[j], 0) for i, x in enumerate(pairs)) for j in range(2)]
        ptx.store("shared", self.shared + _TOTALS + offset, *totals)
        _cluster_sync()
        return dataclasses.replace(histogram, address=self.shared + _TOTALS)


@dataclass(frozen=True)
class _Parts(_Cluster):
    """The lists in global memory."""

    _CHUNK = 512

    def list_of(self, part: Int32) -> tuple[Int32, Int32]:
        """The block that made the part's list, and the row's place among that block's queries."""
        group = ptx.divide(self.row, self.problem.spec.group)
        return group * self.problem.parts + part, self.row - group * self.problem.spec.group

    @cute.jit
    def visit(self, visitor: ranking.Visitor) -> None:
        parts, first = self.problem.parts, (ptx.thread() >> 5) * self.size + ptx.block()
        chunks = parts * ptx.ceil_divide(self.problem.loose_limit, self._CHUNK)
        for chunk in cutlass.range(first, chunks, self.size * _WARPS, unroll=1):
            place = ptx.divide(chunk, parts)
            part = chunk - place * parts
            count = ptx.load("shared", self.shared + _COUNTS + part * 4)
            if place * self._CHUNK < count:
                address = self.problem.list_address(*self.list_of(part))
                visitor(ranking.read_chunk("global", address, place * self._CHUNK, count, self._CHUNK))

    def shortlist(self, bound: Uint64) -> None:
        def keep(chunk: ranking.Chunk) -> None:
            for rank, won, place in _place(chunk, bound, _in_block(ptx.block(), self.shared + _LISTED)):
                ranking.store("shared", self.shared + _LIST + place * CANDIDATE_BYTES, rank, won)

        self.visit(keep)


@dataclass(frozen=True)
class _Shortlists(_Cluster):
    """What each block has kept in its shared memory."""

    _CHUNK = 128

    @cute.jit
    def visit(self, visitor: ranking.Visitor) -> None:
        count = ptx.load("shared", self.shared + _LISTED)
        for first in cutlass.range((ptx.thread() >> 5) * self._CHUNK, count, _WARPS * self._CHUNK, unroll=1):
            visitor(ranking.read_chunk("shared", self.shared + _LIST, first, count, self._CHUNK))

    def write(self, bound: Uint64) -> None:
        def write(chunk: ranking.Chunk) -> None:
            for rank, won, place in _place(chunk, bound, _in_block(0, self.shared + _WRITTEN)):
                ptx.store("global", self.problem.out.at(self.row, place), ranking.key_of(rank), when=won)

        self.visit(write)


@cute.kernel
def _merge(problem: IndexProblem, size: Int32) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    shared, row = ptx.shared_base(), Int32(cute.arch.block_idx()[1])
    parts, shortlists = _Parts(problem, size, row, shared), _Shortlists(problem, size, row, shared)
    cute.arch.griddepcontrol_wait()
    count = ptx.load(
        "global", problem.count_address(*parts.list_of(ptx.least(ptx.thread(), problem.parts - 1)))
    )
    scored = problem.scored_range(row)[1] > 0
    ptx.store("shared", shared + _COUNTS + ptx.thread() * 4, count)
    if scored:
        ptx.store("shared", shared + _LISTED, 0, 0, when=ptx.thread() == 0)
        bound, kept = ranking.first_bound(parts, shared, problem.topk)
        if kept > _SHORTLIST:
            bound, kept = ranking.raise_bound(parts, shared, bound, problem.topk, Int32(_SHORTLIST))
        parts.shortlist(bound)
        bound, _ = ranking.raise_bound(shortlists, shared, bound, problem.topk, problem.topk)
        shortlists.write(bound)
        _cluster_sync()  # the first block's cursor must outlive its use
