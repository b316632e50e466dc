"""What every consumer warpgroup does besides its products: take steps, hide scores, and write results."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.finish import Destination
from keen_attn.kernels.common.plan import Item, Plan
from keen_attn.kernels.common.weighting import Silu
from keen_attn.kernels.sm90 import tiles
from keen_attn.kernels.sm90.shared import FIRST, LAST, PARTIAL, Shared, Step

_TURN_BARRIERS = 2  # the first of the named barriers, one for each warpgroup


@dataclass(frozen=True)
class Consumer:
    plan: Plan
    shared: Shared
    weighting: Silu
    index: Int32  # of this warpgroup among the consumers

    def first_row(self) -> Int32:
        """This warp's first row in the tile."""
        return ((ptx.thread() >> 5) - 4) * 16

    def receive(self, count: Int32) -> Step:
        self.shared.columns[0].wait(count)
        return self.shared.step(count)

    def held_registers(self, operand: int) -> cute.Tensor | None:
        held = self.plan.sweep.held[operand]
        return tiles.operand(held, self.shared.dtype) if held else None

    def own_rows(self, operand: int, step: Step) -> tiles.Tile:
        return self.shared.row_tile(operand, step.item).take_rows(self.index * 64, 64)

    def reads_rows_once(self, operand: int) -> bool:
        sweep = self.plan.sweep
        return sweep.held[operand] == self.shared.widths[operand] and not (sweep.adds_dq and operand == 0)

    @cute.jit
    def open_rows(self, operand: cutlass.Constexpr[int], step: Step, held: cute.Tensor | None) -> None:
        if step.has(FIRST):
            self.shared.rows[operand].wait(step.item)
            if cutlass.const_expr(held is not None):
                tiles.load_operand(held, self.own_rows(operand, step))
            if cutlass.const_expr(self.reads_rows_once(operand)):
                self.shared.rows[operand].release(step.item)

    @cute.jit
    def close_rows(self, operand: cutlass.Constexpr[int], step: Step) -> None:
        """Once the step's last product with that operand has finished."""
        if cutlass.const_expr(not self.reads_rows_once(operand)):
            if step.has(LAST):
                self.shared.rows[operand].release(step.item)

    @cute.jit
    def open_turns(self) -> None:
        if self.index == self.plan.sweep.warpgroups - 1:
            self.pass_turn()

    @cute.jit
    def close_turns(self) -> None:
        if self.index == 0:
            self.await_turn()

    def await_turn(self) -> None:
        if self.plan.sweep.take_turns:
            cute.arch.barrier(barrier_id=_TURN_BARRIERS + self.index, number_of_threads=256)

    def pass_turn(self) -> None:
        if self.plan.sweep.take_turns:
            following = ptx.select(self.index == self.plan.sweep.warpgroups - 1, 0, self.index + 1)
            cute.arch.barrier_arrive(barrier_id=_TURN_BARRIERS + following, number_of_threads=256)

    @cute.jit
    def hide(self, scores: cute.Tensor, step: Step, offset: cutlass.Constexpr[int] = 0) -> None:
        """Replace the scores that the mask hides. They start `offset` columns into the step's tile."""
        if step.has(PARTIAL):
            item = self.shared.item(step.item)
            if cutlass.const_expr(self.plan.sweep.by_keys):
                self._hide_by_column(scores, item, step.column + offset)
            else:
                self._hide_by_row(scores, item, step.column + offset)

    def _keep(self, scores: cute.Tensor, i: int, bits: Int32, bit: int) -> None:
        scores[i] = ptx.select(bits & Int32(cutlass.Uint32(1 << bit)) != 0, scores[i], self.weighting.hidden, Float32)

    def _hide_by_row(self, scores: cute.Tensor, item: Item, column: Int32) -> None:
        """Each thread turns the intervals of its two queries into a bit for each of its columns."""

        def columns_below(key: Int32) -> Int32:
            distance = ptx.most(key - column - (ptx.lane() & 3) * 2, 0)
            return (distance >> 3) * 2 + ptx.least(distance & 7, 2)

        def encode(start: Int32, end: Int32) -> Int32:
            return ptx.bits_between(columns_below(start), columns_below(end))

        for half in range(2):
            row = item.row + self.first_row() + (ptx.lane() >> 2) + 8 * half
            bits = self.plan.mask.bits(item.sequence, row, encode)
            for bit in range(cute.size(scores) // 2):
                self._keep(scores, bit // 2 * 4 + half * 2 + bit % 2, bits, bit)

    def _hide_by_column(self, scores: cute.Tensor, item: Item, column: Int32) -> None:
        """Each lane finds which of the warp's 16 keys two queries see, and shuffles hand that round."""
        first_key = item.row + self.first_row()

        def encode(start: Int32, end: Int32) -> Int32:
            return ptx.bits_between(ptx.most(start - first_key, 0), ptx.clamp(end - first_key, 0, 16))

        for group in range(cute.size(scores) // 4):
            if group % 8 == 0:
                query = column + group * 8 + ptx.lane() * 2
                even, odd = (self.plan.mask.bits(item.sequence, query + i, encode) for i in range(2))
                pair = even | (odd << 16)
            bits = cute.arch.shuffle_sync(pair, group % 8 * 4 + (ptx.lane() & 3)) >> (ptx.lane() >> 2)
            for i in range(4):
                self._keep(scores, group * 4 + i, bits, i % 2 * 16 + i // 2 * 8)

    def write(self, out: Destination, acc: cute.Tensor, scale: Float32, step: Step) -> None:
        """Round a finished tile into its output. Four lanes trade words first, so that each stores 16 bytes."""
        item = self.shared.item(step.item)
        start, length = self.plan.rows(item.sequence)
        head = ptx.divide(step.head, self.plan.problem.group) if self.plan.sweep.by_keys else step.head
        feature = (ptx.lane() & 3) * 8
        for half in range(2):
            row = item.row + self.first_row() + (ptx.lane() >> 2) + 8 * half
            address = out.at(start + row, head, feature)
            room = ptx.select(row < length, out.width - feature, 0)
            for first in range(0, cute.size(acc) * 2, 32):
                pairs = range(first // 2 + half * 2, first // 2 + 16, 4)
                words = [ptx.pack(out.dtype, acc[i] * scale, acc[i + 1] * scale) for i in pairs]
                ptx.store("global", address + first * 2, *_transpose_quad(words), when=first < room)


def _transpose_quad(words: list[Int32]) -> list[Int32]:
    """Word `i` of lane `j` becomes word `j` of lane `i`, within each four lanes."""
    for distance in (1, 2):
        upper = ptx.lane() & distance != 0
        for i in (0, 3 - distance):
            low, high = words[i], words[i + distance]
            received = cute.arch.shuffle_sync_bfly(ptx.select(upper, low, high), distance)
            words[i], words[i + distance] = ptx.select(upper, received, low), ptx.select(upper, high, received)
    return words
