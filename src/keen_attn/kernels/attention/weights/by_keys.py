"""The rows of softmax's backward by keys, which read the statistics of the queries in their columns."""

from dataclasses import dataclass, field, replace
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32

from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.attention.weights.row_registers import any_set
from keen_attn.kernels.attention.weights.row_stats import centred, row_stat_of
from keen_attn.kernels.attention.weights.terms import Terms
from keen_attn.kernels.attention.weights.weighting import Pending, RowState, TileWeights
from keen_attn.kernels.device import pairs


@dataclass(frozen=True)
class Keys(RowState):
    softmax: Terms

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        return KeysTile(self.softmax, place, {}, self.softmax.gain_in(place) if scores is None else None)

    def needs_adjusting(self, place: Place) -> Boolean | None:
        return None if self.softmax.is_capped else any_set(place.spread_row_stats(0, 1))

    def adjust(self, place: Place, scores: cute.Tensor, pending: Pending | None) -> None:
        for first in range(0, cute.size(scores), 8):
            shifts = place.row_stats(0, 1, first // 8)
            for i in range(first, first + 8):
                scores[i] = scores[i] - shifts[row_stat_of(i)]

    def value_scales(self, place: Place) -> list[Float32]:
        return [Float32(2.0**-self.softmax.lift)] * 2


@dataclass(frozen=True)
class KeysTile(TileWeights):
    softmax: Terms
    place: Place
    loaded: dict[tuple[int, ...], tuple[Float32, ...]]
    gain: Float32 | None
    first_group: int = field(default=0, kw_only=True)  # of 16 columns

    def from_column(self, first: int) -> TileWeights:
        return replace(self, first_group=first // 16)

    def row_stat(self, index: int, which: int, i: int) -> Float32:
        """One load serves eight scores."""
        if (key := (index, which, self.first_group + i // 8)) not in self.loaded:
            self.loaded[key] = self.place.row_stats(*key)
        return self.loaded[key][row_stat_of(i)]

    def shifted(self, score: Float32, i: int) -> Float32:
        return score - self.row_stat(0, 1, i)

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        offset: Any = self.row_stat(0, 0, i)
        if isinstance(score, pairs.Pair):
            offset = pairs.Pair(offset, self.row_stat(0, 0, i + 1))
        return self.softmax.probability(score, offset)

    def read_deltas(self, count: int) -> None:
        for i in range(0, count, 8):
            self.row_stat(1, 0, i)

    def subtract_delta(self, weight_gradients: cute.Tensor) -> None:
        for i in range(cute.size(weight_gradients)):
            # Adding the remainder to the delta first would round it away.
            weight_gradients[i] = self.centred(weight_gradients[i], i) - self.row_stat(1, 1, i)

    def centred(self, weight_gradient: Float32, i: int) -> Float32:
        return centred(weight_gradient, self.gain, self.row_stat(1, 0, i))

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        return slope * weight_gradient
