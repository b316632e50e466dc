"""Merge the splits of a row's keys, with a cluster of blocks for each row.

One SM cannot read a long row's candidates fast enough. So each block counts a share of them, and then adds up
the whole cluster's histograms, which leads all the blocks to the same bound.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.indexer import ranking
from keen_attn.kernels.indexer.merge import THREADS, TOTALS, Team, merge_row
from keen_attn.kernels.indexer.problem import IndexProblem

_MAX_CLUSTER = 8


@cute.jit
def merge(problem: IndexProblem, stream: Any) -> None:
    if problem.split_groups > 0:
        rows = problem.split_rows
        size = ptx.clamp(ptx.divide(problem.merging_blocks, rows), 1, _MAX_CLUSTER)
        _merge(problem, size).launch(
            grid=[size, rows, 1],
            block=[THREADS, 1, 1],
            cluster=[size, 1, 1],
            smem=_Cluster.shared_bytes(),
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


@dataclass(frozen=True)
class _Cluster(Team):
    space: ClassVar[ptx.Space] = "shared::cluster"
    shortlist: ClassVar[int] = 12288  # the most that lets two blocks share an SM

    def in_block(self, block: Any, address: Int32) -> Int32:
        return ptx.asm("mapa.shared::cluster.u32 %0, %1, %2;", address, Int32(block), returns=[Int32])

    def total(self, histogram: ranking.Histogram) -> ranking.Histogram:
        offset = ptx.thread() * 8
        _cluster_sync()
        peers = [ptx.least(i, self.size - 1) for i in range(_MAX_CLUSTER)]
        pairs = [ptx.load(self.space, self.in_block(i, histogram.address + offset), 2) for i in peers]
        totals = [sum(ptx.select(i < self.size, x[j], 0) for i, x in enumerate(pairs)) for j in range(2)]
        ptx.store("shared", self.shared + TOTALS + offset, *totals)
        _cluster_sync()
        return dataclasses.replace(histogram, address=self.shared + TOTALS)

    def finish(self) -> None:
        _cluster_sync()  # the first block's cursor must outlive its use


@cute.kernel
def _merge(problem: IndexProblem, size: Int32) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cluster, row = _Cluster(size, ptx.shared_base()), Int32(cute.arch.block_idx()[1])
    cute.arch.griddepcontrol_wait()
    merge_row(problem, cluster, row)
