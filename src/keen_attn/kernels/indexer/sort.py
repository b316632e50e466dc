"""The indexer's last kernel, with a block for each row: sort the chosen ids, or list a short range whole."""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.indexer.problem import IndexProblem
from keen_attn.kernels.specs.indexer import MAX_TOPK

THREADS, _BUCKETS = 256, 2048
_LARGEST = 2**31 - 1

# Shared memory: the ids' span, two zeros, where each bucket ends, the warps' totals, and the ids by bucket.
_ENDS = 16
_TOTALS = _ENDS + _BUCKETS * 4
_IDS = _TOTALS + THREADS // 32 * 4


def sort(problem: IndexProblem, stream: Any, early: bool) -> None:
    """If `early`, it may start before the previous kernel ends, which needs Hopper's instructions."""
    launch(_sort(problem, early), problem, stream, early)


def launch(kernel: Any, problem: IndexProblem, stream: Any, early: bool) -> None:
    """For a kernel that calls `sort_row`."""
    kernel.launch(
        grid=[problem.rows, 1, 1],
        block=[THREADS, 1, 1],
        smem=_IDS + MAX_TOPK * 4,
        stream=stream,
        use_pdl=early,
    )


def _await_ids(early: bool) -> None:
    if early:
        cute.arch.griddepcontrol_wait()


@cute.kernel
def _sort(problem: IndexProblem, early: Constexpr[bool]) -> None:
    sort_row(problem, *problem.range_of(ptx.block()), early)


@cute.jit
def sort_row(problem: IndexProblem, start: Int32, length: Int32, early: Constexpr[bool]) -> None:
    # The assembler would move a single wait above the reads of the range.
    if length > problem.topk:
        _sort_ids(problem, early)
    else:
        _await_ids(early)
        for i in cutlass.range(ptx.thread(), problem.topk, THREADS, unroll=1):
            ptx.store(
                "global", problem.out.at(ptx.block(), i), problem.id_of(ptx.block(), start + i, i < length)
            )


@cute.jit
def _sort_ids(problem: IndexProblem, early: Constexpr[bool]) -> None:
    """Deal the ids into buckets of equal width over their span, and count the lower ones within each.

    Ids are distinct, so a bucket holds at most `span / 1024`: far less work than scoring them was.
    """
    shared, thread = ptx.shared_base(), ptx.thread()
    ends = shared + _ENDS
    for offset in cutlass.range(thread * 16, _TOTALS, THREADS * 16, unroll=1):
        ptx.store("shared", shared + offset, 0, 0, 0, 0)
    cute.arch.sync_threads()
    _await_ids(early)
    start, shift = _deal(problem)
    for i in cutlass.range(thread, problem.topk, THREADS, unroll=1):
        key = ptx.load("shared", shared + _IDS + i * 4)
        end = ends + ((key - start) >> shift) * 4
        place = first = ptx.load("shared", end - 4)
        for other in cutlass.range(first, ptx.load("shared", end), unroll=1):
            place += Int32(ptx.load("shared", shared + _IDS + other * 4) < key)
        ptx.store("global", problem.out.at(ptx.block(), place), problem.id_of(ptx.block(), key))


def _deal(problem: IndexProblem) -> tuple[Int32, Int32]:
    """Copy the ids to shared memory by bucket. Returns the lowest, and the log of a bucket's width."""
    shared, ids = ptx.shared_base(), []
    for first in range(0, MAX_TOPK, THREADS):  # all at once, so that their latencies overlap
        i = first + ptx.thread()
        address, exists = problem.out.at(ptx.block(), i), i < problem.topk
        ids.append((ptx.asm("ld.global.b32 %0, [%1];", address, returns=[Int32], when=exists), exists))
    start, last = _span(shared, ids)
    shift = 32 - Int32(cute.arch.clz(ptx.divide(last - start, _BUCKETS)))
    buckets = [shared + _ENDS + ((key - start) >> shift) * 4 for key, _ in ids]
    for bucket, (_, exists) in zip(buckets, ids, strict=True):
        ptx.asm("red.shared.add.u32 [%0], 1;", bucket, when=exists)
    cute.arch.sync_threads()
    _counts_to_starts(shared)
    for bucket, (key, exists) in zip(buckets, ids, strict=True):
        ptx.store("shared", shared + _IDS + ptx.fetch_add("shared", bucket, 1, exists) * 4, key, when=exists)
    cute.arch.sync_threads()
    return start, shift


def _span(shared: Int32, ids: list[tuple[Int32, Boolean]]) -> tuple[Int32, Int32]:
    """The block's lowest and highest id. The first is kept flipped, so that both are maxima from 0."""
    for offset, flip in ((0, _LARGEST), (4, 0)):
        own = functools.reduce(ptx.most, (ptx.select(exists, key ^ flip, 0) for key, exists in ids))
        highest = cute.arch.warp_redux_sync(own, "max")
        ptx.asm("red.shared.max.s32 [%0], %1;", shared + offset, highest, when=ptx.lane() == 0)
    cute.arch.sync_threads()
    flipped, last = ptx.load("shared", shared, 2)
    return flipped ^ _LARGEST, last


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
