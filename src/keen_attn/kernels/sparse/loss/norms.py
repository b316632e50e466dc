"""What normalises a softmax: its row's maximum, and the log to base 2 of its sum as measured from there."""

import functools
import operator
from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.attention.weights.row_registers import across_row, half_of, pair
from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.device import ptx

Norm = tuple[Float32, Float32]


def weight(score: Float32, norm: Norm, factor: Float32) -> Float32:
    """Scaling a large score first would round away its difference from the maximum."""
    return ptx.exp2((score - norm[0]) * factor - norm[1])


@dataclass(frozen=True)
class Norms:
    """fp32 `[queries, 2, softmaxes]`."""

    address: Int64
    softmaxes: Int32

    def _places(self, query: Int32, softmax: Int32) -> list[Int64]:
        return [self.address + (ptx.wide(query * 2 + i, self.softmaxes) + softmax) * 4 for i in range(2)]

    def load(self, query: Int32, softmax: Int32) -> Norm:
        row_max, log_total = (ptx.load("global", at, 1, Float32) for at in self._places(query, softmax))
        return row_max, log_total

    def store(self, query: Int32, softmax: Int32, norm: Norm, when: Boolean) -> None:
        for at, value in zip(self._places(query, softmax), norm, strict=True):
            ptx.store("global", at, value, when=when)


class RunningNorms:
    """Of a thread's two rows. Until the end, each thread has its own maximum."""

    def __init__(self, factor: Float32) -> None:
        self.factor, self.row_maxes, self.totals = factor, pair(), pair()
        self.row_maxes.fill(NO_MAX)

    def _from(self, row_max: Float32, score: Float32) -> Float32:
        return ptx.exp2((score - row_max) * self.factor)

    def add(self, scores: list[Float32]) -> None:
        """A tile, in which hidden scores are -inf."""
        for half in range(2):
            own, before = [x for i, x in enumerate(scores) if half_of(i) == half], self.row_maxes[half]
            row_max = functools.reduce(ptx.larger, own, before)
            added = ptx.add_in_pairs([self._from(row_max, x) for x in own])
            self.totals[half] = self.totals[half] * self._from(row_max, before) + added
            self.row_maxes[half] = row_max

    def finish(self, half: int) -> Norm:
        row_max = across_row(ptx.larger, self.row_maxes[half])
        share = self.totals[half] * self._from(row_max, self.row_maxes[half])
        return row_max, ptx.real("lg2.approx", across_row(operator.add, share))
