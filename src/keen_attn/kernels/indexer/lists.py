"""A block's lists of candidates, one for each query of its group.

A score that reaches its query's bound joins that query's list in global memory. Narrowing a list to about
`topk` raises the bound. The kernel must narrow a list before it can overflow.
"""

import itertools
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.indexer import ranking
from keen_attn.kernels.indexer.problem import IndexProblem, Share
from keen_attn.kernels.specs.indexer import CANDIDATE_BYTES

STATE_BYTES = 16


def add_head(score: Float32, product: Float32, weight: Float32) -> Float32:
    """`score + weight * relu(product)`, where a NaN stays one."""
    code = "{ .reg .f32 x; max.NaN.f32 x, %1, 0f00000000; fma.rn.f32 %0, x, %2, %3; }"
    return ptx.asm(code, product, weight, score, returns=[Float32])


@dataclass(frozen=True)
class Lists:
    problem: IndexProblem
    states: Int32  # in shared memory, for each query: its bound, its first key, and how many keys it has
    counts: Int32  # in shared memory, of each list

    @cute.jit
    def begin(self, share: Share, thread: Int32) -> None:
        if thread < self.problem.spec.group:
            start, length = self.problem.scored_range(share.first_row + thread)
            ptx.store("shared", self.states + thread * STATE_BYTES, 0, 0, start, length)
            ptx.store("shared", self.counts + thread * 4, 0)

    def append(self, first_query: Int32, keys: list[Int32], scores: list[list[Float32]]) -> list[Int32]:
        """A thread's scores of `keys`, for every fourth query from the first.

        Returns how long it made each list, or 0 if it added nothing.
        """
        claims, lengths = [], []
        for i, own in enumerate(scores):
            query = 4 * i + first_query
            low, high, start, length = ptx.load("shared", self.states + query * STATE_BYTES, 4)
            ranks = [ranking.rank_of(score, key) for score, key in zip(own, keys, strict=True)]
            passes = [
                (Uint32(key - start) < Uint32(length)) & (rank >= ranking.join(low, high))
                for key, rank in zip(keys, ranks, strict=True)
            ]
            *before, wanted = itertools.accumulate(map(Int32, passes))
            place = ptx.fetch_add("shared", self.counts + query * 4, wanted, when=wanted > 0)
            offsets = (0, *before[:-1], wanted - 1) if before else (0,)
            claims += [(query, place + x, *rest) for x, *rest in zip(offsets, ranks, passes, strict=True)]
            lengths.append(place + wanted)
        for query, place, rank, passed in claims:
            address = self.problem.list_address(ptx.block(), query) + ptx.wide(place, CANDIDATE_BYTES)
            ranking.store("global", address, rank, passed)
        return lengths

    @cute.jit
    def narrow(
        self, share: Share, query: Int32, ends: Boolean, histograms: Int32, warp: Int32, lane: Int32
    ) -> None:
        """For a warp. At the end of a whole group this is exact, and writes the ids."""
        problem, state, counter = self.problem, self.states + query * STATE_BYTES, self.counts + query * 4
        address = problem.list_address(ptx.block(), query)
        candidates = ranking.WarpList(address, ptx.load("shared", counter), lane)
        final = ends & (share.splits == 1)
        limit = ptx.select(final, problem.topk, problem.loose_limit)
        bound, kept = ranking.join(*ptx.load("shared", state, 2)), candidates.count
        if kept > limit:
            histogram = histograms + warp * ranking.HISTOGRAM_BYTES
            bound, kept = ranking.raise_bound(candidates, histogram, bound, problem.topk, limit)
        if final | (kept < candidates.count):
            candidates.keep(bound, final, problem.out.at(share.first_row + query), problem.out.column_bytes)
        cute.arch.sync_warp()
        if ptx.lane() == 0:
            ranking.store("shared", state, bound)
            ptx.store("shared", counter, kept)
            ptx.store("global", problem.count_address(ptx.block(), query), kept)
