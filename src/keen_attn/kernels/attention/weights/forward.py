"""The rows of softmax's forward: a lazy row maximum, the sum of the weights, and the LSE that they save."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32

from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.attention.weights.row_registers import across_row, any_set, by_rows_if, half_of
from keen_attn.kernels.attention.weights.row_stats import NO_MAX, exp2
from keen_attn.kernels.attention.weights.terms import Terms
from keen_attn.kernels.attention.weights.weighting import RowState, TileWeights
from keen_attn.kernels.device import pairs, ptx

# Up to this exponent, one FMA both scales a score and subtracts the row maximum, and errs by less than 3e-6.
_MODERATE = 128.0
# The row maximum moves only to a key with 2 ** 3 times its weight, so nearly every step skips the rescaling.
# A key that outweighs the rest of its row by more still sets it, and has a weight of exactly 1.
_RISE = 3.0
SLOPE_ROOM = 6  # fp16 leaves room for bent scores with slopes up to twice this power of 2


def lift_of(dtype: Any, bends: bool = False) -> int:
    """As an exponent of 2. A weight is at most `2 ** _RISE`, and fp16 holds `2 ** 15`."""
    return 0 if dtype is cutlass.BFloat16 else 15 - SLOPE_ROOM if bends else 12


def _own(scores: cute.Tensor, half: int) -> list[Float32]:
    return [scores[i] for i in range(cute.size(scores)) if half_of(i) == half]


def _fold(combine: Callable[[Any, Any], Any], values: list[Any]) -> Any:
    """In several chains, which hide each other's latency."""
    return functools.reduce(combine, (functools.reduce(combine, values[first::4]) for first in range(4)))


@dataclass(frozen=True)
class StepScale:
    """How one step of the forward measures its two rows."""

    row_maxes: list[Float32]
    offsets: list[Float32]
    decays: list[Float32]  # by which the earlier weights shrink
    anchors: list[Int32]  # the keys of the row maxima, if they are followed


