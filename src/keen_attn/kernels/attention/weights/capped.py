"""The anchored backward under a soft cap.

It is the gradients `Z` before the cap's slope `s` that sum to 0, while the products take the rounded `Z * s`.
So the forward saves a *row slope* `r` in the place of the shift, and the backward sums each row's *drift*
`Z * (s - r)` in fp32. The leak less the drift is the rounding, plus `r` times the sum of `Z`.

In a peaked row `r` is the anchor's slope, so the leak still stands for the anchor's gradient. Elsewhere it is
the mean slope, by which an error in the delta is multiplied on its way into `dq`.

Slopes follow from the capped scores, so nothing is modified late. They err by up to 1e-6, and a head in which
that could show is redone.
"""

import operator
from dataclasses import dataclass, field, replace
from typing import cast

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.attention.weights.anchored import (
    PEAKED,
    Anchored,
    AnchoredForward,
    AnchoredForwardTile,
    AnchoredKeys,
    AnchoredKeysTile,
    AnchoredQueries,
)
from keen_attn.kernels.attention.weights.forward import Normaliser
from keen_attn.kernels.attention.weights.place import HopperPlace, Place
from keen_attn.kernels.attention.weights.row_registers import across_row, half_of, pair
from keen_attn.kernels.attention.weights.row_stats import NO_MAX, RowStats, centred
from keen_attn.kernels.attention.weights.weighting import RowState, TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling

LEAST_SLOPE = 2.0**-7  # of a row in a head that stands


@dataclass(frozen=True)
class Capped(Anchored):
    centered_deltas: RowStats  # whose remainders start as 0, and are free unless the head is redone

    @staticmethod
    def of(anchored: Anchored, centered_deltas: RowStats) -> "Capped":
        assert anchored.extras.modifier is not None
        extras = replace(anchored.extras, modifier=replace(anchored.extras.modifier, backward=False))
        return Capped(**vars(replace(anchored, extras=extras)), centered_deltas=centered_deltas)

    def drift_at(self, head: Int32, row: Int32) -> Int64:
        return self.centered_deltas.at(head, row) + 4

    def drift(self, head: Int32, row: Int32) -> Float32:
        return ptx.load("global", self.drift_at(head, row), 1, Float32)

    def unexpected(self, total: Float32, head: Int32, row: Int32) -> Float32:
        return total - self.drift(head, row)

    def row_slope(self, head: Int32, row: Int32) -> Float32:
        """It is 1 for a row that sees no key."""
        slope = ptx.load("global", self.stats.at(head, row) + 4, 1, Float32)
        return ptx.select(slope == NO_MAX, 1.0, slope, Float32)

    def rows(self, sweep: Tiling) -> RowState:
        if sweep.by_keys:
            return _Keys(self) if sweep.differentiates else super().rows(sweep)
        if sweep.differentiates:
            return _Queries(self)
        return _Forward(self, pair(), pair(), pair(Int32), pair())


def _slope(tanh: Float32) -> Float32:
    """It is 0 for a hidden score."""
    return ptx.real("fma.rn.sat", -tanh, tanh, 1.0)


@dataclass(frozen=True)
class _Forward(AnchoredForward):
    slopes: cute.Tensor  # the thread's sum of weights times slopes

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        return _ForwardTile(**vars(super().open(place, scores)), slopes=[Float32(0.0)] * 2)

    def save_row(
        self, place: Place, half: int, head: Int32, row: Int32, found: Normaliser, when: Boolean
    ) -> None:
        mean = across_row(operator.add, self.slopes[half]) * ptx.real("rcp.approx.ftz", found.total)
        slope = ptx.select(found.log_total < PEAKED, _slope(self.row_max[half]), mean, Float32)
        marked = ptx.select(found.shift == NO_MAX, NO_MAX, slope, Float32)
        super().save_row(place, half, head, row, found._replace(shift=marked), when)


@dataclass(frozen=True)
class _ForwardTile(AnchoredForwardTile):
    rows: _Forward
    slopes: list[Float32]

    takes_pairs = False

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        weight = self.exponential(score, i)
        self.slopes[half_of(i)] = ptx.real("fma.rn", weight, _slope(score), self.slopes[half_of(i)])
        return weight, weight

    def close(self) -> None:
        super().close()
        for half in range(2):
            before = ptx.select(self.first, 0.0, self.rows.slopes[half], Float32)
            self.rows.slopes[half] = before * self.step_scale.decays[half] + self.slopes[half]


@dataclass(frozen=True)
class _Keys(AnchoredKeys):
    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        return _KeysTile(**vars(super().open(place, scores)), slopes={}, terms={}, drifts=[])


@dataclass(frozen=True)
class _KeysTile(AnchoredKeysTile):
    softmax: Capped
    slopes: dict[int, Float32]
    terms: dict[int, tuple[Float32, Float32]]  # each score's gradient, before and after the slope
    drifts: list[Float32]  # of the thread's two keys, for each of its queries

    takes_pairs = False

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        self.slopes[i] = _slope(score)
        return super().weigh(score, i)

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        unbent = slope * weight_gradient
        self.terms[i] = unbent, unbent * self.slopes[i]
        if half_of(i) and self.place.sweep.adds_dq:
            before, after = map(operator.add, self.terms[i - 2], self.terms[i])
            self.drifts.append(ptx.real("fma.rn", -self.row_stat(0, 1, i), before, after))
        return self.terms[i][1]

    def close(self) -> None:
        """Sum over the warp's keys. Each round of shuffles halves the queries that a lane has."""
        lane, sums = ptx.lane(), self.drifts
        for distance in (4, 8, 16):
            upper = lane & distance != 0
            sums = [
                ptx.select(upper, high, low, Float32)
                + cute.arch.shuffle_sync_bfly(ptx.select(upper, low, high, Float32), distance)
                for low, high in zip(sums[::2], sums[1::2], strict=True)
            ]
        origin, sequence = self.place.origin(), cast(HopperPlace, self.place).item().sequence
        query = origin.query + (lane & 24) + (lane >> 2 & 1)
        address = self.softmax.drift_at(origin.head, sequence.q_start + query)
        for i, total in enumerate(sums):
            ptx.asm(
                "red.global.add.f32 [%0], %1;", address + i * 256, total, when=query + i * 32 < sequence.len_q
            )


@dataclass(frozen=True)
class _Queries(AnchoredQueries):
    """Its `shifts` are the row slopes."""

    softmax: Capped
    drifts: cute.Tensor = field(default_factory=pair)

    def needs_adjusting(self, place: Place) -> None:
        return None

    def begin(self, place: Place) -> None:
        super().begin(place)
        self.drifts.fill(0)

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        """The weights go into no product, so a score stands for its slope until its gradient is found."""
        return score, score

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        half, weight = half_of(i), super().weigh(slope, i)[0]
        unbent, bend = weight * centred(weight_gradient, self.own_gain, self.deltas[half]), _slope(slope)
        self.drifts[half] = ptx.real("fma.rn", unbent, bend - self.shifts[half], self.drifts[half])
        self.remainder[half] = self.remainder[half] + self.counted(unbent * bend, i)
        return unbent * bend

    def leaks(self, place: Place) -> list[tuple[Float32, Float32]]:
        for half, (head, row, exists) in enumerate(place.queries()):
            drift = across_row(operator.add, self.drifts[half])
            ptx.store("global", self.softmax.drift_at(head, row), drift, when=exists & (ptx.lane() & 3 == 0))
        return super().leaks(place)
