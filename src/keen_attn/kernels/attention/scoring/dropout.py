"""Dropout's mask, which `docs/scores.md` defines. The torch backend draws the same one.

One draw of Philox-2x32 serves the queries `i` and `i + 8` with the keys `j` and `j + 8`. A thread has all
four of those scores, whether its rows are queries or keys.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int32, Int64, Uint32, Uint64

from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates
from keen_attn.kernels.device import ptx

_ROUNDS, _MULTIPLIER, _KEY_STEP = 7, 0xD256D193, 0x9E3779B9


def _philox(a: Int32, b: Int32) -> tuple[Uint32, Uint32]:
    a, b = Uint32(a), Uint32(b)
    for number in range(_ROUNDS):
        product = Uint64(a) * Uint64(_MULTIPLIER)
        a, b = Uint32(product >> 32) ^ b ^ Uint32(number * _KEY_STEP % 2**32), Uint32(product)
    return a, b


@dataclass(frozen=True)
class Dropout:
    seed: Int64  # the address of two words
    rate: Int32  # from 1 to 2 ** 16

    def kept(self, origin: Coordinates, cells: Sequence[Cell]) -> list[Int32]:
        """A bit for each cell, 32 in a word. Bit 3 of the origin's query and key must be clear."""
        seeds = (ptx.asm("ld.global.nc.b32 %0, [%1];", self.seed + at, returns=[Int32]) for at in (0, 4))
        first, second = _philox(next(seeds) + origin.batch, next(seeds) + origin.head)
        queries, keys = Int32(first) + origin.query, Int32(second) + origin.key
        draw = functools.cache(lambda query, key: _philox(queries + query, keys + key))
        limit, words = Uint32((self.rate << 16) - 1), [Int32(0)] * -(-len(cells) // 32)
        for i, (query, key, _) in enumerate(cells):
            word = draw(query & ~8, key & ~8)[query >> 3 & 1]
            words[i // 32] |= ptx.select((word if key & 8 else word << 16) > limit, Uint32(1 << i % 32), 0)
        return words
