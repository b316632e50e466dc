"""A `BlockMask` as a sweep wants it. Only a tile that meets a partial block runs its `mask_mod`."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from keen_attn.kernels.attention.schedule.masks import Blocks, Span
from keen_attn.kernels.attention.schedule.problem import Problem, Sequence
from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates, Evaluation
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling

_PARTIAL, _FULL = 1, 2


@dataclass(frozen=True)
class BlockTable:
    """It has the methods of a `BooleanTable`, and reads the caller's bytes as they are."""

    blocks: Blocks
    sweep: Constexpr[Tiling]

    def block_of(self, sequence: Sequence, query: Int32, key: Int32) -> Span:
        """A query or key past the end is in the last one."""
        places = ptx.clamp(query, 0, sequence.len_q - 1), ptx.clamp(key, 0, sequence.len_k - 1)
        row, column = (
            ptx.divide(ptx.most(x, 0), size) for x, size in zip(places, self.blocks.size, strict=True)
        )
        return row, column

    def kind(self, *block: Int32) -> Int32:
        offsets = (ptx.wide(*pair) for pair in zip(block, self.blocks.steps, strict=True))
        return ptx.asm("ld.global.nc.u8 %0, [%1];", sum(offsets, self.blocks.address), returns=[Int32])

    @cute.jit
    def classify(self, sequence: Sequence, heads: Span, row: Int32, key: Int32) -> tuple[Boolean, Boolean]:
        """Whether the tile that starts at this query and this key is touched, and whether it is covered."""
        height, width = self.sweep.tile_shape
        first, last = (
            self.block_of(sequence, row, key),
            self.block_of(sequence, row + height - 1, key + width - 1),
        )
        touched, covered = Int32(0), Int32(_FULL)
        for head in cutlass.range(
            heads[0], ptx.select(self.blocks.steps[1] == 0, heads[0] + 1, heads[1]), unroll=1
        ):
            for i in cutlass.range(first[0], last[0] + 1, unroll=1):
                for j in cutlass.range(first[1], last[1] + 1, unroll=1):
                    kind = self.kind(sequence.index, head, i, j)
                    touched, covered = touched | kind, covered & kind
        return touched != 0, covered != 0

    @cute.jit
    def words(self, sequence: Sequence, head: Int32, row: Int32, column: Int32, thread: Int32) -> Any:
        """In a loop, which takes few registers and keeps the main loop short."""
        row, column = row + (thread >> 5) * 16 + (ptx.lane() >> 2), column + (ptx.lane() & 3) * 2
        first, second = Int32(0), Int32(0)
        for group in cutlass.range(self.sweep.tile_columns // 8, unroll=1):
            low, high = self._group(sequence, head, row, column + group * 8, group)
            first, second = first | low, second | high
        return first, second

    def _group(self, sequence: Sequence, head: Int32, row: Int32, column: Int32, group: Int32) -> Span:
        """The bits of the thread's four scores in eight columns, placed as `score_bits` says."""
        order, program = -1 if self.sweep.by_keys else 1, self.blocks.program
        origin = Coordinates(sequence.index, head, *(row, column)[::order])
        evaluation = Evaluation(program, origin)

        def bit(half: int, odd: int) -> Int32:
            cell = Cell(*(half * 8, odd)[::order])
            block = self.block_of(sequence, origin.query + cell.query, origin.key + cell.key)
            kind, seen = self.kind(sequence.index, head, *block), Boolean(True)
            for place in program.expression.find("seen"):
                seen = evaluation.value(place, cell)
            return Int32((kind == _FULL) | ((kind == _PARTIAL) & seen))

        if not self.sweep.by_keys:
            low, high = ((bit(half, 0) | bit(half, 1) << 1) << group * 2 for half in range(2))
            return low, high
        bits = (bit(0, 0) | bit(1, 0) << 8 | bit(0, 1) << 16 | bit(1, 1) << 24) << (group & 7)
        return ptx.select(group < 8, bits, 0), ptx.select(group < 8, 0, bits)

    def reaches(self, sequence: Sequence, row: Int32) -> list[Span]:
        return []

    def clear(self, problem: Problem, threads: int) -> None:
        pass

    def fill(self, plan: Any, stream: Any) -> None:
        pass
