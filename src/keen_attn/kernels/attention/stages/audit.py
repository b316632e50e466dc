"""Finding bad metadata on the device. The sequences that it affects get no work, and NaN for their results.

One block does this before it plans. A sound call costs it one look at each sequence and at its pages.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.problem import Damage, Ints, Lengths, Problem
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.faults import Fault

THREADS = 576  # a power of two of sequences and the two spare ones fit in one round
_NONE = 2**31 - 1
_IDS_AT_ONCE = 16


@dataclass(frozen=True)
class Result:
    """What a pass writes for each query, or for each key. Its rows are whole multiples of 8 bytes."""

    tensor: GlobalTensor
    heads: Int32
    by_keys: Constexpr[bool]

    @cute.jit
    def spoil(self, start: Int32, end: Int32, step: Constexpr[int], sequence: Int32) -> None:
        """For a warp. A word of all ones is NaN in every float format, and -1 as an integer."""
        units = self.tensor.width >> 2
        for row in cutlass.range(start, end, step, unroll=1):
            for unit in cutlass.range(ptx.lane(), self.heads * units, 32, unroll=1):
                head = ptx.divide(unit, units)
                ptx.store("global", self.tensor.at(row, head, (unit - head * units) * 4, sequence), -1, -1)


@dataclass(frozen=True)
class Audit:
    problem: Problem
    pages: Pages | None
    results: tuple[Result, ...]  # none if a later launch is to mark them
    mailbox: Int64  # see `faults.Mailbox`
    beside: Constexpr[bool]
    longest: tuple[Int32, Int32] | None = None  # the queries and keys that a bias covers
    threads: Constexpr[int] = THREADS
    reads_ids: Constexpr[bool] = True  # if not, whoever follows the pages has to look for `strays`

    @cute.jit
    def survey(self) -> tuple[Boolean, Damage]:
        """For the block: whether there is any fault, and which sequences lie among bad offsets."""
        found, shift = Boolean(False), Int32(0)
        if cutlass.const_expr(self.pages is not None):  # up to 512 threads share a sequence's pages
            most = (self.threads.bit_length() - 1) * self.reads_ids
            shift = ptx.clamp(Int32(cute.arch.clz(self.problem.batch - 1)) + (most - 32), 0, most)
        lanes = Int32(1) << shift
        for index in cutlass.range(
            ptx.thread() >> shift, self.problem.batch, self.threads >> shift, unroll=1
        ):
            found |= self.fault(index, ptx.thread() & (lanes - 1), lanes, _IDS_AT_ONCE) != 0
        found, first, end = ptx.at_barrier("or", found, 0, self.threads), Int32(0), Int32(0)
        if found:
            first, end = _damaged_range(self)
        return found, Damage(first, end)

    @cute.jit
    def admits(self, found: Boolean, damage: Damage, index: Int32) -> Boolean:
        """Whether a sequence is to be computed. `index` may be that of the spare rows."""
        sound = Boolean(True)
        if found:
            real = ptx.clamp(index, 0, self.problem.batch - 1)
            sound = ~damage.covers(index) & ((index != real) | (self.fault(real, Int32(0), Int32(1)) == 0))
        return sound

    @cute.jit
    def mark(self, damage: Damage) -> None:
        """For the block, if there is a fault: fill in the NaN, and tell the host of the first."""
        warp, warps, problem = ptx.thread() >> 5, self.threads // 32, self.problem
        for i in cutlass.range_constexpr(len(self.results)):
            start, end = damage.rows(*problem.side(self.results[i].by_keys), problem.batch)
            self.results[i].spoil(start + warp, end, warps, Int32(0))
        for index in cutlass.range(warp, problem.batch, warps, unroll=1):
            if cute.arch.vote_any_sync(self.fault(index, ptx.lane(), Int32(32)) != 0) & ~damage.covers(index):
                _spoil_sequence(self, index)
        _report(self)

    def offsets(self) -> list[tuple[Ints, Int32, Fault]]:
        """The vectors that share something out among the sequences, each with how much there is."""
        queries = *self.problem.side(False), Fault.QUERY_OFFSETS
        if self.pages is None:
            return [queries, (*self.problem.side(True), Fault.KEY_OFFSETS)]
        return [queries, (self.pages.first_ids, self.pages.id_count, Fault.PAGE_OFFSETS)]

    def fault(self, index: Int32, member: Int32, members: Int32, at_once: int = 1) -> Int32:
        """A sequence's first `Fault`, or 0. Of its pages, this thread looks at one in `members`."""
        problem = self.problem
        spans = [(_span(offsets, limit, index), fault) for offsets, limit, fault in self.offsets()]
        faults = [(~valid, fault) for (_, _, valid), fault in spans]
        len_q, len_k = (end - start for (start, end, _), _ in spans)
        if self.pages is not None:
            start, end = problem.cu_k.bounds(index)
            if isinstance(problem.cu_k, Lengths):  # a request without queries may hold anything
                end = ptx.select(len_q == 0, 0, end, Int64)
            faults.append(((start < 0) | (end < start), Fault.KEY_OFFSETS))
            len_k = ptx.saturate(end - start)
        if self.longest is not None:
            faults.append(((len_q > self.longest[0]) | (len_k > self.longest[1]), Fault.BIAS_SIZE))
        cached = len_k
        if problem.counts is not None:
            targets, contexts = (counts.at_or_constant(index) for counts in problem.counts)
            wrong = (targets < 0) | (contexts < 0) | ((len_k > 0) & (contexts > len_k - targets))
            if self.beside:
                wrong |= (len_k > 0) & (len_q > 0) & (targets > len_q)
                cached = ptx.most(len_k - targets, 0)
            faults.append((wrong, Fault.COUNTS))
        if self.pages is not None:
            first, end, valid = spans[1][0]
            needed = ((cached - 1) >> self.pages.size_log2) + 1
            lacks = cached > problem.rows_k if isinstance(problem.cu_k, Lengths) else needed > end - first
            faults.append((lacks, Fault.TOO_FEW_PAGES))
            used = ptx.select(valid, ptx.clamp(needed, 0, end - first), 0)
            skipped = self.pages.first_in_use(len_q, ptx.clamp(len_k, 0, problem.rows_k))
            if self.pages.left is not None:  # bad offsets may give any number of queries
                skipped = ptx.least(skipped, used)
            stray = strays(self.pages, first, member + skipped, used, members, at_once * self.reads_ids)
            faults.append((stray, Fault.PAGE_IDS))
        return functools.reduce(lambda later, x: ptx.select(x[0], int(x[1]), later), faults[::-1], 0)


