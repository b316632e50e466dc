"""Softmax for sparse MLA's forward, which has a sink and returns its log-sum-exp (LSE). Rows are heads.

A `place` has `first`, and `heads()`, which gives the `Work` and for each of the thread's two rows its head
and whether that exists.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.weights.forward import Forward, ForwardTile
from keen_attn.kernels.attention.weights.rests import Rests, scale_rows
from keen_attn.kernels.attention.weights.row_registers import across_row, half_of, pair
from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.attention.weights.weighting import TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import write_row
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.sparse.key_sums import KeySums
from keen_attn.kernels.sparse.selection import Selection

_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Normalisers:
    """A row's weights are as in dense attention, times the share that its sink leaves to the keys."""

    softmax: Softmax  # whose `stats` have no lift, and an address of 0 if they are not saved
    lse: Int64  # fp32 `[rows, heads]`, or 0
    sinks: Int64  # fp32 `[heads]`, or 0
    heads: Int32

    def offset(self, row: Int32, head: Int32) -> Int64:
        return (ptx.wide(row, self.heads) + head) * 4

    def lead(self, head: Int32, offset: Float32, shift: Float32) -> Float32:
        """The log to base 2 of the keys' share over the sink's."""
        code = "ld.global.nc.f32 %0, [%1];"
        sink = ptx.asm(code, self.sinks + ptx.wide(head, 4), returns=[Float32], when=self.sinks != 0)
        lead = (shift * self.softmax.factor - sink * _LOG2_E) + offset
        return ptx.select(self.sinks != 0, lead, math.inf, Float32)

    def close(self, row: Int32, head: Int32, offset: Float32, shift: Float32, saves: Boolean) -> Float32:
        """Save what is wanted of a row, and return the keys' share."""
        stats, empty = self.softmax.stats, shift == NO_MAX
        lse = ptx.select(empty, -math.inf, shift * self.softmax.scale + offset / _LOG2_E, Float32)
        ptx.store("global", self.lse + self.offset(row, head), lse, when=saves & (self.lse != 0))
        ptx.store("global", stats.at(head, row), offset, shift, when=saves & (stats.address != 0))
        return ptx.select(empty, 0.0, sigmoid(self.lead(head, offset, shift)), Float32)


def sigmoid(exponent: Float32) -> Float32:
    """Of an exponent of 2."""
    return ptx.real("rcp.approx.ftz", 1.0 + ptx.exp2(-exponent))


@dataclass(frozen=True)
class Attending:
    """Where a forward's results go."""

    out: GlobalTensor
    normalisers: Normalisers
    rests: Rests | None  # if it saves for a backward

    def follow(self) -> "SparseForward":
        if self.rests is None:
            return SparseForward(self.normalisers.softmax, pair(), pair(), self.normalisers)
        return _SavingForward(self.normalisers.softmax, pair(), pair(), self.normalisers, pair())

    def write(self, place: Any, acc: cute.Tensor, first_feature: Any, factors: list[Float32]) -> None:
        work, heads = place.heads()
        self.write_rows([(work.row, *head) for head in heads], acc, first_feature, factors)

    def write_rows(self, rows: Any, acc: cute.Tensor, first_feature: Any, factors: list[Float32]) -> None:
        """`rows` has, for one or both of the thread's: the row of the results, the head, and if it exists."""
        if self.rests is not None:
            for values, (row, head, exists) in zip(scale_rows(acc, factors), rows, strict=False):
                self.rests.save(row, head, exists, first_feature, values)
            factors = [Float32(1.0)] * 2
        for half, (row, head, exists) in enumerate(rows):
            write_features(self.out, row, head, exists, first_feature, acc, half, factors[half])


def write_features(
    x: GlobalTensor,
    row: Int32,
    head: Int32,
    exists: Boolean,
    first: Any,
    acc: Any,
    half: int,
    factor: Float32,
) -> None:
    address = x.at(row, head, first + (ptx.lane() & 3) * 8)
    write_row(address, ptx.select(exists, cute.size(acc) * 2, 0), x.dtype, acc, half, factor)


@dataclass(frozen=True)
class SparseForward(Forward):
    normalisers: Normalisers

    def value_scales(self, place: Any, saves: Boolean | None = None) -> list[Float32]:
        """Of several warps with the same rows, one `saves` their normalisers."""
        (work, heads), scales = place.heads(), []
        for half, (head, exists) in enumerate(heads):
            found = self.normaliser(half)
            when = (exists if saves is None else exists & saves) & (ptx.lane() & 3 == 0)
            share = self.normalisers.close(work.row, head, found.offset, found.shift, when)
            scales.append(share * ptx.real("rcp.approx.ftz", self.divisor(half, found.total)))
        return scales

    def divisor(self, half: int, total: Float32) -> Float32:
        return total


@dataclass(frozen=True)
class _SavingForward(SparseForward):
    """The output is a true mean of the values, as the deltas need, and `lse` keeps the exact sum."""

    rounded: cute.Tensor  # the total of this thread's weights once they are rounded

    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        moved, step_scale = self.measure(place, scores, [])
        return _SavingTile(self, place.first, moved, step_scale, [Float32(0.0)] * 2, [Float32(0.0)] * 2)

    def divisor(self, half: int, total: Float32) -> Float32:
        rounded = across_row(operator.add, self.rounded[half])
        return ptx.select(rounded == 0, total, rounded, Float32)


@dataclass(frozen=True)
class _SavingTile(ForwardTile):
    rows: _SavingForward
    rounded: list[Float32]

    def tally(self, word: Int32, dtype: Any, i: int) -> None:
        low, high = ptx.unpack(dtype, word)
        self.rounded[half_of(i)] += low + high

    def close(self) -> None:
        super().close()
        for half in range(2):
            before = ptx.select(self.first, 0.0, self.rows.rounded[half], Float32)
            self.rows.rounded[half] = before * self.step_scale.decays[half] + self.rounded[half]


@dataclass(frozen=True)
class SparseCall:
    """The arguments of a sweep, in either pass and either family."""

    selection: Selection
    kv: Any  # a `GlobalTensor`, or `Caches`
    rows: tuple[GlobalTensor, ...]  # `q`, and for the backward `dout`
    given: Any  # `Attending` or `Backward`
    sums: KeySums | None
    spec: Constexpr[Any]
    chains: Constexpr[bool] = False  # whether it may start before the kernel that it follows has ended
