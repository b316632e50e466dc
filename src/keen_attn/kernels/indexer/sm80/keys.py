"""The indexer's operands as 16-bit words: tiles of keys in shared memory, and queries in registers.

e4m3 is widened to fp16, which holds all its values. Of each four features, the first two go to the first half
of the row and the others to the second. Queries and keys agree in that, so their products do not change.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32

from keen_attn.kernels.device import fp8, ptx
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.tiles import Tile, Words
from keen_attn.kernels.indexer.problem import Matrix
from keen_attn.kernels.specs.indexer import HEAD_DIM, WarpIndexerSpec


def widen(words: Words, converts: bool = False) -> tuple[Words, Words]:
    """The first and the second pair of each word."""
    pairs = [fp8.widen(word, converts) for word in words]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def read_query(spec: WarpIndexerSpec, address: Int64, converts: bool) -> Words:
    """For four lanes: one head of a query, as a column of a right operand."""
    # Wider loads would need an exchange among the lanes, for which the registers are too few.
    own = address + (ptx.lane() & 3) * 4
    words = [ptx.load("global", own + offset) for offset in range(0, spec.words * 2, 16)]
    if spec.words == HEAD_DIM:
        return words
    first, second = widen(words, converts)
    return first + second


@dataclass(frozen=True)
class KeyTiles:
    """Two buffers, which the whole block fills."""

    spec: cutlass.Constexpr[WarpIndexerSpec]
    k: Matrix
    address: Int32

    def tile(self, stage: Int32) -> Tile:
        dtype = cutlass.BFloat16 if self.spec.dtype == "bfloat16" else cutlass.Float16
        return Tile.at(self.address + stage * self.spec.tile_bytes, self.spec.key_tile, HEAD_DIM, dtype)

    def start(self, stage: Int32, first: Int32, end: Int32) -> None:
        """Keys from `end` on are not read."""

        def locate(row: Int32, further: int) -> tuple[Int64, Boolean]:
            # A product for each row costs no more than a sum, whose constant part would hold two registers.
            key = Uint32(first + row + further)
            return self.k.at(key), key < Uint32(end)

        tiles.start_copy(self.tile(stage).take_features(0, self.spec.words), self.spec.threads, locate)

    def land(self, stage: Int32) -> None:
        """After this, a barrier makes the tile ready."""
        ptx.asm("cp.async.wait_all;")
        if self.spec.words == HEAD_DIM:
            return
        # A thread widens in place the very pieces that `start_copy` dealt to it, which saves a barrier.
        tile, own = self.tile(stage), (ptx.thread() >> 3, (ptx.thread() & 7) * 8)
        rows = range(0, tile.rows, self.spec.threads // 8)
        pieces = [ptx.load("shared", tile.element(*own, row), 4) for row in rows]
        for row, piece in zip(rows, pieces, strict=True):
            for half, words in enumerate(widen(piece)):
                ptx.store("shared", tile.element(*own, row, half * HEAD_DIM // 2), *words)