def _span(offsets: Ints, limit: Int32, index: Int32) -> tuple[Int32, Int32, Boolean]:
    start, end = offsets.at(index), offsets.at(index + 1)
    return start, end, (start >= 0) & (start <= end) & (end <= limit)


@cute.jit
def strays(
    pages: Pages, first: Int32, member: Int32, used: Int32, members: Int32, at_once: Constexpr[int]
) -> Boolean:
    """Whether an id lies outside the cache. Without a table, ids count up from 0.

    It starts the loads of `at_once` ids before it looks at any. With 0, it takes every id in a table to be 0.
    """
    ids, has_table = pages.ids, pages.ids.address != 0
    highest, upper = Uint32(ptx.select(has_table | (used <= member), 0, first + used - 1)), Int32(0)
    if cutlass.const_expr(at_once > 0):
        for entry in cutlass.range(member, ptx.select(has_table, used, 0), members * at_once, unroll=1):
            for i in cutlass.range_constexpr(at_once):
                low, high = ids.words_at(first + ptx.least(entry + i * members, used - 1))
                highest, upper = Uint32(cutlass.max(highest, Uint32(low))), upper | high
    return (used > member) & ((highest >= Uint32(pages.count)) | (upper != 0))


@cute.jit
def _highest(
    threads: Constexpr[int], start: Int32, end: Int32, value: Constexpr[Callable[[Int32], Int32]]
) -> Int32:
    """For the block: the highest `value` of these sequences, or `-_NONE` if there are none."""
    highest = Int32(-_NONE)
    for index in cutlass.range(start + ptx.thread(), end, threads, unroll=1):
        highest = ptx.most(highest, value(index))
    highest = cute.arch.warp_redux_sync(highest, "max")
    ptx.store("shared", ptx.shared_base() + (ptx.thread() >> 5) * 4, highest, when=ptx.lane() == 0)
    cute.arch.sync_threads()
    highest = ptx.load("shared", ptx.shared_base() + ptx.least(ptx.lane(), threads // 32 - 1) * 4)
    cute.arch.sync_threads()
    return cute.arch.warp_redux_sync(highest, "max")


def _first(threads: int, start: Any, end: Int32, condition: Callable[[Int32], Boolean]) -> Int32:
    """For the block: the first such sequence, or else `end`."""
    return ptx.least(
        -_highest(threads, Int32(start), end, lambda i: ptx.select(condition(i), -i, -_NONE)), end
    )


def _damaged_range(audit: Audit) -> tuple[Int32, Int32]:
    """From the first sequence with bad offsets to the last, and any others that overlap what lies beyond.

    Nobody can say which of two offsets that disagree is the wrong one, so neither sequence is computed.
    """
    batch, vectors = audit.problem.batch, [vector[:2] for vector in audit.offsets()]

    def is_bad(index: Int32) -> Boolean:
        return ~functools.reduce(operator.and_, (_span(*vector, index)[2] for vector in vectors))

    bad = _first(audit.threads, 0, batch, is_bad)
    after = _highest(audit.threads, bad, batch, lambda i: ptx.select(is_bad(i), i, -1)) + 1
    firsts, ends = zip(
        *(_widened(audit.threads, *vector, bad, after, batch) for vector in vectors), strict=True
    )
    first, end = functools.reduce(ptx.least, firsts), functools.reduce(ptx.most, ends)
    first, end = first - Int32(first == 0), end + Int32(end == batch)  # the spare rows beside them
    return ptx.select(bad < batch, first, 0), ptx.select(bad < batch, end, 0)


def _widened(
    threads: int, offsets: Ints, limit: Int32, bad: Int32, after: Int32, batch: Int32
) -> tuple[Int32, Int32]:
    def lowest_start(index: Int32) -> Int32:
        start, end, valid = _span(offsets, limit, index)
        return ptx.select(valid & (start < end), -start, -_NONE)

    def highest_end(index: Int32) -> Int32:
        _, end, valid = _span(offsets, limit, index)
        return ptx.select(valid, end, 0)

    after = ptx.most(after, bad)
    low, high = -_highest(threads, bad, batch, lowest_start), _highest(threads, Int32(0), after, highest_end)
    first = _first(threads, 0, bad, lambda i: offsets.at(i + 1) > low)
    return first, _first(threads, after, batch, lambda i: offsets.at(i) >= high)


def _spoil_sequence(audit: Audit, index: Int32) -> None:
    for result in audit.results:
        start, end, _ = _span(*audit.problem.side(result.by_keys), index)
        result.spoil(start, end, 1, index)


def _report(audit: Audit) -> None:
    def fault(index: Int32) -> Int32:
        return audit.fault(index, Int32(0), Int32(1))

    first = _first(audit.threads, 0, audit.problem.batch, lambda index: fault(index) != 0)
    ptx.store("global", audit.mailbox, fault(first), first, when=(ptx.thread() == 0) & (audit.mailbox != 0))
