"""Keeping long sums precise. Tensor cores cut each sum toward zero, so it shrinks by 5e-9 for every term.

A long item therefore sums its columns in *chunks*. After each, a warp adds its accumulators to its *carry* in
global memory, rounding to nearest, and begins again from zero. The first chunk has twice the length, so that
items of ordinary lengths never have a second.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import CARRY_MARKS, Tiling


@dataclass(frozen=True)
class Carry:
    """For each band of 16 rows of each block: some slots of marks, then its sums in the lanes' order."""

    address: Int64
    chunk_steps: Int32  # a power of two
    sweep: Constexpr[Tiling]
    width: Constexpr[int]  # of all of a row's sums

    def ends_chunk(self, steps: Int32) -> Boolean:
        """Whether a chunk ends once an item has had this many steps."""
        return (steps & (self.chunk_steps - 1) == 0) & (steps > self.chunk_steps)

    def holds_sums(self, steps: Int32) -> Boolean:
        """Whether one has ended before that."""
        return steps > 2 * self.chunk_steps

    def _at(self, first_row: Int32, column: Int32 | int) -> Int64:
        block = ptx.block() * self.sweep.slices + ptx.slice_index() if self.sweep.slices > 1 else ptx.block()
        row = block * self.sweep.tile_rows + first_row
        return self.address + (row * ((CARRY_MARKS + self.width) * 4) + column * 64 + ptx.lane() * 16)

    def marks_at(self, first_row: Int32, slot: Int32 | int) -> Int64:
        """Each of up to four warps that have the same rows takes its own `slot`."""
        return self._at(first_row, slot * 8)

    def decays(self, rows: RowState, first_row: Int32, slot: Int32 | int = 0) -> list[Float32] | None:
        """By how much each row's carry has shrunk since the last call, if the weighting rescales."""
        if (marks := rows.marks()) is None:
            return None
        before = ptx.load("global", self.marks_at(first_row, slot), 2, Float32)
        ptx.store("global", self.marks_at(first_row, slot), *marks)
        return rows.decays_since(before)

    def exchange(
        self,
        acc: cute.Tensor,
        first_row: Int32,
        first_feature: Int32 | int,
        decays: list[Float32] | None,
        loads: Boolean,
        stores: Boolean,
    ) -> None:
        """Add the carry to `acc` if it `loads`, and then move `acc` there if it `stores`."""
        assert not isinstance(first_feature, int) or first_feature + cute.size(acc) * 2 <= self.width
        address = self._at(first_row, CARRY_MARKS + first_feature)
        ptx.choose(loads, lambda: self._add(address, acc, decays))
        ptx.choose(stores, lambda: _move(address, acc))

    def _add(self, address: Int64, acc: cute.Tensor, decays: list[Float32] | None) -> None:
        """In batches that fit the spare registers."""
        size = cute.size(acc)
        batch = 32 if self.width <= 128 else 24 if size <= 64 else 16
        for first in range(0, size, batch):
            _add_once(self.chunk_steps, address, acc, range(first, min(first + batch, size)), decays)


@cute.jit
def _add_once(positive: Int32, address: Int64, acc: cute.Tensor, indices: range, decays: Any) -> None:
    """As a loop of one round, or the assembler would start the loads of all batches first, and spill."""
    for _ in cutlass.range(0, ptx.asm("min.s32 %0, %1, 1;", positive, returns=[Int32]), unroll=1):
        _add(address, acc, indices, decays)


def _add(address: Int64, acc: cute.Tensor, indices: range, decays: list[Float32] | None) -> None:
    carried = [value for i in indices[::4] for value in ptx.load("global", address + i * 128, 4, Float32)]
    for i, value in zip(indices, carried, strict=True):
        acc[i] = acc[i] + (value if decays is None else value * decays[i // 2 % 2])


def _move(address: Int64, acc: cute.Tensor) -> None:
    for i in range(0, cute.size(acc), 4):
        ptx.store("global", address + i * 128, *(acc[i + j] for j in range(4)))
    acc.fill(0.0)
