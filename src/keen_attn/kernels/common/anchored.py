"""Softmax as a weighting for the anchored backward, `precision="high"` in `docs/numerics.md`.

The forward sums the normaliser from the rounded weights. It saves what rounding took off the output, and each
query's *anchor*, the key of its top score. The backward gives a peaked row's anchor no gradient,
and sums each row's rounded gradients. That sum should be 0, and `leaks` puts it right.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.softmax import (
    Forward,
    ForwardTile,
    Keys,
    KeysTile,
    Notes,
    Queries,
    Softmax,
    across_row,
    half_of,
    note_of,
    pair,
)
from keen_attn.kernels.common.weighting import Rows, TileWeights
from keen_attn.kernels.specs import NOTE_BYTES, Tiling

PEAKED = math.log2(1 + 1 / 16)  # a lower log of the normaliser means that one key outweighs the rest 16 times

_NOISE = 2.0**-19  # relative to the output, a smaller rest is the error of fp32


@dataclass(frozen=True)
class Anchored(Softmax):
    """The second of a query's `centres` is its anchor if the row is peaked, and otherwise -1.

    After the `stats`, their buffer has the `anchors`. From 16 bytes for each query and head on, it has the
    *rest* of the output: bits 1 to 16 of each fp32 value, as `[rows, heads, width]` with a width rounded up
    to 32. Within 32 features, the pairs are in the order in which a consumer's four lanes hold them.
    """

    heads: Int32
    value_dim: Int32  # the true one

    @property
    def anchors(self) -> Notes:
        """The anchor as a packed row of `k` or -1, and the log of the normaliser."""
        return Notes(self.stats.at(self.heads, Int32(0)), self.stats.rows)

    def load_anchor(self, head: Int32, row: Int32) -> tuple[Int32, Float32]:
        anchor, log_total = ptx.load("global", self.anchors.at(head, row), 2)
        return anchor, log_total.bitcast(Float32)

    @property
    def rest_width(self) -> Int32:
        return (self.value_dim + 31) & -32

    def rest_at(self, head: Int32, row: Int32) -> Int64:
        start = self.stats.address + ptx.wide(self.heads, self.stats.rows) * (2 * NOTE_BYTES)
        return start + (ptx.wide(row, self.heads) + head) * (self.rest_width * 2)

    def load_rest(self, head: Int32, row: Int32, first: int, out: list[Float32]) -> list[Float32]:
        """What rounding took off a lane's four features, of the 16 from `first`."""
        lane, rests = ptx.lane(), []
        address = (
            self.rest_at(head, row) + (lane & 1) * 32 + (lane & 2) * 2 + first // 32 * 64 + first % 32 // 2
        )
        for offset in (0, 16):
            code = "ld.global.nc.b32 %0, [%1];"
            word = ptx.asm(code, address + offset, returns=[Int32], when=first < self.rest_width)
            rests += [word << 16, word & -0x10000]
        return [_rest_of(*values) for values in zip(out, rests, strict=True)]

    def save_rest(
        self, place: Any, acc: cute.Tensor, scales: list[Float32], first_feature: int = 0
    ) -> list[Float32]:
        """As `Rows.save`."""
        for i in range(cute.size(acc)):
            acc[i] = acc[i] * scales[half_of(i)]
        for half, (head, row, exists) in enumerate(place.queries()):
            address = self.rest_at(head, row) + (ptx.lane() & 3) * 16 + first_feature * 2
            room = ptx.select(exists, self.rest_width - first_feature, 0)
            for first in range(0, cute.size(acc) * 2, 32):
                pairs = range(first // 2 + half * 2, first // 2 + 16, 4)
                bits = [[acc[j].bitcast(Int32) for j in (i, i + 1)] for i in pairs]
                code = "prmt.b32 %0, %1, %2, 0x7632;"
                words = [ptx.asm(code, low << 15, high << 15, returns=[Int32]) for low, high in bits]
                ptx.store("global", address + first * 2, *words, when=first < room)
        return [Float32(1.0)] * 2

    def follow(self, sweep: Tiling) -> Rows:
        if sweep.by_keys:
            return _Keys(self) if sweep.differentiates else Keys(self)
        if sweep.differentiates:
            return _Queries(self, pair(), pair(), pair(), pair(), pair(), pair(Int32), pair(Int32))
        return _Forward(self, pair(), pair(), pair(Int32))


def _rest_of(rounded: Float32, saved: Int32) -> Float32:
    """The exact value is the nearest to `rounded` with those bits. Beside 0 that may be NaN."""
    bits = rounded.bitcast(Int32)
    rest = (bits + ((saved - (bits << 15)) >> 15)).bitcast(Float32) - rounded
    return ptx.select(ptx.real("abs", rest) >= ptx.real("abs", rounded) * _NOISE, rest, 0.0, Float32)


@dataclass(frozen=True)
class _Forward(Forward):
    softmax: Anchored
    anchor: cute.Tensor

    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        anchors = [ptx.select(place.first, -1, self.anchor[half]) for half in range(2)]
        moved, levels = self.measure(place, scores, anchors)
        return _ForwardTile(self, place.first, moved, levels, [Float32(0.0)] * 2)

    @cute.jit
    def move_anchors(
        self, place: Any, scores: cute.Tensor, tops: list[Float32], rose: list[Boolean], anchors: list[Int32]
    ) -> list[Int32]:
        if cute.arch.vote_any_sync(rose[0] | rose[1]):
            anchors = _search(place, scores, tops, rose, anchors)
        return anchors

    def save_row(
        self, half: int, head: Int32, row: Int32, shift: Float32, log_total: Float32, when: Boolean
    ) -> None:
        super().save_row(half, head, row, shift, log_total, when)
        ptx.store("global", self.softmax.anchors.at(head, row), self.anchor[half], log_total, when=when)

    def save(self, place: Any, acc: cute.Tensor, scales: list[Float32]) -> list[Float32]:
        return self.softmax.save_rest(place, acc, scales)


def _search(
    place: Any, scores: cute.Tensor, tops: list[Float32], rose: list[Boolean], anchors: list[Int32]
) -> list[Int32]:
    columns = [Int32(-8), Int32(-8)]
    for i in range(cute.size(scores)):
        columns[half_of(i)] = ptx.select(
            scores[i] == tops[half_of(i)], i // 4 * 8 + i % 2, columns[half_of(i)]
        )
    keys = (place.first_key() + across_row(ptx.most, column + (ptx.lane() & 3) * 2) for column in columns)
    return [ptx.select(*choice) for choice in zip(rose, keys, anchors, strict=True)]


@dataclass(frozen=True)
class _ForwardTile(ForwardTile):
    rows: _Forward

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        return (self.exponential(score, i),) * 2

    def tally(self, word: Int32, dtype: Any, i: int) -> None:
        low, high = ptx.unpack(dtype, word)
        self.sums[half_of(i)] += low + high

    def close(self) -> None:
        super().close()
        for half in range(2):
            self.rows.anchor[half] = self.levels.anchors[half]


@dataclass(frozen=True)
class _Keys(Keys):
    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        shifts, anchors = (place.spread_notes(index, 1) for index in range(2))
        return _KeysTile(self.softmax, place, shifts, {}, anchors, place.first_key())


@dataclass(frozen=True)
class _KeysTile(KeysTile):
    anchors: tuple[Int32, ...]  # spread over the warp
    first_key: Int32

    def centre(self, weight_gradients: cute.Tensor) -> None:
        found = Boolean(False)
        for anchor in self.anchors:
            found |= cutlass.Uint32(anchor - self.first_key) < 16
        _skip_anchors_if(found, self.place, weight_gradients)
        for i in range(cute.size(weight_gradients)):
            weight_gradients[i] = weight_gradients[i] - self.note(1, 0, i)


@cute.jit
def _skip_anchors_if(found: Boolean, place: Any, weight_gradients: cute.Tensor) -> None:
    if cute.arch.vote_any_sync(found):
        _skip_anchors(place, place.first_key() + (ptx.lane() >> 2), weight_gradients)


def _skip_anchors(place: Any, key: Int32, weight_gradients: cute.Tensor) -> None:
    for first in range(0, cute.size(weight_gradients), 8):
        centres, anchors = (place.notes(1, which, first // 8) for which in range(2))
        for i in range(first, first + 8):
            is_anchor = anchors[note_of(i)].bitcast(Int32) == key + 8 * half_of(i)
            weight_gradients[i] = ptx.select(is_anchor, centres[note_of(i)], weight_gradients[i], Float32)


@dataclass(frozen=True)
class _Queries(Queries):
    """For heads so wide that `dq` needs a sweep of its own."""

    anchor: cute.Tensor
    column: cute.Tensor  # the anchor's, in this step

    needs_mean = False

    def begin(self, place: Any) -> None:
        super().begin(place)
        for half, (head, row, exists) in enumerate(place.queries()):
            self.anchor[half] = ptx.load(
                "global", self.softmax.centres.at(head, ptx.select(exists, row, 0)) + 4
            )

    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        self.begin_if_first(place)
        first_key = place.first_key()
        for half in range(2):
            self.column[half] = self.anchor[half] - first_key
        return self

    @cute.jit
    def centre(self, weight_gradients: cute.Tensor) -> None:
        nearer = cutlass.min(cutlass.Uint32(self.column[0]), cutlass.Uint32(self.column[1]))
        if cute.arch.vote_any_sync(nearer < cute.size(weight_gradients) * 2):
            self.skip_anchors(weight_gradients)

    def skip_anchors(self, weight_gradients: cute.Tensor) -> None:
        for i in range(cute.size(weight_gradients)):
            is_anchor = self.column[half_of(i)] - (ptx.lane() & 3) * 2 == i // 4 * 8 + i % 2
            weight_gradients[i] = ptx.select(
                is_anchor, self.centres[half_of(i)], weight_gradients[i], Float32
            )
