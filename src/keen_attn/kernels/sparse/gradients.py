"""Softmax for sparse MLA's backward, with the corrections that `docs/numerics.md` describes.

It sweeps by queries, so a row's *leak* is known before its `dq` is written: the sum of its rounded gradients,
less what a sink and the gradient of `lse` should make that. The leak is taken out along the mean key. Keys
are values, so that is the output, but for the features that only keys have: the sweep sums those.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float16, Float32, Int32, Int64

from keen_attn.kernels.attention.weights.by_queries import QueryRows
from keen_attn.kernels.attention.weights.row_registers import across_row, half_of, pair
from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import read_row
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.sparse.softmax import Normalisers, sigmoid, write_features

# The gradient of `lse` rides on the weights, so a sink may lower those only this far below it, in octaves.
_DEEPEST = 60.0


class _Row(NamedTuple):
    idle: Boolean  # if it has no keys. It may then be a spare one, whose incoming gradients are NaN
    offset: Float32
    shift: Float32
    lead: Float32
    dlse: Float32
    drop: Float32  # by how many octaves the sink lowers the weights


@dataclass(frozen=True)
class Backward:
    """Weights are lifted by a power of two, so that the gradients of scores can take the scale in fp16.

    In fp16 each query has a further power, its *gain*, which keeps small gradients normal numbers.
    """

    normalisers: Normalisers  # whose `lse` is the gradient of that
    out: GlobalTensor
    dq: GlobalTensor
    pulls: Int64  # fp32 `[rows, heads]`, each row's share of the gradient of its sink; or 0
    lift_log2: Float32
    gains: Int64  # fp32 `[rows]`, as exponents of 2; only in fp16

    def follow(self) -> "SparseGradients":
        return SparseGradients(self.normalisers.softmax, given=self)

    def _gain(self, query: Int32) -> Float32:
        return ptx.load("global", self.gains + ptx.wide(query, 4), 1, Float32)

    def lift(self, query: Int32) -> Float32:
        """With the gain, as an exponent of 2."""
        return self.lift_log2 + self._gain(query) if self.dq.dtype is Float16 else self.lift_log2

    def inverse_gain(self, query: Int32) -> Float32 | None:
        """The factor for a query's terms of `dkv`, whose sums have only the lift."""
        return ptx.exp2(-self._gain(query)) if self.dq.dtype is Float16 else None

    def row(self, query: Int32, head: Int32, exists: Boolean) -> _Row:
        normalisers = self.normalisers
        offset, shift = ptx.load("global", normalisers.softmax.stats.at(head, query), 2, Float32)
        address, code = normalisers.lse + normalisers.offset(query, head), "ld.global.nc.f32 %0, [%1];"
        dlse = ptx.asm(code, address, returns=[Float32], when=normalisers.lse != 0)
        lead = normalisers.lead(head, offset, shift)
        drop = ptx.larger(-lead, 0.0) + ptx.real("lg2.approx", 1.0 + ptx.exp2(-ptx.real("abs", lead)))
        deepest = ptx.real(
            "min", ptx.larger(_DEEPEST - ptx.real("lg2.approx", ptx.real("abs", dlse)), 0.0), 126.0
        )
        drop = ptx.select((dlse != 0) & (drop > deepest), deepest, drop, Float32)
        return _Row(~exists | (shift == NO_MAX), offset, shift, lead, dlse, drop)

    def write(self, place: Any, acc: cute.Tensor, first_feature: Any, leaks: list[Float32]) -> None:
        """The values' features of `dq`, given the first `SparseGradients.corrections`."""
        work, heads = place.heads()
        width = min(cute.size(acc) * 2, 128)
        for half, (head, _) in enumerate(heads):
            for first in range(0, cute.size(acc) * 2, width):
                address = self.out.at(work.query, head, first_feature + first + (ptx.lane() & 3) * 8)
                for group, word in enumerate(read_row(address, width)):
                    for i, value in enumerate(
                        ptx.unpack(self.out.dtype, word), first // 2 + group * 4 + half * 2
                    ):
                        acc[i] = acc[i] - leaks[half] * value
        self._write(place, acc, first_feature)

    def write_last(
        self, place: Any, acc: cute.Tensor, means: cute.Tensor, first_feature: Any, leaks: list[Float32]
    ) -> None:
        """The others, given the sums of weights times keys, and the second corrections."""
        for i in range(cute.size(acc)):
            acc[i] = acc[i] - leaks[half_of(i)] * means[i]
        self._write(place, acc, first_feature)

    def _write(self, place: Any, acc: cute.Tensor, first_feature: Any) -> None:
        work, heads = place.heads()
        factor = ptx.exp2(-self.lift(work.query))
        for half, (head, exists) in enumerate(heads):
            write_features(self.dq, work.query, head, exists, first_feature, acc, half, factor)


@dataclass(frozen=True)
class SparseGradients(QueryRows):
    given: Backward = field(kw_only=True)
    biases: cute.Tensor = field(default_factory=pair)  # also added to each weight's gradient, times the scale
    inverse_gain: cute.Tensor = field(default_factory=pair)  # the query's, in fp16

    def begin(self, place: Any) -> None:
        (work, heads), given, normalisers = place.heads(), self.given, self.given.normalisers
        scale, lift = normalisers.softmax.scale, given.lift(work.query)
        if (inverse_gain := given.inverse_gain(work.query)) is not None:
            self.inverse_gain[0] = inverse_gain
        # Both rows' loads come before any store, so that they start together.
        deltas = [
            ptx.load("global", normalisers.softmax.deltas.at(x, work.query), 2, Float32) for x, _ in heads
        ]
        rows = [given.row(work.query, *head) for head in heads]
        for half, ((head, exists), (delta, rest), row) in enumerate(zip(heads, deltas, rows, strict=True)):
            lost = (delta + rest) * sigmoid(-row.lead)
            bias = ptx.select(row.dlse != 0, row.dlse * ptx.exp2(row.drop), 0.0, Float32) - rest
            expected = (lost + row.dlse) * (scale * ptx.exp2(lift))
            self.offsets[half] = ptx.select(row.idle, math.inf, row.offset + row.drop - lift, Float32)
            self.shifts[half], self.deltas[half], self.biases[half], self.leak[half], pull = (
                ptx.select(row.idle, 0.0, x, Float32)
                for x in (row.shift, delta, bias * scale, expected * -0.25, -lost)
            )
            saves = exists & (given.pulls != 0) & (ptx.lane() & 3 == 0)
            ptx.store("global", given.pulls + normalisers.offset(work.query, head), pull, when=saves)

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        centred, scale = weight_gradient - self.deltas[half_of(i)], self.softmax.scale
        return slope * ptx.real("fma.rn", centred, scale, self.biases[half_of(i)])

    def corrections(self, place: Any) -> tuple[list[Float32], list[Float32]]:
        """Each row's leak over the factor that the mean key has in the output, and in the sweep's sums."""
        (work, heads), of_out, of_sums = place.heads(), [], []
        lift = self.given.lift(work.query)
        for half, row in enumerate([self.given.row(work.query, *head) for head in heads]):
            leak = across_row(operator.add, self.leak[half])
            in_out, in_sums = leak * (1.0 + ptx.exp2(-row.lead)), leak * ptx.exp2(row.drop - lift)
            of_out.append(ptx.select(~row.idle & (row.lead > -_DEEPEST), in_out, 0.0, Float32))
            of_sums.append(ptx.select(~row.idle & (row.drop < _DEEPEST), in_sums, 0.0, Float32))
        return of_out, of_sums
