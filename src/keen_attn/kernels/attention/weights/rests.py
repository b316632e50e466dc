"""What rounding took off a softmax output. With it, a backward finds `dout . out` to seven more bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.device import ptx


@dataclass(frozen=True)
class Rests:
    """`[rows, heads, width]` bytes: the last bit that each rounded value has, and the seven after it.

    A width is rounded up to 64. Within those, each of four lanes has 16 bytes: the two features that an
    accumulator gives it of every eight. So a word belongs to 16 features.
    """

    address: Int64
    heads: Int32
    width: Int32
    dtype: Constexpr[Any]

    @staticmethod
    def of(address: Int64, heads: Int32, value_dim: Any, dtype: Any) -> "Rests":
        return Rests(address, heads, (Int32(value_dim) + 63) & -64, dtype)

    @property
    def _shift(self) -> int:
        """It moves those eight bits to the top of a word."""
        return 15 if self.dtype is cutlass.BFloat16 else 18

    def _at(self, row: Int32, head: Int32, lane: Int32) -> Int64:
        return self.address + (ptx.wide(row, self.heads) + head) * self.width + lane * 16

    def save(self, row: Int32, head: Int32, when: Boolean, first_feature: Any, values: list[Float32]) -> None:
        """`values` are the thread's share of a row of an accumulator."""
        address = self._at(row, head, ptx.lane() & 3) + first_feature
        room = ptx.select(when, self.width - first_feature, 0)
        tops = [value.bitcast(Int32) * (1 << self._shift) + (1 << 23) for value in values]
        halves = [_pick(tops[i], tops[i + 1], 0x7373) for i in range(0, len(tops), 2)]
        words = [_pick(halves[i], halves[i + 1], 0x5410) for i in range(0, len(halves), 2)]
        words += [Int32(0)] * (-len(words) % 4)
        for first in range(0, len(words), 4):
            ptx.store("global", address + first * 16, *words[first : first + 4], when=first * 16 < room)

    def load(self, row: Int32, head: Int32, first_feature: Any, count: int, lane: Int32) -> list[Int32]:
        """That lane's words of `count` features, and of any more up to a multiple of 64."""
        address, code = (
            self._at(row, head, lane) + first_feature,
            "ld.global.v4.b32 { %0, %1, %2, %3 }, [%4];",
        )
        fours = (
            ptx.asm(code, address + first, returns=[Int32] * 4, when=first_feature + first < self.width)
            for first in range(0, count, 64)
        )
        return [word for four in fours for word in four]

    def load_in_fours(self, row: Int32, head: Int32, count: int) -> list[Int32]:
        """The words of a thread that has four neighbouring features of every 16."""
        sides = (self.load(row, head, 0, count, (ptx.lane() & 1) * 2 + i) for i in range(2))
        selector = ptx.select(ptx.lane() & 2 == 0, 0x5410, 0x7632)
        return [_pick(low, high, selector) for low, high in zip(*sides, strict=True)]

    def decode(self, word: Int32, rounded: Sequence[Float32]) -> list[Float32]:
        """The exact value is the nearest to the rounded one with those bits. Beside 0 that may be NaN."""
        rests = []
        for byte, value in enumerate(rounded):
            bits, saved = value.bitcast(Int32), _pick(word, Int32(0), byte << 12 | 0x444)
            rest = (bits + ((saved - (bits << self._shift)) >> self._shift)).bitcast(Float32) - value
            rests.append(ptx.select(value == 0, 0.0, rest, Float32))
        return rests


def _pick(low: Int32, high: Int32, selector: Any) -> Int32:
    """Four of their eight bytes."""
    return ptx.asm("prmt.b32 %0, %1, %2, %3;", low, high, Int32(selector), returns=[Int32])


def scale_rows(acc: cute.Tensor, scales: list[Float32]) -> list[list[Float32]]:
    """Scale an accumulator in place, and return the thread's share of each of its two rows."""
    for i in range(cute.size(acc)):
        acc[i] = acc[i] * scales[i // 2 % 2]
    return [[acc[i] for i in range(cute.size(acc)) if i // 2 % 2 == half] for half in range(2)]
