"""Softmax as a weighting for the anchored backward, `precision="high"` in `docs/numerics.md`.

The forward sums the normaliser from the rounded weights. It saves what rounding took off the output, and each
query's *anchor*, a key whose weight is near the top. The backward gives a peaked row's anchor no gradient,
and sums each row's rounded gradients. That sum should be 0, and `leaks` puts it right.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.finish import Destination
from keen_attn.kernels.common.softmax import (
    NO_TOP,
    Forward,
    ForwardTile,
    Keys,
    KeysTile,
    Queries,
    Softmax,
    across_row,
    half_of,
    pair,
)
from keen_attn.kernels.common.weighting import Rows, TileWeights
from keen_attn.kernels.specs import NOTE_BYTES, Sweep

PEAKED = math.log2(1 + 1 / 16)  # a lower log of the normaliser means that one key outweighs the rest 16 times

# An anchor is replaced only by a key with 2 ** 3 times its weight, which spares nearly every step a search.
# So a peaked row's anchor is its top key.
_RISE = 3.0
_NOISE = 2.0**-19  # relative to the output, a smaller rest is the error of fp32


@dataclass(frozen=True)
class Anchored(Softmax):
    """The second of a query's `centres` is its anchor if the row is peaked, and otherwise -1.

    After the `stats`, their buffer has int32 `[heads, rows]` anchors, as packed rows of `k` or -1. From
    16 bytes for each query and head on, it has the bf16 `[rows, heads, width]` rest of the output.
    """

    heads: Int32
    value_dim: Int32  # the true one

    def anchor_at(self, head: Int32, row: Int32) -> Int64:
        return self.stats.at(self.heads, Int32(0)) + (ptx.wide(head, self.stats.rows) + row) * 4

    @property
    def rest(self) -> Destination:
        width = (self.value_dim + 7) & -8
        address = self.stats.address + ptx.wide(self.heads, self.stats.rows) * (2 * NOTE_BYTES)
        return Destination(
            address, ptx.wide(self.heads, width * 2), Int64(width * 2), width, None, cutlass.BFloat16
        )

    def follow(self, sweep: Sweep) -> Rows:
        if sweep.by_keys:
            return _Keys(self)
        if sweep.differentiates:
            return _Queries(self, pair(), pair(), pair(), pair(), pair(), pair(Int32), pair(Int32))
        return _Forward(self, pair(), pair(), pair(Int32), pair())


@dataclass(frozen=True)
class _Forward(Forward):
    softmax: Anchored
    anchor: cute.Tensor
    anchor_score: cute.Tensor

    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        assert scores is not None
        tops, decays = self.raise_tops(place, scores)
        anchors = [ptx.select(place.first, -1, self.anchor[half]) for half in range(2)]
        levels = [ptx.select(place.first, NO_TOP, self.anchor_score[half], Float32) for half in range(2)]
        rose = [(top - level) * self.softmax.factor > _RISE for top, level in zip(tops, levels, strict=True)]
        anchors = _move_anchors(place, scores, tops, rose, anchors)
        levels = [ptx.select(*choice, Float32) for choice in zip(rose, tops, levels, strict=True)]
        return _ForwardTile(self, place.first, tops, decays, *self.begin_sums(scores, tops), anchors, levels)

    def save(self, place: Any, acc: cute.Tensor, scales: list[Float32], dtype: Any) -> None:
        for half, (head, row, exists) in enumerate(place.queries()):
            address = self.softmax.anchor_at(head, row)
            ptx.store("global", address, self.anchor[half], when=exists & (ptx.lane() & 3 == 0))
        for first in range(0, cute.size(acc), 2):
            exact = [ptx.real("mul.rn", acc[i], scales[half_of(i)]) for i in (first, first + 1)]
            for i, rounded in enumerate(ptx.unpack(dtype, ptx.pack(dtype, *exact))):
                rest = exact[i] - rounded
                is_noise = ptx.real("abs", rest) < ptx.real("abs", rounded) * _NOISE
                acc[first + i] = ptx.select(is_noise, 0.0, rest, Float32)
        place.write(self.softmax.rest, acc)


@cute.jit
def _move_anchors(
    place: Any, scores: cute.Tensor, tops: list[Float32], rose: list[Boolean], anchors: list[Int32]
) -> list[Int32]:
    if cute.arch.vote_any_sync(rose[0] | rose[1]):
        anchors = _search(place, scores, tops, rose, anchors)
    return anchors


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
    anchors: list[Int32]
    levels: list[Float32]

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        return (self.exponential(score, i),) * 2

    def tally(self, word: Int32, dtype: Any, i: int) -> None:
        low, high = ptx.unpack(dtype, word)
        self.sums[half_of(i)] += low + high

    def close(self) -> None:
        super().close()
        for half in range(2):
            self.rows.anchor[half], self.rows.anchor_score[half] = self.anchors[half], self.levels[half]


@dataclass(frozen=True)
class _Keys(Keys):
    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        return _KeysTile(self.softmax, place, {})


@dataclass(frozen=True)
class _KeysTile(KeysTile):
    def centre(self, weight_gradients: cute.Tensor) -> None:
        first_key, found = self.place.first_key(), Boolean(False)
        for anchor in self.place.spread_notes(1)[1::2]:
            found |= cutlass.Uint32(anchor.bitcast(Int32) - first_key) < 16
        for i in range(cute.size(weight_gradients)):
            weight_gradients[i] = weight_gradients[i] - self.note(1, i)[0]
        _skip_anchors_if(found, self.place, first_key, weight_gradients)


@cute.jit
def _skip_anchors_if(found: Boolean, place: Any, first_key: Int32, weight_gradients: cute.Tensor) -> None:
    if cute.arch.vote_any_sync(found):
        _skip_anchors(place, first_key + (ptx.lane() >> 2), weight_gradients)


def _skip_anchors(place: Any, key: Int32, weight_gradients: cute.Tensor) -> None:
    for first in range(0, cute.size(weight_gradients), 4):
        anchors = place.notes(1, first // 4)[1::2]
        for i in range(first, first + 4):
            is_anchor = anchors[i % 2].bitcast(Int32) == key + 8 * half_of(i)
            weight_gradients[i] = ptx.select(is_anchor, 0.0, weight_gradients[i], Float32)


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
