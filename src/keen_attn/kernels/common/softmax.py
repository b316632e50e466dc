"""Softmax as a weighting, with the centered backward that `docs/numerics.md` derives.

The forward notes each query's top score and the log of its normaliser, apart, since their sum would lose the
second to a large first. The backward notes the *centre* `dout . out`. A sweep by queries then measures what
that leaves in each row, the *remainder*, and the sweep by keys subtracts the two in turn.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.weighting import Rows, TileWeights
from keen_attn.kernels.specs import NOTE_BYTES, Sweep

NO_TOP = -3.4028234663852886e38  # of a row that has seen no key. It is finite, so that -inf less it is no NaN

# Up to this top exponent, one FMA both scales a score and subtracts the top, and errs by less than 3e-6.
_MODERATE = 128.0


@dataclass(frozen=True)
class Notes:
    """fp32 `[heads, rows, 2]`: two numbers for each query."""

    address: Int64
    rows: Int32

    def at(self, head: Int32, row: Int32) -> Int64:
        return self.address + (ptx.wide(head, self.rows) + row) * NOTE_BYTES


@dataclass(frozen=True)
class Softmax:
    factor: Float32  # from a score to an exponent of 2; above 0
    score_scale: Float32
    stats: Notes  # the top score, and the log of the normaliser
    centres: Notes  # the centre, and the remainder

    @property
    def hidden(self) -> Float32:
        return Float32(-math.inf)

    def notes(self, sweep: Sweep) -> tuple[Notes, ...]:
        return (self.stats, self.centres)[: sweep.by_keys * (1 + sweep.differentiates)]

    def follow(self, sweep: Sweep) -> Rows:
        if sweep.by_keys:
            return Keys(self)
        if sweep.differentiates:
            return Queries(self, *(pair() for _ in range(5)))
        return Forward(self, pair(), pair())

    def probability(self, score: Float32, top: Float32, log_total: Float32) -> tuple[Float32, Float32]:
        """Twice, since it is its own slope."""
        weight = _exp2(ptx.real("fma.rn", score - top, self.factor, -log_total))
        return weight, weight


def pair(dtype: Any = Float32) -> cute.Tensor:
    """A register for each of the thread's rows."""
    registers = cute.make_rmem_tensor(2, dtype)
    registers.fill(0)
    return registers


def half_of(i: int) -> int:
    return i // 2 % 2


def _exp2(x: Float32) -> Float32:
    return ptx.real("ex2.approx.ftz", x)


def across_row(combine: Callable[[Any, Any], Any], x: Any) -> Any:
    for distance in (1, 2):
        x = combine(x, cute.arch.shuffle_sync_bfly(x, distance))
    return x


@dataclass(frozen=True)
class Forward(Rows):
    softmax: Softmax
    top: cute.Tensor
    total: cute.Tensor  # of this thread's weights

    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        assert scores is not None
        tops, decays = self.raise_tops(place, scores)
        return ForwardTile(self, place.first, tops, decays, *self.begin_sums(scores, tops))

    def raise_tops(self, place: Any, scores: cute.Tensor) -> tuple[list[Float32], list[Float32]]:
        """The rows' top scores so far, and the factors by which their earlier weights shrink."""
        larger, tops, decays = functools.partial(ptx.real, "max"), [], []
        for half in range(2):
            before = ptx.select(place.first, NO_TOP, self.top[half], Float32)
            own = [scores[i] for i in range(cute.size(scores)) if half_of(i) == half]
            chains = (functools.reduce(larger, own[first::2]) for first in range(2))
            tops.append(larger(before, across_row(larger, larger(*chains))))
            decays.append(_exp2((before - tops[half]) * self.softmax.factor))
        return tops, decays

    def begin_sums(self, scores: cute.Tensor, tops: list[Float32]) -> tuple[list[Float32], list[Float32]]:
        return _offsets(scores, tops, [top * self.softmax.factor for top in tops]), [Float32(0.0)] * 2

    def value_scales(self, place: Any) -> list[Float32]:
        scales, stats = [], self.softmax.stats
        for half, (head, row, exists) in enumerate(place.queries()):
            total = across_row(operator.add, self.total[half])
            total = ptx.select(total == 0, 1.0, total, Float32)
            saves = exists & (stats.address != 0) & (ptx.lane() & 3 == 0)
            ptx.store(
                "global", stats.at(head, row), self.top[half], ptx.real("lg2.approx.ftz", total), when=saves
            )
            scales.append(ptx.real("rcp.approx.ftz", total))
        return scales


