"""Keys that are chosen by their ids: copying them, hiding those that do not count, and adding to their sums.

`ids` have each column of a step in one lane of every warp, with -1 for a key that does not count.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import read_operand
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.tiles import BAND, Tile, Words
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.sparse.key_sums import KeySums
from keen_attn.kernels.sparse.selection import Selection, Work

STRIP = 32  # features that a warp adds to the keys' sums at once


def _key(ids: list[Int32], column: Int32, further: int) -> Int32:
    return cute.arch.shuffle_sync(ids[further // 32], column + further % 32)


@cute.jit
def hide(scores: cute.Tensor, ids: list[Int32]) -> None:
    """For up to 32 columns."""
    hidden = cute.arch.vote_ballot_sync(ids[0] < 0)
    if hidden != 0:
        own = hidden >> (ptx.lane() & 3) * 2
        for i in cutlass.range_constexpr(cute.size(scores)):
            scores[i] = ptx.select(own & 1 << i // 4 * 8 + i % 2 == 0, scores[i], -math.inf, Float32)


def own_keys(ids: list[Int32], columns: int) -> list[Int32]:
    """Those of the columns that the thread has in an accumulator."""
    return [
        _key(ids, (ptx.lane() & 3) * 2, first + odd) for first in range(0, columns, 8) for odd in range(2)
    ]


def add_strip(
    sums: KeySums, keys: list[Int32], first: Int32, accs: list[cute.Tensor], factor: Float32 | None
) -> None:
    """Add the keys' gradients in the `STRIP` from feature `first`.

    Features are the rows of `accs`, and `own_keys` its columns. So eight lanes hold all 32 features of a key,
    and need not trade any.
    """
    offset = first * sums.size + (ptx.lane() >> 2) * sums.lane_bytes
    for i, key in enumerate(keys):
        values = [acc[i // 2 * 4 + half * 2 + i % 2] for acc in accs for half in range(2)]
        if factor is not None:
            values = [value * factor for value in values]
        sums.add_if(key >= 0, sums.row(key) + offset, values)


@dataclass(frozen=True)
class WarpCopies:
    """The `Copies` of a `KeyWalk`."""

    threads: int

    def tile(self, address: Int32, rows: int, width: int, dtype: Any) -> Tile:
        return Tile.at(address, rows, width, dtype)

    def copy_keys(self, tile: Tile, keys: GlobalTensor, ids: list[Int32]) -> None:
        def locate(row: Int32, further: int) -> tuple[Int64, Boolean]:
            key = _key(ids, row, further)
            # Spelt out, or the compiler would keep the thread's place in row 0 in two registers.
            code = "mad.lo.s64 %0, %1, %2, %3;"
            address = ptx.asm(code, Int64(ptx.most(key, 0)), keys.row_bytes, keys.address, returns=[Int64])
            return address, key >= 0

        tiles.start_copy(tile, self.threads, locate)

    def copy_heads(self, tile: Tile, x: GlobalTensor, selection: Selection, work: Work) -> None:
        def locate(row: Int32, further: int) -> tuple[Int64, Boolean]:
            head = work.head + row + further
            address = x.at(work.query, ptx.least(head, selection.heads - 1), 0)
            return address, (head < selection.heads) & (work.end > 0)

        tiles.start_copy(tile, self.threads, locate)

    def show(self) -> None:
        pass


@dataclass(frozen=True)
class WarpProducts(WarpCopies):
    """Its `Products`, which are finished as soon as they are started."""

    threads: int = 128

    def _own(self, tile: Tile) -> Tile:
        return tile.take_rows((ptx.thread() >> 5) * BAND, BAND)

    def accumulator(self, width: int) -> cute.Tensor:
        return tiles.accumulators(1, width)[0]

    def hold(self, starts: list[Int64], width: int, dtype: Any) -> list[Words]:
        return [read_operand(starts, width)]

    def store(self, tile: Tile, words: list[Int32]) -> None:
        tiles.store_operand(self._own(tile), [words])

    def dot_rows(self, a: Tile | list[Words], b: Tile) -> cute.Tensor:
        accs = tiles.accumulators(1, b.rows)
        tiles.dot_rows(accs, self._own(a) if isinstance(a, Tile) else a, b)
        return accs[0]

    def finish(self) -> None:
        pass

    def add_product(self, acc: cute.Tensor, a: Tile, b: Tile) -> None:
        tiles.add_product([acc], tiles.load_operand(self._own(a)), b)

    def scatter(self, sums: KeySums, ids: list[Int32], a: Tile, b: Tile, factor: Float32) -> None:
        assert b.width == self.threads // 32 * STRIP
        first, accs = (ptx.thread() >> 5) * STRIP, tiles.accumulators(STRIP // BAND, a.width)
        tiles.dot_columns(accs, b.take_features(first, STRIP), a)
        add_strip(sums, own_keys(ids, a.width), first, accs, sums.in_units(factor))
