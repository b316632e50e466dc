"""Swizzled tiles in shared memory: how `cp.async` fills them, and how a warp multiplies them.

A warp has one or more *bands* of 16 rows, which share each right operand that it loads. So accumulators and
left operands come as lists with one entry for each band, in the order of `device/fragments.py`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.device import ptx

BAND = 16
Words = list[Int32]  # a band of a left operand: four words for each 16 of the summed dimension

# From a thread's first row and a constant number of further ones: that row's address, and if it exists.
Locate = Callable[[Int32, int], tuple[Int64, Boolean]]


@dataclass(frozen=True)
class Tile:
    """`rows` by `width` 16-bit values, stored as panels of up to 64 features. It starts on 128 bytes."""

    address: Int32
    rows: int
    width: int
    dtype: Any
    pitch: int  # of a panel's rows, in bytes
    panel_bytes: int
    inset: Any = 0  # the bytes before its first feature in each row of the panel

    @staticmethod
    def at(address: Int32, rows: int, width: int, dtype: Any) -> "Tile":
        """`width` is 16, 32 or a multiple of 64."""
        pitch = min(width, 64) * 2
        return Tile(address, rows, width, dtype, pitch, rows * pitch)

    def take_rows(self, first: Any, count: int) -> "Tile":
        """`first` is a multiple of 8, the period of the swizzle."""
        return dataclasses.replace(self, address=self.address + first * self.pitch, rows=count)

    def take_features(self, first: Any, count: int) -> "Tile":
        """`first` is a multiple of 64, or else of a `count` of 16 or 32."""
        address, inset = self.address + (first >> 6) * self.panel_bytes, self.inset
        if count < 64:
            inset = inset + (first & 63) * 2
        return dataclasses.replace(self, address=address, width=count, inset=inset)

    def element(self, row: Any, feature: Any, further_rows: int = 0, further_features: int = 0) -> Int32:
        """An address, whose constant parts cost no register. Those are multiples of 8.

        `feature` is within the first panel, and has no set bit in common with `further_features`.
        """
        offset = row * self.pitch + feature * 2 + self.inset
        offset ^= (offset >> 3) & (self.pitch - 16)
        panel, inside = divmod(further_features * 2, self.pitch)
        return self.address + (offset ^ inside) + (further_rows * self.pitch + panel * self.panel_bytes)

    def square(self, row: int, feature: int, down_first: bool, transposed: bool = False) -> Words:
        """The four 8 by 8 matrices of a 16 by 16 square, going down first or else across."""
        lane = ptx.lane()
        own = (lane & 15, (lane >> 4) * 8) if down_first else ((lane & 7) + (lane >> 4) * 8, lane & 8)
        return ptx.load_matrices(self.element(*own, row, feature), transposed)


def start_copy(tile: Tile, threads: int, locate: Locate, width: Int32 | None = None) -> None:
    """For the block's first `threads`. Rows that do not exist, and features from `width` on, become zeros.

    Those are not read, since they may be NaN. A `width` is a multiple of 8.
    """
    panel = tile.pitch // 2
    rows = min(threads * 8 // panel, tile.rows)  # at once; any further threads take further panels
    across = threads * 8 // rows
    assert tile.rows % rows == 0 and rows % 8 == 0 and across % panel == 0
    row, feature = ptx.divide(ptx.thread() * 8, across), (ptx.thread() * 8) & (across - 1)
    own = tile.take_features(feature & -panel, 64) if across > panel else tile
    for further in range(0, tile.rows, rows):
        address, exists = locate(row, further)
        for first in range(0, tile.width, across):
            reads = exists if width is None else exists & (feature < width - first)
            ptx.asm(
                "{ .reg .pred no, in; setp.eq.b32 no, %2, 0; setp.ne.b32 in, %3, 0;"
                " @in cp.async.cg.shared.global.L2::128B [%0], [%1], 16, no; }",
                own.element(row, feature & (panel - 1), further, first),
                address + feature * 2 + first * 2,
                Int32(reads),
                Int32(first + across <= tile.width or feature < tile.width - first),
            )


def copy_or_clear(
    target: Int32, source: Int64, size: int, exists: Boolean, when: Boolean | bool = True
) -> None:
    """Start a thread's copy of 4, 8 or 16 bytes. A source that does not exist gives zeros unread."""
    ptx.asm(
        "{ .reg .pred no, in; setp.eq.b32 no, %2, 0; setp.ne.b32 in, %3, 0;"
        f" @in cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], {size}, no; }}",
        *(target, source, Int32(exists), Int32(when)),
    )