@cute.jit
def _offsets(scores: cute.Tensor, tops: list[Float32], offsets: list[Float32]) -> list[Float32]:
    """What to subtract from each row's exponents. Large tops are subtracted from the scores instead."""
    large = ptx.real("max", ptx.real("abs", offsets[0]), ptx.real("abs", offsets[1])) > _MODERATE
    if cute.arch.vote_any_sync(large):
        _subtract(scores, tops)
        offsets = [Float32(0.0), Float32(0.0)]
    return offsets


def _subtract(scores: cute.Tensor, tops: list[Float32]) -> None:
    for i in range(cute.size(scores)):
        scores[i] = scores[i] - tops[half_of(i)]


@dataclass(frozen=True)
class ForwardTile(TileWeights):
    """It changes the rows only when it closes, since those of the step before may be unwritten."""

    rows: Forward
    first: Boolean
    tops: list[Float32]
    decays: list[Float32]
    offsets: list[Float32]
    sums: list[Float32]

    def exponential(self, score: Float32, i: int) -> Float32:
        return _exp2(ptx.real("fma.rn", score, self.rows.softmax.factor, -self.offsets[half_of(i)]))

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        weight = self.exponential(score, i)
        self.sums[half_of(i)] += weight
        return weight, weight

    def rescale(self, acc: cute.Tensor) -> None:
        for i in range(cute.size(acc)):
            acc[i] = acc[i] * self.decays[half_of(i)]

    def close(self) -> None:
        for half in range(2):
            before = ptx.select(self.first, 0.0, self.rows.total[half], Float32)
            self.rows.total[half] = before * self.decays[half] + self.sums[half]
            self.rows.top[half] = self.tops[half]


@dataclass(frozen=True)
class Queries(Rows, TileWeights):
    softmax: Softmax
    top: cute.Tensor
    log_total: cute.Tensor
    centres: cute.Tensor
    remainder: cute.Tensor  # this thread's share of the sum of the scores' gradients
    leak: cute.Tensor  # the same, after they were rounded

    needs_mean = True

    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        self.begin_if_first(place)
        return self

    @cute.jit
    def begin_if_first(self, place: Any) -> None:
        if place.first:
            self.begin(place)

    def begin(self, place: Any) -> None:
        for half, (head, row, exists) in enumerate(place.queries()):
            row = ptx.select(exists, row, 0)
            self.top[half], self.log_total[half] = ptx.load(
                "global", self.softmax.stats.at(head, row), 2, Float32
            )
            self.centres[half] = ptx.load("global", self.softmax.centres.at(head, row), 1, Float32)
            self.remainder[half] = self.leak[half] = Float32(0.0)

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        return self.softmax.probability(score, self.top[half_of(i)], self.log_total[half_of(i)])

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        gradient = slope * (weight_gradient - self.centres[half_of(i)])
        self.remainder[half_of(i)] = self.remainder[half_of(i)] + gradient
        return gradient

    def tally(self, word: Int32, dtype: Any, i: int) -> None:
        low, high = ptx.unpack(dtype, word)
        self.leak[half_of(i)] = self.leak[half_of(i)] + (low + high)

    def leaks(self) -> list[Float32]:
        return [across_row(operator.add, self.leak[half]) for half in range(2)]

    def correct(self, place: Any, dq: cute.Tensor, mean_key: cute.Tensor) -> None:
        """The gradients of a row's scores should sum to 0. Take their true sum out along the mean key."""
        leaks = self.leaks()
        for i in range(cute.size(dq)):
            dq[i] = dq[i] - leaks[half_of(i)] * mean_key[i]
        for half, (head, row, exists) in enumerate(place.queries()):
            remainder = across_row(operator.add, self.remainder[half])
            address = self.softmax.centres.at(head, row) + 4
            ptx.store("global", address, remainder, when=exists & (ptx.lane() & 3 == 0))


@dataclass(frozen=True)
class Keys(Rows):
    softmax: Softmax

    def open(self, place: Any, scores: cute.Tensor | None) -> TileWeights:
        return KeysTile(self.softmax, place, {})

    def value_scales(self, place: Any) -> list[Float32]:
        return [Float32(1.0)] * 2


@dataclass(frozen=True)
class KeysTile(TileWeights):
    softmax: Softmax
    place: Any
    loaded: dict[tuple[int, int], tuple[Float32, ...]]

    def note(self, index: int, i: int) -> tuple[Float32, ...]:
        """One load serves four scores."""
        if (key := (index, i // 4)) not in self.loaded:
            self.loaded[key] = self.place.notes(*key)
        return self.loaded[key][i % 2 * 2 :][:2]

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        return self.softmax.probability(score, *self.note(0, i))

    def centre(self, weight_gradients: cute.Tensor) -> None:
        for i in range(cute.size(weight_gradients)):
            centre, remainder = self.note(1, i)
            # Adding the remainder to the centre first would round it away.
            weight_gradients[i] = weight_gradients[i] - centre - remainder

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        return slope * weight_gradient
