"""The part of each fp32 scale that a tile of keys leaves out.

A code times its scale does not fit in 16 bits, and rounding it would put an error of 2^-9 in each term of a
score. So a tile holds each code times its scale's power of two, which is exact. The scale's *mantissa*, from
1 to 2, then multiplies the scores of its group of features in fp32, and the weights of that group's values.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.device import ptx

GROUPS, GROUP_WIDTH = 4, 128


def multiply_pairs(dtype: Any, a: Int32, b: Int32) -> Int32:
    """Of two words of 16-bit values. Ampere has no plain product in bf16, so this adds -0."""
    kind = "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"
    code = f"{{ .reg .b32 zeros; mov.b32 zeros, 0x80008000; fma.rn.{kind} %0, %1, %2, zeros; }}"
    return ptx.asm(code, a, b, returns=[Int32])


@dataclass(frozen=True)
class Mantissas:
    """A table in shared memory, with a column for each key of a step.

    It has a row for each group. If it is `chained`, three more have each group's mantissa over the next
    one's. Then one accumulator can sum all the groups, by Horner's rule. Such a table ends with a word for
    each of the four warps that fill it, which is 0 if all its mantissas are 1.
    """

    address: Int32
    columns: int
    chained: bool

    @property
    def size(self) -> int:
        return (GROUPS + (GROUPS - 1) * self.chained) * self.columns * 4 + 16 * self.chained

    def matter(self) -> Boolean:
        """For a warp, if it is `chained`. They do not where all the step's scales are powers of two."""
        return cute.arch.vote_any_sync(
            ptx.load("shared", self.address + self.size - 16 + (ptx.lane() & 3) * 4) != 0
        )

    def store(self, column: Int32, scales: Sequence[Int32], when: Boolean) -> None:
        rows = [(bits & 0x7FFFFF | 0x3F800000).bitcast(Float32) for bits in scales]
        if self.chained:
            any_set = cute.arch.vote_ballot_sync(functools.reduce(operator.or_, scales) & 0x7FFFFF != 0)
            ptx.store(
                "shared",
                self.address + self.size - 16 + (ptx.thread() >> 5) * 4,
                any_set,
                when=ptx.lane() == 0,
            )
            rows += [rows[i] * ptx.real("rcp.approx.ftz", rows[i + 1]) for i in range(GROUPS - 1)]
        for row, value in enumerate(rows):
            ptx.store("shared", self.address + column * 4 + row * self.columns * 4, value, when=when)

    def _pair(self, row: Any, first: int) -> Sequence[Float32]:
        """For the thread's two columns of the eight from `first`."""
        own = self.address + row * (self.columns * 4) + (ptx.lane() & 3) * 8
        return ptx.load("shared", own + first * 4, 2, Float32)

    def factors(self, group: Any) -> list[Float32]:
        """What `scale` takes once the scores have this group's products."""
        row = group + GROUPS if self.chained and group < GROUPS - 1 else group
        return [x for first in range(0, self.columns, 8) for x in self._pair(row, first)]

    @staticmethod
    def scale(scores: cute.Tensor, factors: list[Float32]) -> None:
        for i in range(cute.size(scores)):
            scores[i] = scores[i] * factors[i // 4 * 2 + i % 2]

    def weigh(self, weights: Sequence[Int32], group: Any, dtype: Any) -> list[Int32]:
        """The left operand for a group's values."""
        pairs = [ptx.pack(dtype, *self._pair(group, first)) for first in range(0, self.columns, 8)]
        return [multiply_pairs(dtype, word, pairs[i // 2]) for i, word in enumerate(weights)]
