"""Masks as intervals of keys. A rule is one function, `spans`, from which tiles and elements both follow.

`spans(sequence, a, b)` takes two key positions of query rows. With a <= b it gives intervals that cover
every key which *some* row from a to b sees. With the two swapped, it gives intervals that *every* such
row sees. With a == b both are exact. The intervals are not clipped, and may be empty.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from keen_attn.kernels.attention.schedule.problem import Ints, Sequence
from keen_attn.kernels.attention.scoring.evaluation import Program
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import MAX_ROWS, Tiling

Span = tuple[Int32, Int32]


@dataclass(frozen=True)
class Window:
    """Full, causal and window attention. An unbounded side has a width that no sequence reaches."""

    left: Int32
    right: Int32

    def spans(self, sequence: Sequence, a: Int32, b: Int32) -> list[Span]:
        return [(a - self.left, b + self.right + 1)]

    def viewers(self, sequence: Sequence, keys: Span) -> list[Span]:
        """Positions that cover every row which sees one of `keys`."""
        return [(keys[0] - self.right, ptx.least(keys[1] + self.left, sequence.len_k))]


@dataclass(frozen=True)
class Targets:
    """`[contexts | history | targets]`: one interval over the non-targets, and one inside the row's group."""

    group_size: Int32
    max_attn_len: Int32
    min_full_attn_len: Int32

    def spans(self, sequence: Sequence, a: Int32, b: Int32) -> list[Span]:
        first_target, contexts = sequence.len_k - sequence.num_targets, sequence.num_contexts
        windowed = self.max_attn_len > 0
        # The window counts all contexts as one token, and every target from the end of the history.
        start = ptx.least(a, first_target) - self.max_attn_len
        exempt = (self.min_full_attn_len > 0) & (b >= first_target - self.min_full_attn_len)
        start = ptx.select(windowed & ~exempt & (start >= contexts), start, 0)
        is_context = (a < contexts) & (b >= 0) & (contexts > 0)
        end = ptx.select(is_context, first_target, ptx.least(b + 1, first_target))
        group = ptx.divide(ptx.most(a - first_target, 0), self.group_size)
        return [(start, end), (first_target + group * self.group_size, b + 1)]

    def viewers(self, sequence: Sequence, keys: Span) -> list[Span]:
        """The contexts, the rows whose window or group has one of the keys, and the exempt rows."""
        (first, end), contexts, length = keys, sequence.num_contexts, sequence.len_k
        first_target, windowed = length - sequence.num_targets, self.max_attn_len > 0
        has_history = first < first_target
        reach = ptx.most(ptx.least(end, first_target), contexts) + self.max_attn_len
        reach = ptx.select(windowed & (reach <= first_target), reach, length)
        groups = ptx.ceil_divide(ptx.most(end - first_target, 0), self.group_size)
        group_end = ptx.select(end > first_target, first_target + groups * self.group_size, first)
        exempt = ptx.most(first_target - self.min_full_attn_len, first), length
        return [
            _or_empty((Int32(0), contexts), has_history & (contexts > 0), first),
            (first, ptx.most(ptx.select(has_history, reach, first), group_end)),
            _or_empty(exempt, has_history & windowed & (self.min_full_attn_len > 0), first),
        ]


def _or_empty(span: Span, condition: Boolean, at: Int32) -> Span:
    return ptx.select(condition, span[0], at), ptx.select(condition, span[1], at)


def overlaps(spans: list[Span], other: Span) -> Boolean:
    return functools.reduce(operator.or_, (ptx.most(a, other[0]) < ptx.least(b, other[1]) for a, b in spans))


def hull(spans: list[Span]) -> Span:
    starts, ends = zip(*spans, strict=True)
    return functools.reduce(ptx.least, starts), functools.reduce(ptx.most, ends)


