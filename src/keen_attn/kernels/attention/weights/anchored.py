"""Softmax as a weighting for the anchored backward, `precision="high"` in `docs/numerics.md`.

The forward sums the normaliser from the rounded weights. It saves what rounding took off the output, and each
query's *anchor*, the key of its row maximum. The backward gives a peaked row's anchor no gradient, and sums
each row's rounded gradients. That sum should be 0, and `leaks` puts it right. A second sum with mixed signs,
the *probe*, tells it how large those gradients are.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.attention.weights.by_keys import Keys, KeysTile
from keen_attn.kernels.attention.weights.by_queries import Queries
from keen_attn.kernels.attention.weights.forward import Normaliser, RoundedForward, RoundedTile
from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.attention.weights.rests import Rests, scale_rows
from keen_attn.kernels.attention.weights.row_registers import across_row, half_of, pair
from keen_attn.kernels.attention.weights.row_stats import row_stat_of, ungained
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.attention.weights.weighting import RowState, TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling

PEAKED = math.log2(1 + 1 / 16)  # below this `log_total`, one key outweighs the rest 16 times
SIGNS = 0b0001_1011_0100_1101  # of the probe, for 16 keys in turn: half of each, and with no shorter period


class Anchor(NamedTuple):
    """What the forward saves of a row beside its `stats`. Keys are packed rows of `k`."""

    key: Int32  # -1 if the row sees none
    log_total: Float32
    other: Int32  # a key picked blindly, to tell how far the anchor is from the rest
    reach: Int32  # at most how many keys the row sees


def tile_sign(first_key: Int32) -> Int32:
    """A float's sign bit, for a tile's share of a probe. Keys that repeat would otherwise add up."""
    return _scrambled(first_key) & Int32(-(2**31))


def _scrambled(x: Int32) -> Int32:
    mixed = x * Int32(0x9E3779B1 - 2**32)
    return (mixed ^ (mixed >> 15)) * Int32(0x2C1B3C6D)


@dataclass(frozen=True)
class Anchored(Softmax):
    """The second of a query's `deltas` is its anchor if the row is peaked, and otherwise -1."""

    anchors: Int64  # `[heads, rows]` of `Anchor`
    rests: Rests

    def anchor_at(self, head: Int32, row: Int32) -> Int64:
        return self.anchors + (ptx.wide(head, self.stats.rows) + row) * 16

    def load_anchor(self, head: Int32, row: Int32) -> Anchor:
        key, log_total, other, reach = ptx.load("global", self.anchor_at(head, row), 4)
        return Anchor(key, log_total.bitcast(Float32), other, reach)

    def save_rest(
        self, place: Place, acc: cute.Tensor, scales: list[Float32], first_feature: int = 0
    ) -> list[Float32]:
        """As `RowState.save`."""
        for values, (head, row, exists) in zip(scale_rows(acc, scales), place.queries(), strict=True):
            self.rests.save(row, head, exists, first_feature, values)
        return [Float32(1.0)] * 2

    def rows(self, sweep: Tiling) -> RowState:
        if sweep.by_keys:
            return AnchoredKeys(self) if sweep.differentiates else Keys(self)
        if sweep.differentiates:
            return AnchoredQueries(self)
        return AnchoredForward(self, pair(), pair(), pair(Int32))


@dataclass(frozen=True)
class AnchoredForward(RoundedForward):
    softmax: Anchored
    anchor: cute.Tensor

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        anchors = [ptx.select(place.first, -1, self.anchor[half]) for half in range(2)]
        moved, step_scale = self.measure(place, scores, anchors)
        return AnchoredForwardTile(self, place.first, moved, step_scale, [Float32(0.0)] * 2)

    @cute.jit
    def move_anchors(self, place: Place, scores: cute.Tensor, maxes: Any, rose: Any, anchors: Any) -> Any:
        if cute.arch.vote_any_sync(rose[0] | rose[1]):
            anchors = _search(place, scores, maxes, rose, anchors)
        return anchors

    def save_row(
        self, place: Place, half: int, head: Int32, row: Int32, found: Normaliser, when: Boolean
    ) -> None:
        """Each 128 rows share eight other keys, which keeps those in the cache."""
        super().save_row(place, half, head, row, found, when)
        start, end = place.keys()
        choice = _scrambled(_scrambled(row & ~120) + head)
        other = start + ptx.asm("mul.hi.u32 %0, %1, %2;", choice, end - start, returns=[Int32])
        anchor = Anchor(self.anchor[half], found.log_total, other, end - start)
        ptx.store("global", self.softmax.anchor_at(head, row), *anchor, when=when)

    def save(self, place: Place, acc: cute.Tensor, scales: list[Float32]) -> list[Float32]:
        return self.softmax.save_rest(place, acc, scales)


