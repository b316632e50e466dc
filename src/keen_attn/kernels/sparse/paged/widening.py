"""Turning keys' bytes into the rows of a swizzled 16-bit tile, with eight threads for each key.

Of each 128 features, a thread has a *piece* of 16 codes, which become two *chunks* of 16 bytes. Its last
piece is a chunk of the features that are stored in bf16. Neighbouring rows take turns in fours, so that no
access has a bank conflict.

In a warp-level kernel, a thread copies each piece into its first chunk, and widens it there. That takes no
further tile, no barrier among warps, and no registers for the bytes that are on their way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.device import fp8, ptx
from keen_attn.kernels.device.sm80.tiles import copy_or_clear
from keen_attn.kernels.sparse.paged.caches import Record
from keen_attn.kernels.sparse.paged.mantissas import GROUP_WIDTH, GROUPS, Mantissas, multiply_pairs
from keen_attn.kernels.specs.dsa_paged import PagedSparseSpec
from keen_attn.kernels.specs.wide import HALF, PANEL

PLAIN = GROUPS  # the last piece
_SCALE_BYTES = 16  # of a key, at most


@dataclass(frozen=True)
class KeyTile:
    halves: tuple[Int32, Int32]  # of its features, which may lie apart
    table: Int32
    dtype: Any

    def scales_at(self, column: Int32) -> Int32:
        return self.table + column * _SCALE_BYTES


def _own_row() -> Int32:
    return (ptx.thread() >> 4) * 2 + ((ptx.thread() >> 2) & 1)


def _side() -> Int32:
    """Which of the two panels of a group the thread fills."""
    return (ptx.thread() >> 3) & 1


def _member() -> Int32:
    """Among the threads of its row."""
    return (ptx.thread() & 3) * 2 + _side()


@dataclass(frozen=True)
class Widening:
    """How a block's first `threads` fill tiles. They go through a tile's rows in up to four *rounds*.

    A thread looks up only one key of a tile, its `column`. The one that `leads` also sees to its scales.
    """

    spec: PagedSparseSpec
    threads: int

    @property
    def round_rows(self) -> int:
        return self.threads // 8

    @property
    def rounds(self) -> int:
        return self.spec.tiling.columns // self.round_rows

    @property
    def column(self) -> Int32:
        return _own_row() + ptx.least(ptx.thread() & 3, self.rounds - 1) * self.round_rows

    @property
    def leads(self) -> Boolean:
        return ptx.thread() & 11 < self.rounds

    @property
    def table_bytes(self) -> int:
        """Beside each tile: a copy of its keys' scales, and then their `Mantissas`."""
        return self.spec.tiling.columns * _SCALE_BYTES + self.mantissas(0).size * self.spec.has_mantissas

    def mantissas(self, table: Any) -> Mantissas:
        columns = self.spec.tiling.columns
        return Mantissas(table + columns * _SCALE_BYTES, columns, chained=False)

    def rows(self, tile: KeyTile) -> list["Row"]:
        return [Row(tile, self.spec, i * self.round_rows) for i in range(self.rounds)]

    def start(self, tile: KeyTile, record: Record) -> None:
        """With a group of copies for each round. A key that is skipped is not read, and becomes zeros."""
        size = _SCALE_BYTES if self.spec.has_mantissas else 8
        copy_or_clear(tile.scales_at(self.column), record.scales, size, record.exists, self.leads)
        for i, row in enumerate(self.rows(tile)):
            codes = ptx.shuffle_wide(record.codes, ptx.lane() & -4 | i) if self.rounds > 1 else record.codes
            row.start(codes)
            cute.arch.cp_async_commit_group()

    def finish(self, tile: KeyTile, later_tiles: int) -> None:
        """Wait for the copies, but not for those of the tiles that were started since, and widen them."""
        for i, row in enumerate(self.rows(tile)):
            cute.arch.cp_async_wait_group((1 + later_tiles) * self.rounds - 1 - i)
            if i == 0:
                cute.arch.sync_warp()
            row.widen()
        if self.spec.has_mantissas:
            scales = ptx.load("shared", tile.scales_at(self.column), GROUPS)
            self.mantissas(tile.table).store(self.column, scales, self.leads)