@dataclass(frozen=True)
class Intervals:
    """The caller's intervals, `[rows, count, 2]`, and the address of the table that sums them up by tile."""

    rows: Ints
    count: Int32
    interval_bytes: Int64
    end_bytes: Int64
    table: Int64
    skew: Int64 | None  # see `Problem.padded`

    def at(self, sequence: Sequence, row: Int32, n: Int32) -> Span:
        """Interval `n` of a row, clipped. A row past the end stands for the last one."""
        row = ptx.most(sequence.q_start + ptx.least(row, sequence.len_q - 1), 0)
        offset = ptx.wide(n, self.interval_bytes)
        if self.skew is not None:
            offset += ptx.wide(sequence.index, self.skew)
        start, end = (
            ptx.clamp(self.rows.at(row, offset + x), 0, sequence.len_k) for x in (0, self.end_bytes)
        )
        return start, end

    @cute.jit
    def bits(self, sequence: Sequence, row: Int32, encode: Callable[[Int32, Int32], Int32]) -> Int32:
        """The union of `encode` over a row's intervals."""
        bits = Int32(0)
        for n in cutlass.range(self.count, unroll=1):
            bits |= encode(*self.at(sequence, row, n))
        return bits


@dataclass(frozen=True)
class Booleans:
    """The caller's `[batch, heads, queries, keys]` bytes, and the address of their `BooleanTable`."""

    address: Int64
    steps: tuple[Int64, ...]
    sizes: tuple[Int32, ...]  # 1 where the step is 0
    table: Int64


@dataclass(frozen=True)
class Blocks:
    """A block mask: the caller's `[batch, heads, rows, columns]` kinds of blocks, and its `mask_mod`."""

    address: Int64
    steps: tuple[Int64, ...]
    size: tuple[Int32, Int32]  # of a block, in queries and keys
    program: Program


@dataclass(frozen=True)
class Mask:
    """A key is seen when the rule allows it, and the intervals, booleans or blocks too if there are any."""

    rule: Window | Targets
    intervals: Intervals | None
    booleans: Booleans | Blocks | None
    # Whether a sweep by keys hides the zeros that fill up a tile of queries. Modified, they may be anything.
    hides_queries: Constexpr[bool]

    @property
    def is_open(self) -> Boolean:
        """Whether the rule hides nothing."""
        rule = self.rule
        return ptx.least(rule.left, rule.right) >= MAX_ROWS if isinstance(rule, Window) else Boolean(False)

    def keys_of(self, sequence: Sequence, rows: Span) -> list[Span]:
        """Keys that cover all that the rule shows to `rows`."""
        spans = self.rule.spans(sequence, sequence.position(rows[0]), sequence.position(rows[1] - 1))
        return [
            (ptx.clamp(start, 0, sequence.len_k), ptx.clamp(end, 0, sequence.len_k)) for start, end in spans
        ]

    def queries_of(self, sequence: Sequence, keys: Span) -> list[Span]:
        """Query rows that cover all to which it shows `keys`."""
        first = sequence.position(Int32(0))

        def row(position: Int32) -> Int32:
            return ptx.clamp(position, first, sequence.len_k) - first

        return [(row(start), row(end)) for start, end in self.rule.viewers(sequence, keys)]

    def classify(self, sequence: Sequence, rows: Span, keys: Span) -> tuple[Boolean, Boolean]:
        """Whether the rule may show some of a tile, and whether it certainly shows all."""
        a, b = sequence.position(rows[0]), sequence.position(rows[1] - 1)
        every = [(s <= keys[0]) & (keys[1] <= e) for s, e in self.rule.spans(sequence, b, a)]
        return overlaps(self.rule.spans(sequence, a, b), keys), functools.reduce(operator.or_, every)

    def bits(self, sequence: Sequence, row: Int32, encode: Callable[[Int32, Int32], Int32]) -> Int32:
        """The keys that one row sees, as a bit set. `encode` gives the set for an interval."""
        p = sequence.position(ptx.least(row, sequence.len_q - 1))
        spans = [[ptx.clamp(x, 0, sequence.len_k) for x in span] for span in self.rule.spans(sequence, p, p)]
        bits = functools.reduce(operator.or_, [encode(*span) for span in spans])
        return bits if self.intervals is None else bits & self.intervals.bits(sequence, row, encode)


def score_bits(sweep: Tiling) -> list[tuple[int, int, int]]:
    """A consumer thread has its share of a mask in two words. Each score's word, bit and own index."""
    places = itertools.product(range(2), range(32))
    if sweep.by_keys:
        bits = [(word, bit, word * 32 + bit % 8 * 4 + bit // 8 % 2 * 2 + bit // 16) for word, bit in places]
    else:
        bits = [(word, bit, bit // 2 * 4 + word * 2 + bit % 2) for word, bit in places]
    return [(word, bit, i) for word, bit, i in bits if i < sweep.tile_columns // 2]
