"""The fp32 sums of `dq`, and the small kernel that rounds them."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor

THREADS = 256
DQ_PANEL = 32  # features


def load_eight(address: Int64) -> list[Float32]:
    return [*ptx.load("global", address, 4, Float32), *ptx.load("global", address + 16, 4, Float32)]


@dataclass(frozen=True)
class QuerySums:
    """fp32 `[heads, panels, rows, 32]`, so that a tile's share of a panel is one contiguous block.

    Within a row, groups of 8 features are permuted by `group ^ row % 4`. That lets the same bytes be
    staged in shared memory without bank conflicts.
    """

    chains = True

    address: Int64
    rows: Int32
    heads: Int32
    width: Constexpr[int]

    @property
    def panel(self) -> int:
        return DQ_PANEL

    @property
    def size(self) -> Int64:
        return ptx.wide(self.rows, self.heads) * (self.width * 4)

    @property
    def span(self) -> int:
        return span_of(self.width)

    def at(self, head: Int32, panel: Any, row: Int32) -> Int64:
        rows = ptx.wide(head * (self.width // self.panel) + panel, self.rows) + row
        return self.address + rows * (self.panel * 4)

    def feature_at(self, head: Int32, row: Int32, feature: Int32) -> Int64:
        """The address of eight features."""
        panel, inside = ptx.divide(feature, self.panel), feature & (self.panel - 1)
        return self.at(head, panel, row) + (inside ^ ((row & 3) * 8)) * 4

    def load(self, head: Int32, row: Int32, feature: Int32) -> list[Float32]:
        return load_eight(self.feature_at(head, row, feature))

    @property
    def vector_adds(self) -> bool:
        return True

    def add_floats(self, address: Int64, values: list[Float32], when: Boolean) -> None:
        """Two or four, to any memory."""
        if self.vector_adds:
            code = f"red.global.add.v{len(values)}.f32 [%0], {ptx.registers(1, len(values))};"
            return ptx.asm(code, address, *values, when=when)
        for i, value in enumerate(values):
            ptx.asm("red.global.add.f32 [%0], %1;", address + i * 4, value, when=when)

    def round(self, out: GlobalTensor, scale: Float32, stream: Any, length: Int32 | None = None) -> None:
        """A padded `out` has sequences of `length`."""
        grid = [row_blocks(self.rows, self.heads, self.span), 1, 1]
        _round(self, out, scale, length).launch(
            grid=grid, block=[THREADS, 1, 1], stream=stream, use_pdl=self.chains
        )


def span_of(width: int) -> int:
    """The power of two of features that the threads of a row cover."""
    return 1 << (width - 1).bit_length()


def row_blocks(rows: Int32, heads: Int32, width: int) -> Int32:
    """How many blocks a kernel that uses `row_share` needs."""
    return ptx.ceil_divide(rows, 4 * THREADS * 8 // width) * heads


def reversed_block(heads: Int32) -> tuple[Int32, Int32]:
    """This block's head and tile of rows. The last rows, which are the likeliest to be in L2, go first."""
    block = Int32(cute.arch.grid_dim()[0]) - 1 - ptx.block()
    tile = ptx.divide(block, heads)
    return block - tile * heads, tile


def row_share(heads: Int32, width: int) -> tuple[Int32, list[Int32], Int32]:
    """This thread's head, its four rows, and the first of its eight features."""
    (head, tile), step = reversed_block(heads), THREADS * 8 // width
    rows = [(tile * 4 + i) * step + ptx.divide(ptx.thread() * 8, width) for i in range(4)]
    return head, rows, (ptx.thread() * 8) & (width - 1)


@cute.kernel
def _round(sums: QuerySums, out: GlobalTensor, scale: Float32, length: Int32 | None) -> None:
    ptx.admit_successor(sums.chains)
    ptx.await_predecessor(sums.chains)
    _round_block(sums, out, scale, length)


def _round_block(sums: QuerySums, out: GlobalTensor, scale: Float32, length: Int32 | None) -> None:
    head, rows, feature = row_share(sums.heads, sums.span)
    loaded = [
        sums.load(head, ptx.least(row, sums.rows - 1), ptx.least(feature, sums.width - 8)) for row in rows
    ]
    for row, values in zip(rows, loaded, strict=True):
        sequence = None if length is None else ptx.divide(row, length)
        out.store(row, head, feature, [x * scale for x in values], row < sums.rows, sequence)
