"""The kernel that makes the plans of a pass, with one block for each.

Sequences go longest first. A *run* of one's tiles goes through the heads together, and so finds its columns
in L2. The last tiles are sorted by cost instead, which lets all blocks finish at once. Where few
tiles hold most of the work, their columns are cut into *splits* (split-KV), and `splits` merges those.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.schedule.mask_table import MaskTable
from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.attention.schedule.problem import Damage, Sequence
from keen_attn.kernels.attention.stages.audit import THREADS, Audit
from keen_attn.kernels.attention.stages.finish import QuerySums
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import ITEM_BYTES, MAX_ROWS

_TAIL = THREADS // 4  # at most this many items are sorted by cost
_RUN = 32  # tiles. The tail has at least half as many items, to even out the last run
_UNIT = 64  # columns; the planner's measure of work
_MIN_SPLIT = 8  # units; a shorter split costs more to merge than it saves
_MAX_SPLITS = 64
_PLENTY = 2**21  # units of work in all, from which on nothing is split
_ZERO_BYTES = THREADS * 16 * 8  # that one block clears

# Offsets in shared memory. Each of the 32 buckets holds sequences within half an octave of length.
_COUNTS, _WORK, _SLOTS, _CURSORS, _SORTED = 0, 128, 136, 144, 272


def launch(
    audit: Audit, plans: list[Plan], cleared: QuerySums | None, stream: Any, chains: bool, early: bool
) -> None:
    """Launch the planner and fill the mask tables. Further blocks of the planner clear any sums.

    It may start `early`, before the kernel that it follows has ended. With no plans it only audits.
    """
    address, size = (Int64(0), Int64(0)) if cleared is None else (cleared.address, cleared.size)
    _make(audit, tuple(plans), address, size, chains).launch(
        grid=[max(len(plans), 1) + Int32((size + _ZERO_BYTES - 1) // _ZERO_BYTES), 1, 1],
        block=[THREADS, 1, 1],
        smem=_SORTED + _TAIL * ITEM_BYTES,
        stream=stream,
        use_pdl=early and chains,
    )
    for plan in plans:
        if (table := MaskTable.of(plan)) is not None:
            table.fill(plan, stream)


@dataclass(frozen=True)
class _Planner:
    plan: Plan
    audit: Audit
    faulty: Boolean
    damage: Damage

    def includes(self, index: Int32) -> Boolean:
        batch, redo = self.plan.problem.batch, self.plan.redo
        included = (index <= batch) & self.audit.admits(self.faulty, self.damage, index)
        if redo is None:
            return included
        real = ptx.clamp(index, 0, batch - 1)
        return included & (index == real) & redo.wants(real)


@dataclass(frozen=True)
class _Share:
    """What one sequence adds to the plan."""

    sequence: Sequence
    tiles: Int32
    units: Int32  # in its heaviest tile
    splits: Int32  # of each tile
    bucket: Int32

    @staticmethod
    def of(planner: _Planner, index: Int32, units_per_split: Int32) -> "_Share":
        plan, problem, sweep = planner.plan, planner.plan.problem, planner.plan.sweep
        sequence = problem.sequence(ptx.least(index, problem.batch))
        tiles = ptx.ceil_divide(ptx.most(plan.rows(sequence)[1], 0), sweep.tile_rows)
        # Spare rows see nothing, which is how they get their zeros.
        spare = (index < 0) | (index >= problem.batch)
        columns = "len_q" if sweep.by_keys else "len_k"
        sequence = dataclasses.replace(
            sequence, **{columns: ptx.select(spare, 0, getattr(sequence, columns))}
        )
        start, end = plan.column_span(sequence, Int32(0) if sweep.by_keys else (tiles - 1) * sweep.tile_rows)
        units = ptx.ceil_divide(ptx.most(end - start, 0), _UNIT)
        # Rounding down leaves at most one split for each block, which bounds the scratch.
        splits = _divide_if(units_per_split > 0, units, units_per_split, Int32(1))
        splits = ptx.clamp(splits, 1, _MAX_SPLITS)
        half_octaves = (
            Float32(_divide_if(splits > 1, units, splits, units) + 1).bitcast(Int32) >> 22
        ) - 2 * 127
        if plan.most_decoded is not None:
            tiles = ptx.select(spare | (sequence.len_q <= plan.most_decoded), 0, tiles)
        tiles = ptx.select(planner.includes(index), tiles, 0)
        return _Share(sequence, tiles, units, splits, 31 - ptx.least(half_octaves, 31))

    def item(self, plan: Plan, rank: Int32, first_slot: Int32, unsorted: Int32) -> Item:
        """Under a causal mask, the first keys and the last queries are the heaviest, so they go first.

        The sequence's `unsorted` items, which come before the tail, are in runs if the grid cannot hold them
        all at once. They then trade places, so each has the cost of the heaviest. Where all tiles cost the
        same, sorting keeps the others together, so those have runs too. With no mask at all, one run has
        every tile, so that each head's columns are read from memory once.
        """
        tile = _divide_if(self.splits > 1, rank, self.splits, rank)
        row = (tile if plan.sweep.by_keys else self.tiles - 1 - tile) * plan.sweep.tile_rows
        start, end = plan.column_span(self.sequence, row)
        cost = ptx.most(end - start, 0)
        cost = _divide_if(self.splits > 1, cost, self.splits, cost)
        hides_nothing = plan.mask.is_open & (plan.mask.intervals is None and plan.mask.booleans is None)
        unsorted = ptx.select(hides_nothing, self.tiles, unsorted)
        longest = ptx.select(hides_nothing, MAX_ROWS, _RUN)
        in_tail = (rank >= unsorted) & plan.mask.is_open
        first, last = ptx.select(in_tail, ptx.most(unsorted, 0), 0), ptx.select(in_tail, self.tiles, unsorted)
        last = ptx.select(ptx.wide(self.tiles, plan.heads) > plan.problem.blocks, last, 0)
        place = ptx.select(rank < last, (rank - first) & (longest - 1), 0)
        run = ptx.clamp(last - (rank - place), 1, longest)
        cost = ptx.select((run > 1) & (self.splits == 1), self.units * _UNIT, cost)
        split = ptx.select(self.splits > 1, rank - tile * self.splits, place)
        return Item(
            self.sequence, row, split, self.splits, ptx.select(self.splits > 1, first_slot + rank, run), cost
        )


@cute.jit
def _divide_if(condition: Boolean, a: Int32, b: Int32, otherwise: Int32) -> Int32:
    """Every launch waits for the planner, and divisions would be half of its instructions."""
    if condition:
        otherwise = ptx.divide(a, b)
    return otherwise


@cute.kernel
def _make(
    audit: Audit, plans: tuple, zero_address: Int64, zero_bytes: Int64, chains: Constexpr[bool]
) -> None:
    ptx.await_predecessor(chains)
    ptx.admit_successor(chains)
    first_clearer = max(len(plans), 1)
    if ptx.block() < first_clearer:
        faulty, damage = audit.survey()
        if cutlass.const_expr(len(audit.results) > 0):
            if faulty & (ptx.block() == 0):
                audit.mark(damage)
        for i in cutlass.range_constexpr(len(plans)):
            if ptx.block() == i:
                _make_plan(_Planner(plans[i], audit, faulty, damage))
    else:
        for i in cutlass.range_constexpr(8):
            offset = ptx.wide(ptx.block() - first_clearer, _ZERO_BYTES) + (i * THREADS + ptx.thread()) * 16
            ptx.store("global", zero_address + offset, 0, 0, 0, 0, when=offset < zero_bytes)


def _make_plan(planner: _Planner) -> None:
    plan, shared, leads = planner.plan, ptx.shared_base(), ptx.thread() == 0
    units_per_split = _survey(planner, shared)
    total, blocks = _place_buckets(shared), plan.problem.blocks
    tail = ptx.least(ptx.clamp(ptx.divide(3 * blocks, plan.heads), _RUN // 2, _TAIL), total)
    _write(planner, shared, units_per_split, total - tail)
    ptx.store("global", plan.address, blocks, 0, total, ptx.load("shared", shared + _SLOTS), when=leads)
    if plan.sweep.slices > 1:
        ptx.store("global", plan.address + 16, *[blocks] * 4, when=leads)
    _sort_tail(plan, shared, total - tail, tail)
    if (table := MaskTable.of(plan)) is not None:
        ptx.store("global", plan.damage_address, planner.damage.first, planner.damage.end, when=leads)
        table.clear(plan.problem, THREADS)


@cute.jit
def _survey(planner: _Planner, shared: Int32) -> Int32:
    """Count the items in each bucket. Returns the length of a split, or 0. Splitting costs a second count."""
    plan, units_per_split = planner.plan, Int32(0)
    work = _count(planner, shared, units_per_split)
    if cutlass.const_expr(plan.may_split is not None):
        if plan.may_split & (work < _PLENTY) & (plan.heads <= plan.problem.blocks):
            units_per_split = ptx.most(ptx.ceil_divide(work * plan.heads, plan.problem.blocks), _MIN_SPLIT)
            cute.arch.sync_threads()
            _count(planner, shared, units_per_split)
    return units_per_split


@cute.jit
def _count(planner: _Planner, shared: Int32, units_per_split: Int32) -> Int32:
    """Fill the buckets' counts, and return the units of work up to `_PLENTY`."""
    ptx.store("shared", shared + ptx.thread() * 4, 0, when=ptx.thread() < _CURSORS // 4)
    cute.arch.sync_threads()
    work = Int32(0)
    for index in cutlass.range(ptx.thread() - 1, planner.plan.problem.batch + 1, THREADS, unroll=1):
        share = _Share.of(planner, index, units_per_split)
        ptx.fetch_add("shared", shared + _COUNTS + share.bucket * 4, share.tiles * share.splits)
        work = Int32(cutlass.min(work + ptx.wide(share.tiles, share.units), Int64(_PLENTY)))
    if cutlass.const_expr(planner.plan.may_split is not None):
        ptx.fetch_add("shared", shared + _WORK, cute.arch.warp_redux_sync(work, "add"), when=ptx.lane() == 0)
    cute.arch.sync_threads()
    return ptx.load("shared", shared + _WORK)


def _place_buckets(shared: Int32) -> Int32:
    """Point each bucket's cursor at its first place in the list, and return the number of items."""
    count = ptx.load("shared", shared + _COUNTS + ptx.lane() * 4)
    through = ptx.running_sum(count)
    ptx.store("shared", shared + _CURSORS + ptx.lane() * 4, through - count, when=ptx.thread() < 32)
    cute.arch.sync_threads()
    return cute.arch.shuffle_sync(through, 31)


@cute.jit
def _write(planner: _Planner, shared: Int32, units_per_split: Int32, tail_start: Int32) -> None:
    """Write the items, the tail's to shared memory. With few sequences, up to 16 lanes share each."""
    plan = planner.plan
    shift = ptx.clamp(Int32(cute.arch.clz(plan.problem.batch - 1)) - 23, 0, 4)
    member, own = ptx.thread() & ((Int32(1) << shift) - 1), ptx.lane() >> shift
    warp_first = ((ptx.thread() & -32) >> shift) - 1
    for base in cutlass.range(warp_first, plan.problem.batch + 1, Int32(THREADS) >> shift, unroll=1):
        share = _Share.of(planner, base + own, units_per_split)
        count, leads = share.tiles * share.splits, member == 0
        first = ptx.fetch_add("shared", shared + _CURSORS + share.bucket * 4, count, when=leads)
        first_slot = ptx.fetch_add("shared", shared + _SLOTS, count, when=leads & (share.splits > 1))
        first = cute.arch.shuffle_sync(first, ptx.lane() - member)
        first_slot = cute.arch.shuffle_sync(first_slot, ptx.lane() - member)
        for rank in cutlass.range(member, count, Int32(1) << shift, unroll=1):
            item = share.item(plan, rank, first_slot, ptx.least(tail_start - first, count))
            if first + rank < tail_start:
                item.store("global", plan.item_address(first + rank))
            else:
                item.store("shared", shared + _SORTED + (first + rank - tail_start) * ITEM_BYTES)
            if share.splits > 1:
                item.store("global", plan.split_address(item.slot))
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