def _search(
    place: Place, scores: cute.Tensor, row_maxes: list[Float32], rose: list[Boolean], anchors: list[Int32]
) -> list[Int32]:
    columns = [Int32(-8), Int32(-8)]
    for i in range(cute.size(scores)):
        columns[half_of(i)] = ptx.select(
            scores[i] == row_maxes[half_of(i)], i // 4 * 8 + i % 2, columns[half_of(i)]
        )
    keys = (place.first_key() + across_row(ptx.most, column + (ptx.lane() & 3) * 2) for column in columns)
    return [ptx.select(*choice) for choice in zip(rose, keys, anchors, strict=True)]


@dataclass(frozen=True)
class AnchoredForwardTile(RoundedTile):
    rows: AnchoredForward

    def close(self) -> None:
        super().close()
        for half in range(2):
            self.rows.anchor[half] = self.step_scale.anchors[half]


@dataclass(frozen=True)
class AnchoredKeys(Keys):
    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        gain, anchors = self.softmax.gain_in(place), place.spread_row_stats(1, 1)
        return AnchoredKeysTile(self.softmax, place, {}, gain, anchors, place.first_key())


@dataclass(frozen=True)
class AnchoredKeysTile(KeysTile):
    anchors: tuple[Int32, ...]  # spread over the warp
    first_key: Int32

    slope_is_weight = True

    def subtract_delta(self, weight_gradients: cute.Tensor) -> None:
        found = Boolean(False)
        for anchor in self.anchors:
            found |= cutlass.Uint32(anchor - self.first_key) < 16
        _skip_anchors_if(found, self.gain, self.place, weight_gradients, self.first_group)
        for i in range(cute.size(weight_gradients)):
            weight_gradients[i] = self.centred(weight_gradients[i], i)


@cute.jit
def _skip_anchors_if(
    found: Boolean, gain: Any, place: Place, weight_gradients: cute.Tensor, group: cutlass.Constexpr[int]
) -> None:
    if cute.arch.vote_any_sync(found):
        _skip_anchors(gain, place, place.first_key() + (ptx.lane() >> 2), weight_gradients, group)


def _skip_anchors(
    gain: Float32 | None, place: Place, key: Int32, weight_gradients: cute.Tensor, group: int
) -> None:
    unit = ungained(Float32(1.0), gain)
    for first in range(0, cute.size(weight_gradients), 8):
        deltas, anchors = (place.row_stats(1, which, group + first // 8) for which in range(2))
        for i in range(first, first + 8):
            is_anchor = anchors[row_stat_of(i)].bitcast(Int32) == key + 8 * half_of(i)
            weight_gradients[i] = ptx.select(
                is_anchor, deltas[row_stat_of(i)] * unit, weight_gradients[i], Float32
            )


@dataclass(frozen=True)
class AnchoredQueries(Queries):
    """For heads so wide that `dq` needs a sweep of its own. The probe takes the remainder's place."""

    anchor: cute.Tensor = field(default_factory=lambda: pair(Int32))
    column: cute.Tensor = field(default_factory=lambda: pair(Int32))  # the anchor's, in this step

    needs_mean = False

    def begin(self, place: Place) -> None:
        super().begin(place)
        for half, (head, row, exists) in enumerate(place.queries()):
            self.anchor[half] = ptx.load(
                "global", self.softmax.deltas.at(head, ptx.select(exists, row, 0)) + 4
            )

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        super().open(place, scores)
        first_key = place.first_key()
        for half in range(2):
            self.column[half] = self.anchor[half] - first_key
            self.remainder[half] = (self.remainder[half].bitcast(Int32) ^ tile_sign(first_key)).bitcast(
                Float32
            )
        return self

    def counted(self, gradient: Any, i: int) -> Float32:
        return -gradient if SIGNS >> (i // 4 * 2 + i % 2) % 16 & 1 else gradient

    def leaks(self, place: Place) -> list[tuple[Float32, Float32]]:
        sign = ptx.select((ptx.lane() + 1) & 2 == 0, 1.0, -1.0, Float32)
        sums = ((self.leak[half], self.remainder[half] * sign) for half in range(2))
        return [(across_row(operator.add, leak), across_row(operator.add, probe)) for leak, probe in sums]

    @cute.jit
    def subtract_delta(self, weight_gradients: cute.Tensor) -> None:
        nearer = cutlass.min(cutlass.Uint32(self.column[0]), cutlass.Uint32(self.column[1]))
        if cute.arch.vote_any_sync(nearer < cute.size(weight_gradients) * 2):
            self.skip_anchors(weight_gradients)

    def skip_anchors(self, weight_gradients: cute.Tensor) -> None:
        deltas = [ungained(self.deltas[half], self.own_gain) for half in range(2)]
        for i in range(cute.size(weight_gradients)):
            is_anchor = self.column[half_of(i)] - (ptx.lane() & 3) * 2 == i // 4 * 8 + i % 2
            weight_gradients[i] = ptx.select(is_anchor, deltas[half_of(i)], weight_gradients[i], Float32)