@dataclass(frozen=True)
class Forward(RowState):
    softmax: Terms
    row_max: cute.Tensor
    total: cute.Tensor  # of this thread's weights

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        moved, step_scale = self.measure(place, scores, [])
        return ForwardTile(self, place.first, moved, step_scale, [Float32(0.0)] * 2)

    @cute.jit
    def measure(self, place: Place, scores: cute.Tensor, anchors: list[Int32]) -> tuple[Boolean, StepScale]:
        """Whether a row maximum may have moved, and the step's scale."""
        row_maxes = [ptx.select(place.first, NO_MAX, self.row_max[half], Float32) for half in range(2)]
        offsets, decays = [self.offset_of(row_max) for row_max in row_maxes], [Float32(1.0), Float32(1.0)]
        moves = cute.arch.vote_any_sync(self.may_move(scores, row_maxes))
        if moves:
            row_maxes, offsets, decays, anchors = self.move(place, scores, row_maxes, anchors)
        return moves, StepScale(row_maxes, offsets, decays, anchors)

    def may_move(self, scores: cute.Tensor, row_maxes: list[Float32]) -> Boolean:
        """It compares bits, as one instruction takes three integers. So a limit must not be negative."""
        unit, moves = self.softmax.unit, Boolean(False)
        for half, row_max in enumerate(row_maxes):
            limit = (row_max + unit * _RISE).bitcast(Int32)
            highest = _fold(ptx.most, [score.bitcast(Int32) for score in _own(scores, half)])
            moves |= (highest > limit) | (Uint32(limit) > (unit * _MODERATE).bitcast(Uint32))
        return moves

    def move(self, place: Place, scores: cute.Tensor, before: list[Float32], anchors: list[Int32]) -> tuple:
        larger, factor = functools.partial(ptx.real, "max"), self.softmax.factor
        highest = [across_row(larger, _fold(larger, _own(scores, half))) for half in range(2)]
        rose = [(new - old) * factor > _RISE for new, old in zip(highest, before, strict=True)]
        row_maxes = [ptx.select(*choice, Float32) for choice in zip(rose, highest, before, strict=True)]
        decays = [exp2((old - new) * factor) for new, old in zip(row_maxes, before, strict=True)]
        anchors = self.move_anchors(place, scores, row_maxes, rose, anchors)
        shifts = [self.shift_of(row_max) for row_max in row_maxes]
        by_rows_if(any_set(shifts), operator.sub, scores, shifts)
        offsets = [self.offset_of(row_max - shift) for row_max, shift in zip(row_maxes, shifts, strict=True)]
        return row_maxes, offsets, decays, anchors

    def offset_of(self, row_max: Float32) -> Float32:
        return self.softmax.lifting(row_max * self.softmax.factor)

    def move_anchors(self, place: Place, scores: cute.Tensor, maxes: Any, rose: Any, anchors: Any) -> Any:
        return anchors

    def shift_of(self, row_max: Float32) -> Float32:
        """A capped score is at most 1, so only a row that has seen no key gets a shift."""
        most = 2.0 if self.softmax.is_capped else self.softmax.unit * _MODERATE
        return ptx.select(ptx.real("abs", row_max) > most, row_max, 0.0, Float32)

    def marks(self) -> list[Float32]:
        return [self.row_max[half] for half in range(2)]

    def decays_since(self, marks: Sequence[Float32]) -> list[Float32]:
        return [exp2((mark - self.row_max[half]) * self.softmax.factor) for half, mark in enumerate(marks)]

    def normaliser(self, half: int) -> "Normaliser":
        total = across_row(operator.add, self.total[half])
        # The shift of a row that sees no key marks it, however small the factor. A row of NaN has no
        # maximum either, but must not pass for such a row.
        mark = ptx.select(total == 0, NO_MAX, 0.0, Float32)
        shift = ptx.select(total > 0, self.shift_of(self.row_max[half]), mark, Float32)
        total = ptx.select(total == 0, 2.0**self.softmax.lift, total, Float32)
        log_total = ptx.real("lg2.approx.ftz", self.softmax.unlifted(total))
        offset = ptx.real("mul.rn", self.row_max[half] - shift, self.softmax.factor) + log_total
        return Normaliser(total, log_total, offset, shift)

    def value_scales(self, place: Place) -> list[Float32]:
        scales = []
        for half, (head, row, exists) in enumerate(place.queries()):
            found, saves = self.normaliser(half), exists & (self.softmax.stats.address != 0)
            if self.softmax.extras.sinks is not None:
                found = self.with_sink(head, found)
            self.save_row(place, half, head, row, found, saves & (ptx.lane() & 3 == 0))
            scales.append(ptx.real("rcp.approx.ftz", found.total))
        return scales

    def with_sink(self, head: Int32, found: "Normaliser") -> "Normaliser":
        """A sink too light to show in fp32 changes no bit, so a saturated row's output stays its value."""
        lead = ptx.select(
            found.shift == NO_MAX, -math.inf, self.softmax.sink_lead(head, found.offset, found.shift), Float32
        )
        rise = ptx.larger(lead, 0.0) + ptx.real("lg2.approx.ftz", 1.0 + exp2(-ptx.real("abs", lead)))
        returns_lse = self.softmax.extras.dlse is not None  # which leaves the sink out, and has no backward
        return found._replace(
            total=found.total * exp2(rise), offset=found.offset if returns_lse else found.offset + rise
        )

    def save_row(
        self, place: Place, half: int, head: Int32, row: Int32, found: "Normaliser", when: Boolean
    ) -> None:
        offset = self.softmax.lifting(found.offset)
        ptx.store("global", self.softmax.stats.at(head, row), offset, found.shift, when=when)


class Normaliser(NamedTuple):
    """Of a finished row."""

    total: Float32  # of its weights
    log_total: Float32  # this and the offset are without the lift
    offset: Float32
    shift: Float32


@dataclass(frozen=True)
class RoundedForward(Forward):
    """It sums the weights once they are rounded, so that the output is a true mean of the values."""

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        moved, step_scale = self.measure(place, scores, [])
        return RoundedTile(self, place.first, moved, step_scale, [Float32(0.0)] * 2)


@dataclass(frozen=True)
class ForwardTile(TileWeights):
    """It changes the rows only when it closes, since those of the step before may be unwritten."""

    rows: Forward
    first: Boolean
    moved: Boolean
    step_scale: StepScale
    sums: list[Float32]

    def exponential(self, score: Float32, i: int) -> Float32:
        return self.rows.softmax.probability(score, self.step_scale.offsets[half_of(i)])[0]

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        weight = self.exponential(score, i)
        self.sums[half_of(i)] = pairs.add(self.sums[half_of(i)], weight)
        return weight, weight

    def decays(self) -> tuple[Boolean, list[Float32]]:
        return self.moved & ~self.first, self.step_scale.decays

    def rescale(self, acc: cute.Tensor) -> None:
        moved, decays = self.decays()
        by_rows_if(moved, operator.mul, acc, decays)

    def close(self) -> None:
        for half in range(2):
            before = ptx.select(self.first, 0.0, self.rows.total[half], Float32)
            self.rows.total[half] = before * self.step_scale.decays[half] + pairs.total(self.sums[half])
            self.rows.row_max[half] = self.step_scale.row_maxes[half]


@dataclass(frozen=True)
class RoundedTile(ForwardTile):
    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        return (self.exponential(score, i),) * 2

    def tally(self, word: Int32, dtype: Any, i: int) -> None:
        low, high = ptx.unpack(dtype, word)
        self.sums[half_of(i)] += low + high
