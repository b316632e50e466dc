"""Dropout's mask, which `docs/scores.md` defines. The torch backend draws the same one.

One draw of Philox-2x32 serves the queries `i` and `i + 8` with the keys `j` and `j + 8`. A thread has all
four of those scores, whether its rows are queries or keys.
"""

import itertools
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32, Uint64

from keen_attn.kernels.attention.scoring.evaluation import Coordinates
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling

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

    @cute.jit
    def kept(self, origin: Coordinates, sweep: Constexpr[Tiling]) -> list[Int32]:
        """A bit for each of a thread's scores, 32 in a word.

        A backward draws them in a loop, which the assembler cannot move to where registers are scarce.
        """
        first, second = _philox(self._seed(0) + origin.batch, self._seed(1) + origin.head)
        corner, groups = (Int32(first) + origin.query, Int32(second) + origin.key), sweep.tile_columns // 16
        low, high = Int32(0), Int32(0)
        for group in cutlass.range(groups, unroll=2 if cutlass.const_expr(sweep.adds_dq) else groups):
            bits = self._group(corner, group * 16, sweep.by_keys) << (group & 3) * 8
            low, high = low | ptx.select(group < 4, bits, 0), high | ptx.select(group < 4, 0, bits)
        return [low, high]

    def _seed(self, word: int) -> Int32:
        return ptx.asm("ld.global.nc.b32 %0, [%1];", self.seed + word * 4, returns=[Int32])

    def _group(self, corner: tuple[Int32, Int32], column: Int32, by_keys: bool) -> Int32:
        """The eight scores in 16 columns. Bit 3 of the first one's query and key is clear."""
        (query, key), limit, bits = corner, Uint32((self.rate << 16) - 1), Int32(0)
        for odd in range(2):
            words = _philox(query + column + odd, key) if by_keys else _philox(query, key + column + odd)
            for row, further in itertools.product(range(2), repeat=2):
                word, half = (further, row) if by_keys else (row, further)
                draw = words[word] if half else words[word] << 16
                bits |= ptx.select(draw > limit, 1 << further * 4 + row * 2 + odd, 0)
        return bits
