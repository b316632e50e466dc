"""Choose among the candidates that the parts of a split row left, with a cluster of blocks for each row.

One SM cannot read a long row's candidates fast enough. So each block counts a share of them, and then adds up
the whole cluster's histograms, which leads all the blocks to the same bound.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint64

from keen_attn.kernels.common import ptx, ranking
from keen_attn.kernels.common.index_problem import IndexProblem
from keen_attn.kernels.indexer_specs import MAX_TOPK

_THREADS, _CHUNK, _MAX_CLUSTER = 512, 512, 8

# Shared memory: the block's histogram, the cluster's, the block's winners, their number, the parts' counts.
_TOTALS = ranking.HISTOGRAM_BYTES
_WINNERS = _TOTALS + ranking.HISTOGRAM_BYTES
_CURSOR = _WINNERS + MAX_TOPK * 4
_COUNTS = _CURSOR + 4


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
            stream=stream,
            use_pdl=True,
        )


def _cluster_sync() -> None:
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def _load_from(peer: Int32, address: Int32, when: Boolean) -> Int32:
    """A word of another block's shared memory, or 0."""
    remote = ptx.asm("mapa.shared::cluster.u32 %0, %1, %2;", address, peer, returns=[Int32])
    return ptx.asm("ld.shared::cluster.b32 %0, [%1];", remote, returns=[Int32], when=when)


@dataclass(frozen=True)
class _Cluster:
    """The team for one row. A block's index in the grid's first dimension is its rank."""

    problem: IndexProblem
    size: Int32
    row: Int32
    shared: Int32

    members = _THREADS

    def member(self) -> Int32:
        return ptx.thread()

    def sync(self) -> None:
        cute.arch.sync_threads()

    def list_of(self, part: Int32) -> tuple[Int32, Int32]:
        """The block that made the part's list, and the row's place among that block's queries."""
        group = ptx.divide(self.row, self.problem.spec.group)
        return group * self.problem.parts + part, self.row - group * self.problem.spec.group

    def sum_of(self, address: Int32, peers: Int32) -> Int32:
        """The sum of a word over the first blocks of the cluster."""
        return sum(_load_from(ptx.least(i, self.size - 1), address, i < peers) for i in range(_MAX_CLUSTER))

    def total(self, histogram: ranking.Histogram) -> ranking.Histogram:
        offsets = [(first + ptx.thread()) * 4 for first in range(0, ranking.BINS, _THREADS)]
        _cluster_sync()
        totals = [self.sum_of(histogram.address + offset, self.size) for offset in offsets]
        for offset, total in zip(offsets, totals, strict=True):
            ptx.store("shared", self.shared + _TOTALS + offset, total)
        _cluster_sync()
        return dataclasses.replace(histogram, address=self.shared + _TOTALS)

    @cute.jit
    def visit(self, visitor: ranking.Visitor) -> None:
        parts, first = self.problem.parts, (ptx.thread() >> 5) * self.size + ptx.block()
        chunks = parts * ptx.ceil_divide(self.problem.loose_limit, _CHUNK)
        for chunk in cutlass.range(first, chunks, self.size * (_THREADS // 32), unroll=1):
            place = ptx.divide(chunk, parts)
            part = chunk - place * parts
            count = ptx.load("shared", self.shared + _COUNTS + part * 4)
            if place * _CHUNK < count:
                address = self.problem.list_address(*self.list_of(part))
                ranking.visit_chunk(address, place * _CHUNK, count, _CHUNK, visitor)

    def collect(self, bound: Uint64) -> None:
        def collect(rank: Uint64, exists: Boolean) -> None:
            wins = exists & (rank >= bound)
            place = ptx.fetch_add("shared", self.shared + _CURSOR, 1, when=wins)
            ptx.store("shared", self.shared + _WINNERS + place * 4, ranking.key_of(rank), when=wins)

        self.visit(collect)

    @cute.jit
    def write(self) -> None:
        """Each block's winners follow those of the blocks before it."""
        _cluster_sync()
        first = self.sum_of(self.shared + _CURSOR, ptx.block())
        cute.arch.cluster_arrive()
        for i in cutlass.range(ptx.thread(), ptx.load("shared", self.shared + _CURSOR), _THREADS, unroll=1):
            key = ptx.load("shared", self.shared + _WINNERS + i * 4)
            ptx.store("global", self.problem.out.at(self.row, first + i), key)
        # A block's shared memory must outlive the others' reads of it.
        cute.arch.cluster_wait()


@cute.kernel
def _merge(problem: IndexProblem, size: Int32) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    shared, row = ptx.shared_base(), Int32(cute.arch.block_idx()[1])
    cluster = _Cluster(problem, size, row, shared)
    if problem.scored_range(row)[1] > 0:
        if ptx.thread() < problem.parts:
            count = ptx.load("global", problem.count_address(*cluster.list_of(ptx.thread())))
            ptx.store("shared", shared + _COUNTS + ptx.thread() * 4, count)
        ptx.store("shared", shared + _CURSOR, 0, when=ptx.thread() == 0)
        bound, _ = ranking.raise_bound(cluster, shared, Uint64(0), problem.topk, problem.topk)
        cluster.collect(bound)
        cluster.write()
