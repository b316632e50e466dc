"""The kernel that checks dense MLA's metadata, and cuts its queries' keys into pieces. It is one block.

A query *costs* its steps, and a few more for starting and ending. The costs lie end to end on a line, of
which each share has an equal length, and pieces end at every multiple of a *unit*. Query `i` in unit `j` is
then piece `i + j`. A deterministic call counts the units from each query's own start instead, so that its
sums do not depend on the batch. Some pieces have no keys.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32

from keen_attn.kernels.attention.schedule.masks import Window
from keen_attn.kernels.attention.schedule.problem import Damage
from keen_attn.kernels.attention.stages.audit import THREADS, Audit
from keen_attn.kernels.device import ptx
from keen_attn.kernels.sparse.dense.pieces import PiecePlan
from keen_attn.kernels.specs.dense_mla import MOST_QUERIES, DenseMlaSpec

# Shared memory: the audit's words, each warp's total and highest cost, and four words for each query. Those
# are its request or -1, its first key, how many keys it has, and where its cost starts.
_WARP_COSTS, _QUERIES = 128, 384
_WARPS = THREADS // 32


def _query_at(index: Int32) -> Int32:
    return ptx.shared_base() + _QUERIES + index * 16


@dataclass(frozen=True)
class _Line:
    total: Int32
    share: Int32  # the length of each, such that the last reaches past the total
    unit: Int32

    def first_piece(self, index: Int32, start: Int32) -> Int32:
        """Of the query whose cost has that start."""
        return index + ptx.divide(start, self.unit)


@dataclass(frozen=True)
class Planner:
    plan: PiecePlan
    audit: Audit
    window: Window
    most_steps: Int32  # of a piece
    deterministic: Boolean
    spec: Constexpr[DenseMlaSpec]

    def launch(self, stream: Any) -> None:
        assert MOST_QUERIES < THREADS
        _plan(self).launch(grid=[1, 1, 1], block=[THREADS, 1, 1], smem=_QUERIES + THREADS * 16, stream=stream)

    @cute.jit
    def find_keys(self, faulty: Boolean, damage: Damage) -> None:
        """Of the queries that are sound. A spare row has none."""
        problem, first = self.audit.problem, self.plan.first_query
        for index in cutlass.range(ptx.thread() - 1, problem.batch + 1, THREADS, unroll=1):
            sequence = problem.sequence(index)
            keys = ptx.select(index == sequence.index, sequence.len_k, 0)
            if self.audit.admits(faulty, damage, index):
                end = ptx.least(sequence.q_start + sequence.len_q, first + self.plan.queries)
                for query in cutlass.range(ptx.most(sequence.q_start, first), end, unroll=1):
                    position = sequence.position(query - sequence.q_start)
                    span = self.window.spans(sequence, position, position)[0]
                    low, high = ptx.clamp(span[0], 0, keys), ptx.clamp(span[1], 0, keys)
                    ptx.store("shared", _query_at(query - first), sequence.index, low, high - low, 0)

    def lay_out(self) -> _Line:
        """With a thread for each query."""
        own, warp, plan = ptx.thread(), ptx.thread() >> 5, self.plan
        request, _, keys, _ = ptx.load("shared", _query_at(own), 4)
        steps = ptx.ceil_divide(keys, self.spec.tiling.columns)
        cost = ptx.select(own < plan.queries, steps + self.spec.overhead, 0)
        through, costs = ptx.running_sum(cost), ptx.shared_base() + _WARP_COSTS
        highest = cute.arch.warp_redux_sync(cost, "max")
        ptx.store("shared", costs + warp * 8, through, highest, when=ptx.lane() == 31)
        cute.arch.sync_threads()
        totals, highest = ptx.load("shared", costs + ptx.least(ptx.lane(), _WARPS - 1) * 8, 2)
        before, total = (
            cute.arch.warp_redux_sync(ptx.select(ptx.lane() < end, totals, 0), "add")
            for end in (warp, _WARPS)
        )
        line, start = self.line(total, cute.arch.warp_redux_sync(highest, "max")), before + through - cost
        ptx.store("shared", _query_at(own) + 12, start)
        pieces = line.first_piece(own, start), line.first_piece(own + 1, start + cost)
        ptx.store("global", plan.query_at(own), *pieces, request < 0, 0, when=own < plan.queries)
        return line

    def line(self, total: Int32, highest: Int32) -> _Line:
        """A query's pieces are merged in turn, so their best number grows only as the root of its cost."""
        root = Int32(ptx.real("sqrt.approx", Float32(highest))) >> 1
        least = ptx.least(ptx.most(root, self.spec.overhead), self.most_steps)
        share = ptx.most(ptx.divide(total, self.plan.shares) + 1, least)
        units = ptx.ceil_divide(share, self.most_steps)
        unit = ptx.ceil_divide(share, units)
        return _Line(total, unit * units, ptx.select(self.deterministic, self.most_steps, unit))

    def query_of(self, line: _Line, piece: Int32) -> Int32:
        index = Int32(0)
        for bit in reversed(range((MOST_QUERIES - 1).bit_length())):
            later = index + (1 << bit)
            start = ptx.load("shared", _query_at(later) + 12)
            reached = (piece >= later) & (start < ptx.wide(piece - later + 1, line.unit))
            index = ptx.select(reached & (later < self.plan.queries), later, index)
        return index

    @cute.jit
    def write(self, line: _Line) -> None:
        """The pieces, and where each share starts: after the piece that reaches its place on the line."""
        plan, columns = self.plan, self.spec.tiling.columns
        count = line.first_piece(plan.queries, line.total)
        for piece in cutlass.range(ptx.thread(), count, THREADS, unroll=1):
            index = self.query_of(line, piece)
            request, first_key, keys, start = ptx.load("shared", _query_at(index), 4)
            cost = ptx.load("shared", _query_at(index + 1) + 12) - start
            origin = ptx.select(self.deterministic, ptx.divide(start, line.unit) * line.unit, start)
            low = (piece - index) * line.unit - origin
            low, high = ptx.clamp(low, 0, cost), ptx.clamp(low + line.unit, 0, cost)
            skipped, end = ptx.least(low * columns, keys), ptx.least(high * columns, keys)
            query = plan.first_query + index
            ptx.store("global", plan.piece_at(piece), query, request, first_key + skipped, end - skipped)
            last = ptx.divide(start + high, line.share)
            for share in cutlass.range(ptx.divide(start + low, line.share), last, unroll=1):
                ptx.store("global", plan.share_at(share + 1), piece + 1)
        idle = ptx.divide(line.total, line.share) + 1
        for share in cutlass.range(idle + ptx.thread(), plan.shares + 1, THREADS, unroll=1):
            ptx.store("global", plan.share_at(share), count)
        ptx.store("global", plan.share_at(Int32(0)), 0, when=ptx.thread() == 0)


@cute.kernel
def _plan(planner: Planner) -> None:
    ptx.admit_successor(planner.spec.chains)
    ptx.store("shared", _query_at(ptx.thread()), -1, 0, 0, 0)
    faulty, damage = planner.audit.survey()
    if faulty:
        planner.audit.mark(damage)
    planner.find_keys(faulty, damage)
    cute.arch.sync_threads()
    line = planner.lay_out()
    cute.arch.sync_threads()
    planner.write(line)
