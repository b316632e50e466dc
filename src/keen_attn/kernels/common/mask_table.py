"""Which tiles the caller's intervals touch, and which they cover.

A query tile has 32 pairs of words, (touched, covered), with a bit for each key tile. In a sequence of
more than 1,024 key tiles a bit stands for several, so the table stays linear in the number of tokens.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.boolean_table import BooleanTable
from keen_attn.kernels.common.masks import Intervals, Span
from keen_attn.kernels.common.plan import Plan
from keen_attn.kernels.common.problem import Problem, Sequence
from keen_attn.kernels.specs import TABLE_ROW_BYTES

_BITS = TABLE_ROW_BYTES * 8 // 2


@dataclass(frozen=True)
class MaskTable:
    intervals: Intervals
    tile_q: Constexpr[int]
    tile_k: Constexpr[int]

    @staticmethod
    def of(plan: Plan) -> "MaskTable | BooleanTable | None":
        if plan.mask.intervals is None:
            return BooleanTable.of(plan)
        return MaskTable(plan.mask.intervals, *plan.sweep.tile_shape)

    def first_slot(self, q_start: Int32, index: Int32) -> Int32:
        """One spare slot for each sequence leaves room for ragged tiles, and needs no prefix sum."""
        return ptx.divide(q_start, self.tile_q) + index

    def keys_per_bit(self, sequence: Sequence) -> Int32:
        return ptx.most(ptx.ceil_divide(sequence.len_k, _BITS * self.tile_k), 1) * self.tile_k

    def address(self, slot: Int32, word: Int32) -> Int64:
        return self.intervals.table + ptx.wide(slot, TABLE_ROW_BYTES) + word * 8

    def classify(self, sequence: Sequence, heads: Span, row: Int32, key: Int32) -> tuple[Boolean, Boolean]:
        """Whether the tile that holds this query row and this key is touched, and whether it is covered."""
        slot = self.first_slot(sequence.q_start, sequence.index) + ptx.divide(row, self.tile_q)
        bit = ptx.divide(key, self.keys_per_bit(sequence))
        touched, covered = ptx.load("global", self.address(slot, bit >> 5), 2)
        return (touched >> (bit & 31)) & 1 != 0, (covered >> (bit & 31)) & 1 != 0

    def fill(self, problem: Problem, stream: Any) -> None:
        slots = self.first_slot(problem.rows_q, problem.batch)
        _fill(self, problem).launch(grid=[slots, 1, 1], block=[128, 1, 1], stream=stream)


@cute.jit
def _owner(table: MaskTable, problem: Problem, slot: Int32) -> Int32:
    """The last sequence that starts at or before `slot`. Each round, the lanes probe 32 places."""
    low, count = Int32(0), problem.batch
    while count > 1:
        step = ptx.ceil_divide(count, 32)
        probe = ptx.least(low + ptx.lane() * step, problem.batch - 1)
        start = table.first_slot(ptx.clamp(problem.cu_q.at(probe), 0, problem.rows_q), probe)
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
def _fill(table: MaskTable, problem: Problem) -> None:
    """A block for each query tile, in which each warp takes every fourth word."""
    slot = ptx.block()
    sequence = problem.sequence(_owner(table, problem, slot))
    tile = slot - table.first_slot(sequence.q_start, sequence.index)
    if (tile >= 0) & (tile < ptx.ceil_divide(ptx.most(sequence.len_q, 0), table.tile_q)):
        words = ptx.ceil_divide(ptx.most(sequence.len_k, 0), table.keys_per_bit(sequence) * 32)
        for word in cutlass.range(ptx.thread() >> 5, words, 4, unroll=1):
            touched, covered = Int32(0), Int32(-1)
            for row in cutlass.range(ptx.lane(), table.tile_q, 32, unroll=1):
                touched |= _word(table, sequence, tile * table.tile_q + row, word, False)
                covered &= _word(table, sequence, tile * table.tile_q + row, word, True)
            touched = cute.arch.warp_redux_sync(touched, "or")
            covered = cute.arch.warp_redux_sync(covered, "and")
            ptx.store("global", table.address(slot, word), touched, covered, when=ptx.lane() == 0)
