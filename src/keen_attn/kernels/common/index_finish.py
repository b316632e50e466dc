"""The indexer's last kernels, with a block for each row: merge the parts of split rows, and sort all ids."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint64

from keen_attn.kernels.common import ptx, ranking
from keen_attn.kernels.common.index_problem import IndexProblem
from keen_attn.kernels.indexer_specs import MAX_TOPK

_MERGE_THREADS, _CHUNK = 1024, 512
_SORT_THREADS, _BUCKETS = 256, 2048

# The sort's shared memory: four zeros, where each bucket ends, the warps' totals, and the ids by bucket.
_ENDS = 16
_TOTALS = _ENDS + _BUCKETS * 4
_IDS = _TOTALS + _SORT_THREADS // 32 * 4


@cute.jit
def finish(problem: IndexProblem, stream: Any) -> None:
    if problem.split_groups > 0:
        _merge(problem).launch(
            grid=[ptx.least(problem.split_groups * problem.spec.group, problem.rows), 1, 1],
            block=[_MERGE_THREADS, 1, 1],
            smem=ranking.HISTOGRAM_BYTES + 4 + _MERGE_THREADS * 4,
            stream=stream,
            use_pdl=True,
        )
    _sort(problem).launch(
        grid=[problem.rows, 1, 1],
        block=[_SORT_THREADS, 1, 1],
        smem=_IDS + MAX_TOPK * 4,
        stream=stream,
        use_pdl=True,
    )


@dataclass(frozen=True)
class _Parts:
    """The lists that the blocks of a split group left for one row, with this block as the team."""

    problem: IndexProblem
    first_block: Int32
    query: Int32
    counts: Int32  # their address in shared memory

    members = _MERGE_THREADS

    def member(self) -> Int32:
        return ptx.thread()

    def sync(self) -> None:
        cute.arch.sync_threads()

    @cute.jit
    def visit(self, visitor: ranking.Visitor) -> None:
        parts = self.problem.parts
        chunks = parts * ptx.ceil_divide(self.problem.loose_limit, _CHUNK)
        for chunk in cutlass.range(ptx.thread() >> 5, chunks, _MERGE_THREADS // 32, unroll=1):
            place = ptx.divide(chunk, parts)
            part = chunk - place * parts
            count = ptx.load("shared", self.counts + part * 4)
            if place * _CHUNK < count:
                address = self.problem.list_address(self.first_block + part, self.query)
                ranking.visit_chunk(address, place * _CHUNK, count, _CHUNK, visitor)

    def write(self, bound: Uint64, cursor: Int32) -> None:
        def write(rank: Uint64, exists: Boolean) -> None:
            _write_if(self.problem, cursor, rank, exists & (rank >= bound))

        self.visit(write)


@cute.jit
def _write_if(problem: IndexProblem, cursor: Int32, rank: Uint64, wins: Boolean) -> None:
    if wins:
        place = ptx.fetch_add("shared", cursor, 1)
        ptx.store("global", problem.out.at(ptx.block(), place), ranking.key_of(rank))


@cute.kernel
def _merge(problem: IndexProblem) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    histogram = ptx.shared_base()
    cursor = histogram + ranking.HISTOGRAM_BYTES
    group = ptx.divide(ptx.block(), problem.spec.group)
    parts = _Parts(problem, group * problem.parts, ptx.block() - group * problem.spec.group, cursor + 4)
    if problem.scored_range(ptx.block())[1] > 0:
        if ptx.thread() < problem.parts:
            count = ptx.load("global", problem.count_address(parts.first_block + ptx.thread(), parts.query))
            ptx.store("shared", parts.counts + ptx.thread() * 4, count)
        ptx.store("shared", cursor, 0, when=ptx.thread() == 0)
        bound, _ = ranking.raise_bound(parts, histogram, Uint64(0), problem.topk, problem.topk)
        parts.write(bound, cursor)


@cute.kernel
def _sort(problem: IndexProblem) -> None:
    cute.arch.griddepcontrol_wait()
    start, length = problem.range_of(ptx.block())
    if length > problem.topk:
        _sort_ids(problem, start, length)
    else:
        for i in cutlass.range(ptx.thread(), problem.topk, _SORT_THREADS, unroll=1):
            ptx.store("global", problem.out.at(ptx.block(), i), ptx.select(i < length, start + i, -1))


@cute.jit
def _sort_ids(problem: IndexProblem, start: Int32, length: Int32) -> None:
    """Deal the ids into buckets of equal width, and count the lower ones within each.

    Ids are distinct, so a bucket holds at most `length / 1024`: far less work than scoring them was.
    """
    shared, thread = ptx.shared_base(), ptx.thread()
    shift = 32 - Int32(cute.arch.clz(ptx.divide(length - 1, _BUCKETS)))
    ends = shared + _ENDS
    for offset in cutlass.range(thread * 16, _TOTALS, _SORT_THREADS * 16, unroll=1):
        ptx.store("shared", shared + offset, 0, 0, 0, 0)
    cute.arch.sync_threads()
    for i in cutlass.range(thread, problem.topk, _SORT_THREADS, unroll=4):
        key = ptx.load("global", problem.out.at(ptx.block(), i))
        ptx.fetch_add("shared", ends + ((key - start) >> shift) * 4, 1)
    cute.arch.sync_threads()
    _counts_to_starts(shared)
    for i in cutlass.range(thread, problem.topk, _SORT_THREADS, unroll=4):
        key = ptx.load("global", problem.out.at(ptx.block(), i))
        place = ptx.fetch_add("shared", ends + ((key - start) >> shift) * 4, 1)
        ptx.store("shared", shared + _IDS + place * 4, key)
    cute.arch.sync_threads()
    for i in cutlass.range(thread, problem.topk, _SORT_THREADS, unroll=1):
        key = ptx.load("shared", shared + _IDS + i * 4)
        end = ends + ((key - start) >> shift) * 4
        place = first = ptx.load("shared", end - 4)
        for other in cutlass.range(first, ptx.load("shared", end), unroll=1):
            place += Int32(ptx.load("shared", shared + _IDS + other * 4) < key)
        ptx.store("global", problem.out.at(ptx.block(), place), key)


def _counts_to_starts(shared: Int32) -> None:
    own, warp = shared + _ENDS + ptx.thread() * 32, ptx.thread() >> 5
    counts = [*ptx.load("shared", own, 4), *ptx.load("shared", own + 16, 4)]
    through = ptx.running_sum(sum(counts))
    ptx.store("shared", shared + _TOTALS + warp * 4, through, when=ptx.lane() == 31)
    cute.arch.sync_threads()
    earlier = ptx.load("shared", shared + _TOTALS + (ptx.lane() & 7) * 4)
    starts = [
        cute.arch.warp_redux_sync(ptx.select(ptx.lane() < warp, earlier, 0), "add") + through - sum(counts)
    ]
    for count in counts[:-1]:
        starts.append(starts[-1] + count)
    ptx.store("shared", own, *starts[:4])
    ptx.store("shared", own + 16, *starts[4:])
    cute.arch.sync_threads()
