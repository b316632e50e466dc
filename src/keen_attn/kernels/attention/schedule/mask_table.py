"""Which tiles the caller's intervals touch, and which they cover.

A query tile has 32 pairs of words, (touched, covered), with a bit for each key tile. In a sequence of
more than 1,024 key tiles a bit stands for several, so the table stays linear in the number of tokens.

Each of a sweep's row tiles also has four *reaches*. Reach `r` spans the columns that it meets through any
interval whose number is `r` modulo 4. A walk jumps from one to the next, so its time follows the work.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from keen_attn.kernels.attention.schedule.block_table import BlockTable
from keen_attn.kernels.attention.schedule.boolean_table import BooleanTable
from keen_attn.kernels.attention.schedule.masks import Intervals, Span, hull, overlaps
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.problem import Damage, Problem, Sequence
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import MAX_ROWS, REACH_BYTES, TABLE_ROW_BYTES, Tiling

_BITS = TABLE_ROW_BYTES * 8 // 2
_REACHES = REACH_BYTES // 8


@dataclass(frozen=True)
class MaskTable:
    """The words follow the table's address, and the reaches lie before it, backwards.

    A reach is stored as `MAX_ROWS` less its start, and its end. So it is empty as zeros, and grows by maxima.
    """

    intervals: Intervals
    sweep: Constexpr[Tiling]

    @staticmethod
    def of(plan: Plan) -> "MaskTable | BooleanTable | BlockTable | None":
        if plan.mask.intervals is None:
            return BooleanTable.of(plan)
        return MaskTable(plan.mask.intervals, plan.sweep)

    @property
    def tile_q(self) -> int:
        return self.sweep.tile_shape[0]

    @property
    def tile_k(self) -> int:
        return self.sweep.tile_shape[1]

    def first_slot(self, q_start: Int32, index: Int32) -> Int32:
        """One spare slot for each sequence leaves room for ragged tiles, and needs no prefix sum."""
        return ptx.divide(q_start, self.tile_q) + index

    def keys_per_bit(self, sequence: Sequence) -> Int32:
        return ptx.most(ptx.ceil_divide(sequence.len_k, _BITS * self.tile_k), 1) * self.tile_k

    def address(self, slot: Int32, word: Int32) -> Int64:
        return self.intervals.table + ptx.wide(slot, TABLE_ROW_BYTES) + word * 8

    def reaches_at(self, sequence: Sequence, tile: Int32) -> Int64:
        start = sequence.k_start if self.sweep.by_keys else sequence.q_start
        slot = ptx.divide(start, self.sweep.tile_rows) + sequence.index + tile
        return self.intervals.table - ptx.wide(slot + 1, REACH_BYTES)

    def reaches(self, sequence: Sequence, row: Int32) -> list[Span]:
        """Columns that cover all that the tile at `row` needs."""
        address = self.reaches_at(sequence, ptx.divide(row, self.sweep.tile_rows))
        words = [
            word for offset in range(0, REACH_BYTES, 16) for word in ptx.load("global", address + offset, 4)
        ]
        return [(MAX_ROWS - start, end) for start, end in zip(words[::2], words[1::2], strict=True)]

    def classify(self, sequence: Sequence, heads: Span, row: Int32, key: Int32) -> tuple[Boolean, Boolean]:
        """Whether the tile that holds this query row and this key is touched, and whether it is covered."""
        slot = self.first_slot(sequence.q_start, sequence.index) + ptx.divide(row, self.tile_q)
        bit = ptx.divide(key, self.keys_per_bit(sequence))
        touched, covered = ptx.load("global", self.address(slot, bit >> 5), 2)
        return (touched >> (bit & 31)) & 1 != 0, (covered >> (bit & 31)) & 1 != 0

    @cute.jit
    def clear(self, problem: Problem, threads: Constexpr[int]) -> None:
        """For a block, before `fill`. Many query tiles add to the reaches of a tile of keys."""
        if cutlass.const_expr(self.sweep.by_keys):
            units = (ptx.divide(problem.rows_k, self.tile_k) + problem.batch) * (REACH_BYTES // 16)
            for unit in cutlass.range(ptx.thread(), units, threads, unroll=1):
                ptx.store("global", self.intervals.table - ptx.wide(unit + 1, 16), 0, 0, 0, 0)

    def fill(self, plan: Plan, stream: Any) -> None:
        _fill(self, plan).launch(
            grid=[self.first_slot(plan.problem.rows_q, plan.problem.batch), 1, 1],
            block=[32 * _REACHES, 1, 1],
            smem=REACH_BYTES,
            stream=stream,
            use_pdl=self.sweep.chains,
        )


@cute.jit
def _owner(table: MaskTable, problem: Problem, damage: Damage, slot: Int32) -> Int32:
    """The last sequence that starts at or before `slot`. Each round, the lanes probe 32 places."""
    low, count = Int32(0), problem.batch
    damaged_row = damage.rows(problem.cu_q, problem.rows_q, problem.batch)[0]
    while count > 1:
        step = ptx.ceil_divide(count, 32)
        probe = ptx.least(low + ptx.lane() * step, problem.batch - 1)
        start = table.first_slot(ptx.select(damage.covers(probe), damaged_row, problem.cu_q.at(probe)), probe)
        before = cute.arch.vote_ballot_sync((start <= slot) & (ptx.lane() * step < count))
        skipped = ptx.most(cute.arch.popc(before) - 1, 0) * step
        low, count = low + skipped, ptx.least(step, count - skipped)
    return low


def _word(table: MaskTable, sequence: Sequence, row: Int32, word: Int32, covered: bool) -> Int32:
    width = table.keys_per_bit(sequence)

    def encode(start: Int32, end: Int32) -> Int32:
        if covered:
            low, high = ptx.ceil_divide(start, width), ptx.divide(end, width)
        else:
            low, high = ptx.divide(start, width), ptx.select(start < end, ptx.ceil_divide(end, width), 0)
        return ptx.bits_between(ptx.most(low - word * 32, 0), ptx.most(high - word * 32, 0))

    return table.intervals.bits(sequence, row, encode)


@cute.kernel
def _fill(table: MaskTable, plan: Plan) -> None:
    """A block for each query tile. Each warp finds one reach, and then takes every fourth word."""
    ptx.await_predecessor(table.sweep.chains)
    ptx.admit_successor(table.sweep.chains)
    if plan.totals()[0] > 0:
        damage = plan.damage()
        sequence = plan.problem.sequence(_owner(table, plan.problem, damage, ptx.block()))
        tile = ptx.block() - table.first_slot(sequence.q_start, sequence.index)
        exists = (tile >= 0) & (tile < ptx.ceil_divide(ptx.most(sequence.len_q, 0), table.tile_q))
        if exists & ~damage.covers(sequence.index):
            rows = tile * table.tile_q, ptx.least((tile + 1) * table.tile_q, sequence.len_q)
            keys = _keys_in_reach(table, sequence, rows[0], hull(plan.mask.keys_of(sequence, rows)))
            _record_reach(table, sequence, rows, keys)
            _fill_words(table, sequence, rows[0], _from_all_warps(keys))


@cute.jit
def _keys_in_reach(table: MaskTable, sequence: Sequence, first_row: Int32, ruled: Span) -> Span:
    """Those of this warp's intervals, within what the mask's rule shows."""
    low, high = Int32(MAX_ROWS), Int32(0)
    for n in cutlass.range(ptx.thread() >> 5, table.intervals.count, _REACHES, unroll=1):
        for row in cutlass.range_constexpr(0, table.tile_q, 32):
            own = first_row + ptx.least(row + ptx.lane(), table.tile_q - 1)
            start, end = table.intervals.at(sequence, own, n)
            start, end = ptx.most(start, ruled[0]), ptx.least(end, ruled[1])
            low = ptx.select(start < end, ptx.least(low, start), low)
            high = ptx.select(start < end, ptx.most(high, end), high)
    return cute.arch.warp_redux_sync(low, "min"), cute.arch.warp_redux_sync(high, "max")


@cute.jit
def _record_reach(table: MaskTable, sequence: Sequence, rows: Span, keys: Span) -> None:
    own = (ptx.thread() >> 5) * 8
    if cutlass.const_expr(table.sweep.by_keys):
        first, end = ptx.divide(keys[0], table.tile_k), ptx.ceil_divide(keys[1], table.tile_k)
        for tile in cutlass.range(first + ptx.lane(), end, 32, unroll=1):
            ptx.raise_to(table.reaches_at(sequence, tile) + own, MAX_ROWS - rows[0])
            ptx.raise_to(table.reaches_at(sequence, tile) + own + 4, rows[1])
    else:
        address = table.reaches_at(sequence, ptx.divide(rows[0], table.tile_q)) + own
        ptx.store("global", address, MAX_ROWS - keys[0], keys[1], when=ptx.lane() == 0)


def _from_all_warps(span: Span) -> list[Span]:
    ptx.store("shared", ptx.shared_base() + (ptx.thread() >> 5) * 8, *span, when=ptx.lane() == 0)
    cute.arch.sync_threads()
    return [ptx.load("shared", ptx.shared_base() + i * 8, 2) for i in range(_REACHES)]


@cute.jit
def _fill_words(table: MaskTable, sequence: Sequence, first_row: Int32, keys: list[Span]) -> None:
    width = table.keys_per_bit(sequence) * 32
    for word in cutlass.range(ptx.thread() >> 5, ptx.ceil_divide(sequence.len_k, width), _REACHES, unroll=1):
        touched, covered = Int32(0), Int32(0)
        if overlaps(keys, (word * width, (word + 1) * width)):
            covered = Int32(-1)
            for row in cutlass.range(ptx.lane(), table.tile_q, 32, unroll=1):
                touched |= _word(table, sequence, first_row + row, word, False)
                covered &= _word(table, sequence, first_row + row, word, True)
            touched = cute.arch.warp_redux_sync(touched, "or")
            covered = cute.arch.warp_redux_sync(covered, "and")
        ptx.store("global", table.address(ptx.block(), word), touched, covered, when=ptx.lane() == 0)
