"""fp32 sums in global memory, to which warps add straight from their accumulators."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.stages.finish import QuerySums
from keen_attn.kernels.device import ptx


@dataclass(frozen=True)
class PlaneSums(QuerySums):
    """`[heads, width / 16, rows, 16]`, with each 16 features in the order in which four lanes hold them.

    Where an instruction adds one value, `[heads, width / 4, rows, 4]`. Either way a warp adds to one
    unbroken stretch, since each sector that it touches costs the same, full or not.
    """

    chains = False

    at_once: Constexpr[int]  # 1 or 4

    @property
    def panel(self) -> int:
        return 4 * self.at_once

    @property
    def vector_adds(self) -> bool:
        return self.at_once > 1

    def add(self, accs: list[cute.Tensor], head: Int32, row: Int32, feature: Int32, valid: Int32) -> None:
        """For a warp: add the first `valid` rows of its bands, which start at that row and feature."""
        own = ptx.lane() >> 2
        first = self.at(head, ptx.divide(feature, self.panel), row + own) + (ptx.lane() & 3) * self.panel
        rows = [
            [acc[i + j] for i in range(half * 2, cute.size(acc), 4) for j in range(2)]
            for acc in accs
            for half in range(2)
        ]
        self._add_rows(valid >= 8 * len(rows), valid - own, first, rows)

    @cute.jit
    def _add_rows(self, whole: Boolean, valid: Int32, first: Int64, rows: list[list[Float32]]) -> None:
        """They lie eight apart. A predicate on each addition would become a branch around each."""
        if whole:
            for i in cutlass.range_constexpr(len(rows)):
                self._add(first, 8 * i, rows[i])
        else:
            for i in cutlass.range_constexpr(len(rows)):
                if 8 * i < valid:
                    self._add(first, 8 * i, rows[i])

    def _add(self, first: Int64, row: int, values: list[Float32]) -> None:
        kind, terms = ("v4.f32", ptx.registers(1, 4)) if self.at_once > 1 else ("f32", "%1")
        code = f"red.global.add.{kind} [%0+{row * self.panel * 4}], {terms};"
        for i in range(0, len(values), self.at_once):
            ptx.asm(code, first + ptx.wide(self.rows, i * 16), *values[i : i + self.at_once])

    def load(self, head: Int32, row: Int32, feature: Int32) -> list[Float32]:
        plane = ptx.divide(feature, self.panel)
        if self.at_once == 1:
            even, odd = (ptx.load("global", self.at(head, plane + i, row), 4, Float32) for i in range(2))
            return [value for pair in zip(even, odd, strict=True) for value in pair]
        start = self.at(head, plane, row) + (feature & 8)
        return [value for lane in range(4) for value in ptx.load("global", start + lane * 16, 2, Float32)]