def await_copies() -> None:
    """For the whole block: all its copies have landed, and all its warps have left what came before."""
    ptx.asm("cp.async.wait_all;")
    cute.arch.sync_threads()


def accumulators(bands: int, width: int) -> list[cute.Tensor]:
    """Zeros."""
    accs = [cute.make_rmem_tensor(width // 2, Float32) for _ in range(bands)]
    for acc in accs:
        acc.fill(0.0)
    return accs


def load_operand(tile: Tile) -> list[Words]:
    return [
        [word for feature in range(0, tile.width, 16) for word in tile.square(row, feature, True)]
        for row in range(0, tile.rows, BAND)
    ]


def store_operand(tile: Tile, operand: list[Words], when: Boolean | None = None) -> None:
    row, feature = ptx.lane() >> 2, (ptx.lane() & 3) * 2
    for band, words in enumerate(operand):
        for i, word in enumerate(words):
            ptx.store(
                "shared", tile.element(row, feature, band * BAND + i % 2 * 8, i // 2 * 8), word, when=when
            )


def _add_step(accs: list[cute.Tensor], lefts: Sequence[Words], column: int, right: Words, dtype: Any) -> None:
    """One step of the summed dimension, for 16 columns of every band."""
    for acc, left in zip(accs, lefts, strict=True):
        for half in range(2):
            own = range(column // 2 + half * 4, column // 2 + half * 4 + 4)
            sums = ptx.warp_product(dtype, left, right[half * 2 : half * 2 + 2], [acc[i] for i in own])
            for i, value in zip(own, sums, strict=True):
                acc[i] = value


def dot_rows(accs: list[cute.Tensor], a: Tile | list[Words], b: Tile) -> None:
    """`accs += a @ b.T`."""
    for feature in range(0, b.width, 16):
        if isinstance(a, Tile):
            lefts = [a.square(row, feature, True) for row in range(0, a.rows, BAND)]
        else:
            lefts = [words[feature // 4 : feature // 4 + 4] for words in a]
        dot_step(accs, lefts, b, feature)


def dot_step(accs: list[cute.Tensor], lefts: Sequence[Words], b: Tile, feature: int) -> None:
    """The same for 16 features."""
    for row in range(0, b.rows, 16):
        _add_step(accs, lefts, row, b.square(row, feature, False), b.dtype)


def add_product(accs: list[cute.Tensor], a: list[Words], b: Tile) -> None:
    """`accs += a @ b`. Bands of several left operands may stand in one list, and then share `b`."""
    for row in range(0, b.rows, 16):
        _add_row_step(accs, [words[row // 4 : row // 4 + 4] for words in a], b, row)


def dot_columns(accs: list[cute.Tensor], a: Tile, b: Tile) -> None:
    """`accs += a.T @ b`."""
    for row in range(0, b.rows, 16):
        _add_row_step(accs, [a.square(row, first, False, True) for first in range(0, a.width, BAND)], b, row)


def _add_row_step(accs: list[cute.Tensor], lefts: Sequence[Words], b: Tile, row: int) -> None:
    for feature in range(0, b.width, 16):
        _add_step(accs, lefts, feature, b.square(row, feature, True, True), b.dtype)
