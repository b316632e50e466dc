"""The list of row tiles that a persistent grid works through, made on the device by one block.

Sequences go longest first. A *run* of one's tiles goes through the heads together, and so finds its columns
in L2. The last tiles are sorted by cost instead, which lets all blocks finish at once. Where few
tiles hold most of the work, their columns are split into parts, and `finish.merge` adds those up.

In memory: a header, a copy of each item that is a part, and then the list.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.masks import Mask, Span
from keen_attn.kernels.common.problem import Problem, Sequence
from keen_attn.kernels.specs import ITEM_BYTES, Tiling

_THREADS = 576  # a power of two of sequences and the two spare ones fit in one round
_TAIL = _THREADS // 4  # at most this many items are sorted by cost
_RUN = 32  # tiles. The tail has at least half as many items, to even out the last run
_UNIT = 64  # columns; the planner's measure of work
_MIN_PART = 8  # units; a shorter part costs more to merge than it saves
_MAX_PARTS = 64
_PLENTY = 2**21  # units of work in all, from which on nothing is split

# Offsets in shared memory. Each of the 32 buckets holds sequences within half an octave of length.
_COUNTS, _WORK, _FALLING, _SLOTS, _CURSORS, _SORTED = 0, 128, 132, 136, 144, 272


ROW_OFFSET = 28  # of an item's `row`, in bytes


@dataclass(frozen=True)
class Item:
    """A tile of rows. Every head works on it separately."""

    sequence: Sequence
    row: Int32
    part: Int32  # or if there is only one, the tile's place in its run
    parts: Int32
    slot: Int32  # where a part's sum goes, or if there is only one, the length of the run
    cost: Int32

    def store(self, space: ptx.Space, address: Any, when: Boolean | None = None) -> None:
        words = [getattr(self.sequence, field.name) for field in dataclasses.fields(Sequence)]
        words += [self.row, self.part, self.parts, self.slot, self.cost]
        for i in range(0, len(words), 4):
            ptx.store(space, address + i * 4, *words[i : i + 4], when=when)

    @staticmethod
    def load(space: ptx.Space, address: Any) -> "Item":
        words = [word for offset in range(0, ITEM_BYTES, 16) for word in ptx.load(space, address + offset, 4)]
        return Item(Sequence(*words[:7]), *words[7:])


@dataclass(frozen=True)
class Plan:
    problem: Problem
    mask: Mask
    address: Int64
    may_split: Boolean | None
    sweep: Constexpr[Tiling]

    @property
    def counter(self) -> Int64:
        """The next piece of work, `item * heads + head`, that no block has taken. Each slice has its own."""
        return self.address + (16 + ptx.slice_index() * 4) if self.sweep.slices > 1 else self.address

    @property
    def heads(self) -> Int32:
        """How many pieces of work each item is."""
        problem = self.problem
        return ptx.divide(problem.heads, problem.members) if self.sweep.by_keys else problem.heads

    def totals(self) -> tuple[Int32, Int32]:
        """How many items there are, and how many of them are parts."""
        return ptx.load("global", self.address + 8, 2)

    def part_address(self, slot: Int32) -> Int64:
        return self.address + ptx.wide(slot + 1, ITEM_BYTES)

    def item_address(self, index: Int32) -> Int64:
        return self.part_address(self.problem.blocks + index)

    def rows(self, sequence: Sequence) -> tuple[Int32, Int32]:
        """Where the sequence's rows start in their tensor, and how many there are."""
        return (
            (sequence.k_start, sequence.len_k) if self.sweep.by_keys else (sequence.q_start, sequence.len_q)
        )

    def row_span(self, sequence: Sequence, row: Int32) -> Span:
        return row, ptx.least(row + self.sweep.tile_rows, self.rows(sequence)[1])

    def column_span(self, sequence: Sequence, row: Int32) -> Span:
        """Columns that cover all that the tile at `row` needs."""
        find = self.mask.queries_of if self.sweep.by_keys else self.mask.keys_of
        return find(sequence, self.row_span(sequence, row))

    def make(self, stream: Any, follows_plan: bool, zero_address: Any = 0, zero_bytes: Any = 0) -> None:
        """Launch the planner. Further blocks of the same launch clear a buffer meanwhile."""
        blocks = 1 + Int32((Int64(zero_bytes) + _ZERO_BYTES - 1) // _ZERO_BYTES)
        _make(self, Int64(zero_address), Int64(zero_bytes)).launch(
            grid=[blocks, 1, 1],
            block=[_THREADS, 1, 1],
            smem=_SORTED + _TAIL * ITEM_BYTES,
            stream=stream,
            use_pdl=follows_plan and self.sweep.chains,
        )


_ZERO_BYTES = _THREADS * 16 * 8


@dataclass(frozen=True)
class _Share:
    """What one sequence adds to the plan."""

    sequence: Sequence
    tiles: Int32
    units: Int32  # in its heaviest tile
    parts: Int32  # of each tile
    bucket: Int32

    @staticmethod
    def of(plan: Plan, index: Int32, trusted: Boolean, units_per_part: Int32) -> "_Share":
        problem, sweep = plan.problem, plan.sweep
        sequence = problem.sequence(ptx.least(index, problem.batch), trusted)
        tiles = ptx.ceil_divide(ptx.most(plan.rows(sequence)[1], 0), sweep.tile_rows)
        # Spare rows see nothing, which is how they get their zeros.
        spare = (index < 0) | (index >= problem.batch)
        columns = "len_q" if sweep.by_keys else "len_k"
        sequence = dataclasses.replace(
            sequence, **{columns: ptx.select(spare, 0, getattr(sequence, columns))}
        )
        start, end = plan.column_span(sequence, Int32(0) if sweep.by_keys else (tiles - 1) * sweep.tile_rows)
        units = ptx.ceil_divide(ptx.most(end - start, 0), _UNIT)
        # Rounding down leaves at most one part for each block, which bounds the scratch.
        parts = ptx.clamp(_divide_if(units_per_part > 0, units, units_per_part, Int32(1)), 1, _MAX_PARTS)
        half_octaves = (
            Float32(_divide_if(parts > 1, units, parts, units) + 1).bitcast(Int32) >> 22
        ) - 2 * 127
        tiles = ptx.select(index > problem.batch, 0, tiles)
        return _Share(sequence, tiles, units, parts, 31 - ptx.least(half_octaves, 31))

    def item(self, plan: Plan, rank: Int32, first_slot: Int32, unsorted: Int32) -> Item:
        """Under a causal mask, the first keys and the last queries are the heaviest, so they go first.

        Only the sequence's `unsorted` items, which come before the tail, are in runs, and only if the grid
        cannot hold them all at once. They then trade places, so each has the cost of the heaviest.
        """
        tile = _divide_if(self.parts > 1, rank, self.parts, rank)
        row = (tile if plan.sweep.by_keys else self.tiles - 1 - tile) * plan.sweep.tile_rows
        start, end = plan.column_span(self.sequence, row)
        cost = ptx.most(end - start, 0)
        cost = _divide_if(self.parts > 1, cost, self.parts, cost)
        unsorted = ptx.select(ptx.wide(self.tiles, plan.heads) > plan.problem.blocks, unsorted, 0)
        place = ptx.select(rank < unsorted, rank & (_RUN - 1), 0)
        run = ptx.clamp(unsorted - (rank - place), 1, _RUN)
        cost = ptx.select((run > 1) & (self.parts == 1), self.units * _UNIT, cost)
        part = ptx.select(self.parts > 1, rank - tile * self.parts, place)
        return Item(
            self.sequence, row, part, self.parts, ptx.select(self.parts > 1, first_slot + rank, run), cost
        )


@cute.jit
def _divide_if(condition: Boolean, a: Int32, b: Int32, otherwise: Int32) -> Int32:
    """Every launch waits for the planner, and divisions would be half of its instructions."""
    if condition:
        otherwise = ptx.divide(a, b)
    return otherwise


@cute.kernel
def _make(plan: Plan, zero_address: Int64, zero_bytes: Int64) -> None:
    if cutlass.const_expr(plan.sweep.chains):
        cute.arch.griddepcontrol_launch_dependents()
    if ptx.block() == 0:
        shared = ptx.shared_base()
        trusted, units_per_part = _survey(plan, shared)
        total = _place_buckets(shared)
        tail = ptx.least(ptx.clamp(ptx.divide(3 * plan.problem.blocks, plan.heads), _RUN // 2, _TAIL), total)
        _write(plan, shared, trusted, units_per_part, total - tail)
        slots = ptx.load("shared", shared + _SLOTS)
        ptx.store("global", plan.address, plan.problem.blocks, 0, total, slots, when=ptx.thread() == 0)
        if cutlass.const_expr(plan.sweep.slices > 1):
            ptx.store("global", plan.address + 16, *[plan.problem.blocks] * 4, when=ptx.thread() == 0)
        _sort_tail(plan, shared, total - tail, tail)
        ptx.await_predecessor(plan.sweep.chains)
    else:
        for i in cutlass.range_constexpr(8):
            offset = ptx.wide(ptx.block() - 1, _ZERO_BYTES) + (i * _THREADS + ptx.thread()) * 16
            ptx.store("global", zero_address + offset, 0, 0, 0, 0, when=offset < zero_bytes)


@cute.jit
def _survey(plan: Plan, shared: Int32) -> tuple[Boolean, Int32]:
    """Count the items in each bucket. Returns whether the offsets rise, and the length of a part, or 0.

    Falling offsets could overflow the list. Like splitting they are rare, so they cost a second count.
    """
    trusted, units_per_part = Boolean(True), Int32(0)
    work = _count(plan, shared, trusted, units_per_part)
    trusted = work >= 0
    if cutlass.const_expr(plan.may_split is not None):
        if plan.may_split & trusted & (work < _PLENTY) & (plan.heads <= plan.problem.blocks):
            units_per_part = ptx.most(ptx.ceil_divide(work * plan.heads, plan.problem.blocks), _MIN_PART)
    if ~trusted | (units_per_part > 0):
        cute.arch.sync_threads()
        _count(plan, shared, trusted, units_per_part)
    return trusted, units_per_part


@cute.jit
def _count(plan: Plan, shared: Int32, trusted: Boolean, units_per_part: Int32) -> Int32:
    """Fill the buckets' counts, and return the units of work up to `_PLENTY`, or -1 if an offset falls."""
    ptx.store("shared", shared + ptx.thread() * 4, 0, when=ptx.thread() < _CURSORS // 4)
    cute.arch.sync_threads()
    work = Int32(0)
    for index in cutlass.range(ptx.thread() - 1, plan.problem.batch + 1, _THREADS, unroll=1):
        share = _Share.of(plan, index, trusted, units_per_part)
        ptx.fetch_add("shared", shared + _COUNTS + share.bucket * 4, share.tiles * share.parts)
        ptx.fetch_add(
            "shared", shared + _FALLING, 1, when=ptx.least(share.sequence.len_q, share.sequence.len_k) < 0
        )
        work = Int32(cutlass.min(work + ptx.wide(share.tiles, share.units), Int64(_PLENTY)))
    if cutlass.const_expr(plan.may_split is not None):
        ptx.fetch_add("shared", shared + _WORK, cute.arch.warp_redux_sync(work, "add"), when=ptx.lane() == 0)
    cute.arch.sync_threads()
    work, falling = ptx.load("shared", shared + _WORK, 2)
    return ptx.select(falling == 0, work, -1)


def _place_buckets(shared: Int32) -> Int32:
    """Point each bucket's cursor at its first place in the list, and return the number of items."""
    count = ptx.load("shared", shared + _COUNTS + ptx.lane() * 4)
    through = ptx.running_sum(count)
    ptx.store("shared", shared + _CURSORS + ptx.lane() * 4, through - count, when=ptx.thread() < 32)
    cute.arch.sync_threads()
    return cute.arch.shuffle_sync(through, 31)


@cute.jit
def _write(plan: Plan, shared: Int32, trusted: Boolean, units_per_part: Int32, tail_start: Int32) -> None:
    """Write the items, the tail's to shared memory. With few sequences, up to 16 lanes share each."""
    shift = ptx.clamp(Int32(cute.arch.clz(plan.problem.batch - 1)) - 23, 0, 4)
    member, own = ptx.thread() & ((Int32(1) << shift) - 1), ptx.lane() >> shift
    warp_first = ((ptx.thread() & -32) >> shift) - 1
    for base in cutlass.range(warp_first, plan.problem.batch + 1, Int32(_THREADS) >> shift, unroll=1):
        share = _Share.of(plan, base + own, trusted, units_per_part)
        count, leads = share.tiles * share.parts, member == 0
        first = ptx.fetch_add("shared", shared + _CURSORS + share.bucket * 4, count, when=leads)
        first_slot = ptx.fetch_add("shared", shared + _SLOTS, count, when=leads & (share.parts > 1))
        first = cute.arch.shuffle_sync(first, ptx.lane() - member)
        first_slot = cute.arch.shuffle_sync(first_slot, ptx.lane() - member)
        for rank in cutlass.range(member, count, Int32(1) << shift, unroll=1):
            item = share.item(plan, rank, first_slot, ptx.least(tail_start - first, count))
            if first + rank < tail_start:
                item.store("global", plan.item_address(first + rank))
            else:
                item.store("shared", shared + _SORTED + (first + rank - tail_start) * ITEM_BYTES)
            if share.parts > 1:
                item.store("global", plan.part_address(item.slot))
    cute.arch.sync_threads()


@cute.jit
def _sort_tail(plan: Plan, shared: Int32, tail_start: Int32, tail: Int32) -> None:
    """Four lanes count the items that go before each."""
    if (ptx.thread() & -32) >> 2 < tail:
        own = ptx.least(ptx.thread() >> 2, tail - 1)
        item = Item.load("shared", shared + _SORTED + own * ITEM_BYTES)
        rank = Int32(0)
        for other in cutlass.range(ptx.thread() & 3, tail, 4, unroll=4):
            cost = ptx.load("shared", shared + _SORTED + other * ITEM_BYTES + ITEM_BYTES - 4)
            rank += Int32(cost + Int32(other < own) > item.cost)
        for distance in cutlass.range_constexpr(1, 3):
            rank += cute.arch.shuffle_sync_bfly(rank, distance)
        if ptx.thread() == own * 4:
            item.store("global", plan.item_address(tail_start + rank))
