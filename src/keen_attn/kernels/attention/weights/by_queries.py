"""The rows of softmax's backward by queries, which measure each row's leak and remainder."""

import operator
from dataclasses import dataclass, field
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.attention.weights.row_registers import across_row, any_set, by_rows, half_of, pair
from keen_attn.kernels.attention.weights.row_stats import centred, gained
from keen_attn.kernels.attention.weights.terms import Terms
from keen_attn.kernels.attention.weights.weighting import Pending, RowState, TileWeights
from keen_attn.kernels.device import pairs, ptx


@dataclass(frozen=True)
class QueryRows(RowState, TileWeights):
    """The rows of a backward by queries, which read their statistics in their first step."""

    softmax: Terms
    offsets: cute.Tensor = field(default_factory=pair)
    shifts: cute.Tensor = field(default_factory=pair)
    deltas: cute.Tensor = field(default_factory=pair)
    leak: cute.Tensor = field(default_factory=pair)  # the thread's sum of the scores' rounded gradients

    adjusts_together = False

    def begin(self, place: Any) -> None:
        raise NotImplementedError

    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        ptx.choose(place.first, lambda: self.begin(place))
        return self

    def needs_adjusting(self, place: Any) -> Boolean | None:
        return any_set([self.shifts[half] for half in range(2)])

    def adjust(self, place: Any, scores: cute.Tensor, pending: Pending | None) -> None:
        by_rows(operator.sub, scores, [self.shifts[half] for half in range(2)])

    def shifted(self, score: Float32, i: int) -> Float32:
        return score - self.shifts[half_of(i)]

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        return self.softmax.probability(score, self.offsets[half_of(i)])

    def read_stats(self, half: int, head: Int32, row: Int32) -> None:
        self.offsets[half], self.shifts[half] = ptx.load(
            "global", self.softmax.stats.at(head, row), 2, Float32
        )

    def tally(self, word: Int32, dtype: Any, i: int) -> None:
        low, high = ptx.unpack(dtype, word)
        self.leak[half_of(i)] = self.leak[half_of(i)] + (low + high)


@dataclass(frozen=True)
class Queries(QueryRows):
    remainder: cute.Tensor = field(default_factory=pair)  # as `leak`, before they were rounded
    gain: cute.Tensor = field(default_factory=pair)
    # Where scores are bent, the mean key is weighted by their slopes too. These are the sums of those
    # gradients before they are rounded, of those weights, and if slopes may be negative, of their sizes.
    bent: tuple[cute.Tensor, ...] = ()

    needs_mean = True

    @classmethod
    def of(cls, softmax: Terms) -> "Queries":
        modifier = softmax.extras.modifier
        count = 3 - modifier.only_caps if modifier is not None and modifier.bends else 0
        return cls(softmax, bent=tuple(pair() for _ in range(count)))

    @property
    def own_gain(self) -> Float32 | None:
        return self.gain[0] if self.softmax.lift else None

    def begin(self, place: Place) -> None:
        for half, (head, row, exists) in enumerate(place.queries()):
            row = ptx.select(exists, row, 0)
            self.read_stats(half, head, row)
            if not place.sweep.finds_deltas:
                self.deltas[half] = ptx.load("global", self.softmax.deltas.at(head, row), 1, Float32)
            self.remainder[half] = self.leak[half] = Float32(0.0)
            for sums in self.bent:
                sums[half] = Float32(0.0)
        if self.softmax.lift:
            self.gain[0] = self.softmax.gain_in(place)
        if place.sweep.finds_deltas:
            self.save_deltas(place)

    def save_deltas(self, place: Any) -> None:
        for half, (delta, (head, row, exists)) in enumerate(
            zip(place.find_deltas(), place.queries(), strict=True)
        ):
            self.deltas[half] = gained(delta, self.own_gain)
            address = self.softmax.deltas.at(head, row)
            ptx.store("global", address, self.deltas[half], when=exists & (ptx.lane() & 3 == 0))
        cute.arch.sync_warp()

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        gradient = slope * centred(weight_gradient, self.own_gain, self.deltas[half_of(i)])
        self.remainder[half_of(i)] = self.remainder[half_of(i)] + self.counted(gradient, i)
        return gradient

    def counted(self, gradient: Any, i: int) -> Float32:
        return pairs.total(gradient)

    def bend(self, weight: Float32, slope: Float32, i: int) -> Float32:
        weight *= slope
        for sums, term in zip(self.bent[1:], (weight, ptx.real("abs", weight)), strict=False):
            sums[half_of(i)] = sums[half_of(i)] + term
        return weight

    def count(self, gradient: Float32, i: int) -> None:
        self.bent[0][half_of(i)] = self.bent[0][half_of(i)] + gradient

    def leaks(self, place: Place) -> list[tuple[Float32, Float32]]:
        return [(self.row_leak(half), Float32(0.0)) for half in range(2)]

    def row_leak(self, half: int) -> Float32:
        """Bent gradients need not sum to 0. Then it is the remainder, and what rounding added to them.

        Slopes of both signs may leave no mean key to take the latter out along, and then it shrinks to 0.
        """
        leak = across_row(operator.add, self.leak[half])
        if not self.bent:
            return leak
        remainder, exact, *sums = (across_row(operator.add, x[half]) for x in (self.remainder, *self.bent))
        weights, sizes = sums[0], sums[-1]
        unit = ptx.real("rcp.approx.ftz", ptx.larger(sizes, 2.0**-100))
        return remainder + (leak - exact) * unit * (weights * unit * 2.0**self.softmax.lift)

    def unexpected(self, place: Place, half: int, total: Float32) -> Float32:
        """Without the lift."""
        if self.softmax.extras.sinks is not None or self.softmax.extras.dlse is not None:
            head, row, exists = place.queries()[half]
            total = self.softmax.unexpected(total, head, ptx.select(exists, row, 0))
        return self.softmax.unlifted(total)

    def correct(self, place: Place, dq: cute.Tensor, mean_key: cute.Tensor) -> None:
        """Take each row's leak out along the mean key."""
        leaks = [self.unexpected(place, half, leak) for half, (leak, _) in enumerate(self.leaks(place))]
        for i in range(cute.size(dq)):
            dq[i] = dq[i] - leaks[half_of(i)] * mean_key[i]
        self.save_remainders(place)

    def save_remainders(self, place: Place) -> None:
        for half, (head, row, exists) in enumerate(place.queries()):
            remainder = self.unexpected(place, half, across_row(operator.add, self.remainder[half]))
            address = self.softmax.deltas.at(head, row) + 4
            ptx.store("global", address, remainder, when=exists & (ptx.lane() & 3 == 0))