@dataclass(frozen=True)
class Row:
    """A thread's share of its row in one round."""

    tile: KeyTile
    spec: PagedSparseSpec
    further: int  # from its row in the first

    @property
    def first(self) -> Int32:
        return _own_row()

    def start(self, codes: Int64) -> None:
        for piece in range(PLAIN + 1):
            copy_or_clear(self._chunk(piece), self.source(codes, piece), 16, codes != 0, self._has(piece))

    def widen(self) -> None:
        """In place."""
        address = self.tile.scales_at(_own_row() + self.further)
        scales = ptx.load("shared", address, GROUPS if self.spec.has_mantissas else 2)
        following = self._copied(0)
        for piece in range(GROUPS):  # a load cannot pass a store, so it runs a piece ahead
            words = following
            if piece + 1 < GROUPS:
                following = self._copied(piece + 1)
            self.store(piece, words, scales[self.scale_word(piece)])
        if self.tile.dtype is not cutlass.BFloat16:
            self.store(PLAIN, self._copied(PLAIN), None)

    def store(self, piece: int, words: Sequence[Int32], scales: Any) -> None:
        """Widen a piece into the tile. `scales` is its `scale_word`."""
        dtype = self.tile.dtype
        if piece == PLAIN:
            if dtype is not cutlass.BFloat16:
                words = [ptx.pack(dtype, *ptx.unpack(cutlass.BFloat16, word)) for word in words]
            return ptx.store("shared", self._chunk(PLAIN), *words)
        power = self._power(piece, scales)
        for half in range(2):
            widened = (
                fp8.widen_to(dtype, word, self.spec.converts) for word in words[2 * half : 2 * half + 2]
            )
            scaled = [multiply_pairs(dtype, pair, power) for pairs in widened for pair in pairs]
            ptx.store("shared", self._chunk(piece, half), *scaled, when=self._has(piece))

    def source(self, key: Any, piece: int) -> Any:
        """Where a piece lies in the key that is stored at that address."""
        if piece == PLAIN:
            return key + _member() * 16 + (528 if self.spec.has_mantissas else 448)
        return key + (ptx.thread() & 3) * 16 + _side() * PANEL + piece * GROUP_WIDTH

    def scale_word(self, piece: int) -> int:
        return piece if self.spec.has_mantissas else piece // 2

    def _has(self, piece: int) -> Boolean:
        """The 584-byte format has no codes in its last panel."""
        return Boolean(self.spec.has_mantissas or piece != GROUPS - 1 or _side() == 0)

    def _chunk(self, piece: int, which: int = 0) -> Int32:
        if piece == PLAIN:
            first, panel, place = self.spec.width - PANEL, Int32(0), _member()
        else:
            first, panel, place = piece * GROUP_WIDTH, _side(), (ptx.thread() & 3) * 2
        half, row, rows = min(first // HALF, 1), _own_row(), self.spec.tiling.columns
        offset = (panel * rows + row) * 128 + ((place ^ row) & 7) * 16
        skipped = ((first - half * HALF) // PANEL * rows + self.further) * 128
        return self.tile.halves[half] + (offset ^ 16 * which) + skipped

    def _copied(self, piece: int) -> Sequence[Int32]:
        code = "ld.shared.v4.b32 { %0, %1, %2, %3 }, [%4];"
        return ptx.asm(code, self._chunk(piece), returns=[Int32] * 4, when=self._has(piece))

    def _power(self, piece: int, scales: Int32) -> Int32:
        """The power of two in the piece's scale, twice."""
        if self.spec.has_mantissas:
            bits = scales & -0x800000
        else:
            bits = ((scales >> (piece % 2 * 16 + _side() * 8)) & 0xFF) << 23
        return ptx.pack(self.tile.dtype, *[bits.bitcast(Float32)] * 2)
