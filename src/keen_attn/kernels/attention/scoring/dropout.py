"""Dropout's mask, which `docs/scores.md` defines. The torch backend draws the same one.

One draw of Philox-2x32 serves the queries `i` and `i + 8` with the keys `j` and `j + 8`. A thread has all
four of those scores, whether its rows are queries or keys.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from keen_attn.kernels.attention.scoring.evaluation import Coordinates
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling

_ROUNDS, _MULTIPLIER, _KEY_STEP = 7, 0xD256D193, 0x9E3779B9


def _philox(a: Int32, b: Int32) -> tuple[Int32, Int32]:
    # The compiler's own wide product takes two more instructions.
    multiply = f"{{ .reg .b64 x; mul.wide.u32 x, %2, {_MULTIPLIER}; mov.b64 {{ %0, %1 }}, x; }}"
    for number in range(_ROUNDS):
        low, high = ptx.asm(multiply, a, returns=[Int32] * 2)
        a, b = high ^ b ^ Int32(Uint32(number * _KEY_STEP % 2**32)), low
    return a, b


def bit_of(i: int, by_keys: bool) -> int:
    """Which bit of its word of `Dropout.kept` stands for score `i`."""
    group, further, row, odd = i // 8 % 4, i // 4 % 2, i // 2 % 2, i % 2
    word, half = (further, row) if by_keys else (row, further)
    return half * 16 + odd * 8 + group * 2 + word


@dataclass(frozen=True)
class Dropout:
    seed: Int64  # the address of two words
    rate: Int32  # from 1 to 2 ** 16

    @cute.jit
    def kept(self, origin: Coordinates, sweep: Constexpr[Tiling]) -> list[Int32]:
        """A bit for each of a thread's scores, 32 in a word.

        The warp-level five-product sweep draws them in a loop, which the assembler cannot move to where
        registers are scarce.
        """
        first, second = _philox(self._seed(0) + origin.batch, self._seed(1) + origin.head)
        corner, groups = (first + origin.query, second + origin.key), sweep.tile_columns // 16
        low, high = Int32(0), Int32(0)
        loops = cutlass.const_expr(sweep.adds_dq and sweep.family == "sm80")
        for group in cutlass.range(groups, unroll=2 if cutlass.const_expr(loops) else groups):
            bits = self._group(corner, group * 16, sweep) << (group & 3) * 2
            low, high = low | ptx.select(group < 4, bits, 0), high | ptx.select(group < 4, 0, bits)
        return [low, high]

    def _seed(self, word: int) -> Int32:
        return ptx.asm("ld.global.nc.b32 %0, [%1];", self.seed + word * 4, returns=[Int32])

    def _group(self, corner: tuple[Int32, Int32], column: Int32, sweep: Tiling) -> Int32:
        """The eight scores in 16 columns. Bit 3 of the first one's query and key is clear."""
        (query, key), bits = corner, Int32(0)
        for odd in range(2):
            own = (query + column + odd, key) if sweep.by_keys else (query, key + column + odd)
            for word, draws in enumerate(_philox(*own)):
                bits += self._keeps(draws, sweep) << odd * 8 + word
        return bits

    def _keeps(self, draws: Int32, sweep: Tiling) -> Int32:
        """For each half of a word: 1 if it is at least the rate, and otherwise 0."""
        if sweep.family == "sm90":  # which clamps both halves at once
            below, rate = (self.rate - 1) * 0x10001, ptx.least(self.rate, 0xFFFF) * 0x10001
            raised = ptx.asm("max.u16x2 %0, %1, %2;", draws, below, returns=[Int32])
            return ptx.asm("min.u16x2 %0, %1, %2;", raised, rate, returns=[Int32]) - below
        limit = Uint32((self.rate << 16) - 1)
        return ptx.select(Uint32(draws << 16) > limit, 1, 0) | ptx.select(Uint32(draws) > limit, 0x10000, 0)
