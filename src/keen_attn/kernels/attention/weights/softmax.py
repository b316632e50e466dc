"""Softmax as a weighting, with the centered backward that `docs/numerics.md` derives.

The forward measures scores from a lazy *row maximum*, whose weight is within a factor of 8 of the highest.
It saves the log-sum-exp (LSE) in two terms: a probability is `2 ** ((score - shift) * factor - offset)`.
The *shift* is the row maximum if that is large enough to swamp the *offset*, and otherwise 0.
The backward stores the *delta* `dout . out`. A sweep by queries then measures what that leaves in each row,
the *remainder*, and the sweep by keys subtracts the two in turn.

A sink joins the offset, so the sweeps see weights that sum to less than 1. With a sink or a gradient of the
LSE, a row's gradients should sum to an *expected* value and not to 0, and only what exceeds that is a leak.

In fp16 the weights of a long row would be subnormal. So all weights are *lifted* by a power of two, through
the offsets, and the gradients of weights are multiplied by the power of two that `gain` finds.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from keen_attn.kernels.attention.scoring.dropout import Dropout
from keen_attn.kernels.attention.weights.modified import Modifier, dropping, modifying
from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.attention.weights.weighting import Pending, RowState, TileWeights
from keen_attn.kernels.device import pairs, ptx
from keen_attn.kernels.specs.attention import ROW_STATS_BYTES, Tiling

NO_MAX = -3.4028234663852886e38  # of a row that has seen no key; finite, so that -inf less it is not NaN

# Up to this exponent, one FMA both scales a score and subtracts the row maximum, and errs by less than 3e-6.
_MODERATE = 128.0
# The row maximum moves only to a key with 2 ** 3 times its weight, so nearly every step skips the rescaling.
# A key that outweighs the rest of its row by more still sets it, and has a weight of exactly 1.
_RISE = 3.0
SLOPE_ROOM = 6  # fp16 leaves room for bent scores with slopes up to twice this power of 2


def lift_of(dtype: Any, bends: bool = False) -> int:
    """As an exponent of 2. A weight is at most `2 ** _RISE`, and fp16 holds `2 ** 15`."""
    return 0 if dtype is cutlass.BFloat16 else 15 - SLOPE_ROOM if bends else 12


@dataclass(frozen=True)
class RowStats:
    """fp32 `[heads, rows, 2]`: two numbers for each query."""

    address: Int64
    rows: Int32

    def at(self, head: Int32, row: Int32) -> Int64:
        return self.address + (ptx.wide(head, self.rows) + row) * ROW_STATS_BYTES


@dataclass(frozen=True)
class Extras:
    modifier: Modifier | None = None
    dropout: Dropout | None = None
    sinks: Int64 | None = None  # fp32 `[heads]`
    dlse: Int64 | None = None  # fp32 `[heads, rows]`, or 0


@dataclass(frozen=True)
class Softmax:
    factor: Float32  # from a score to an exponent of 2; above 0
    unit: Float32  # its inverse
    scale: Float32
    stats: RowStats  # the offset, and the shift
    deltas: RowStats  # the delta, and the remainder; both times the gain
    gains: Int64  # fp32 `[heads, rows]`, in a backward with a lift
    lift: Constexpr[int]
    extras: Extras

    @property
    def hidden(self) -> Float32:
        return Float32(-math.inf)

    def gain(self, head: Int32, row: Int32) -> Float32 | None:
        """A sequence has the same one in all its rows, and in all heads of a group.

        One without queries may name the row past the last, which also holds some power of two.
        """
        if not self.lift:
            return None
        return ptx.load("global", self.gains + (ptx.wide(head, self.stats.rows) + row) * 4, 1, Float32)

    def gain_in(self, place: Place) -> Float32 | None:
        return self.gain(*place.first_query()) if self.lift else None

    def unlifted(self, x: Float32) -> Float32:
        return x * 2.0**-self.lift if self.lift else x

    def lifting(self, offset: Float32) -> Float32:
        return offset - float(self.lift) if self.lift else offset

    def scale_after(self, gain: Float32 | None) -> Float32:
        """The factor for sums of gradients that have this gain."""
        return ungained(self.unlifted(self.scale), gain)

    def gradient_unit(self, place: Place) -> Float32:
        return ungained(self.unlifted(Float32(1.0)), self.gain_in(place))

    def score_scales(self, place: Place) -> list[Float32]:
        return [self.scale_after(self.gain_in(place))] * 2

    def modify(self, place: Place, scores: cute.Tensor) -> None:
        if self.extras.modifier is not None:
            self.extras.modifier.modify(place, scores)

    def rescaled(self, by: Float32) -> "Softmax":
        """For scores that have this further factor, which is above 0."""
        extras, factor = self.extras, self.factor if self.bends else self.factor * by
        if (modifier := extras.modifier) is not None:
            unit = None if modifier.unit is None else modifier.unit / by
            extras = replace(extras, modifier=replace(modifier, scale=modifier.scale * by, unit=unit))
        return replace(self, factor=factor, unit=1.0 / factor, scale=self.scale * by, extras=extras)

    def sink_lead(self, head: Int32, offset: Float32, shift: Float32) -> Float32:
        """The log to base 2 of the sink's weight, measured as such a row measures its scores."""
        sink = ptx.asm("ld.global.nc.f32 %0, [%1];", self.extras.sinks + ptx.wide(head, 4), returns=[Float32])
        return ptx.real("fma.rn", -shift, self.factor, ptx.real("mul.rn", sink, math.log2(math.e))) - offset

    def sink_weight(self, head: Int32, row: Int32) -> Float32:
        offset, shift = ptx.load("global", self.stats.at(head, row), 2, Float32)
        return ptx.real(
            "min", ptx.real("ex2.approx", self.sink_lead(head, offset + float(self.lift), shift)), 1.0
        )

    def unexpected(self, total: Float32, head: Int32, row: Int32) -> Float32:
        """By how much the lifted sum of a row's gradients exceeds what it should be."""
        if self.extras.sinks is not None:
            expected = self.sink_weight(head, row) * ptx.load("global", self.deltas.at(head, row), 1, Float32)
        elif (dlse := self.extras.dlse) is not None:
            address = dlse + (ptx.wide(head, self.stats.rows) + row) * 4
            # A row that sees no key may have any gradient of its LSE.
            counts = (dlse != 0) & (ptx.load("global", self.stats.at(head, row) + 4, 1, Float32) != NO_MAX)
            own = ptx.asm("ld.global.nc.f32 %0, [%1];", address, returns=[Float32], when=counts)
            expected = gained(own, self.gain(head, row))
        else:
            return total
        return total - expected * 2.0**self.lift

    def row_stats(self, sweep: Tiling) -> tuple[RowStats, ...]:
        return (self.stats, self.deltas)[: sweep.by_keys * (1 + sweep.differentiates)]

    @property
    def bends(self) -> bool:
        return self.extras.modifier is not None and self.extras.modifier.bends

    @property
    def is_capped(self) -> bool:
        """If so, no score is large enough to need a shift."""
        return self.extras.modifier is not None and self.extras.modifier.is_cap

    @property
    def learns(self) -> bool:
        modifier = self.extras.modifier
        return modifier is not None and any(table.sums for table in modifier.program.tables)

    def follow(self, sweep: Tiling) -> RowState:
        return dropping(
            modifying(self.rows(sweep), sweep, self.extras.modifier, self), self.dropout_in(sweep)
        )

    def dropout_in(self, sweep: Tiling) -> Dropout | None:
        return self.extras.dropout

    def rows(self, sweep: Tiling) -> RowState:
        if sweep.by_keys:
            return Keys(self)
        if sweep.differentiates:
            return Queries.of(self)
        return Forward(self, pair(), pair())

    def probability(self, score: Float32, offset: Float32) -> tuple[Float32, Float32]:
        """Of a shifted score. Twice, since it is its own slope."""
        weight = _exp2(pairs.fma(score, self.factor, -offset))
        return weight, weight


def gained(x: Float32, gain: Float32 | None) -> Float32:
    return x if gain is None else x * gain


def ungained(x: Float32, gain: Float32 | None) -> Float32:
    """The exact inverse, since a gain is a power of two."""
    return x if gain is None else x * (0x7F000000 - gain.bitcast(Int32)).bitcast(Float32)


def pair(dtype: Any = Float32) -> cute.Tensor:
    """A register for each of the thread's rows."""
    registers = cute.make_rmem_tensor(2, dtype)
    registers.fill(0)
    return registers


def half_of(i: int) -> int:
    return i // 2 % 2


def _exp2(x: Float32) -> Float32:
    return pairs.special("ex2.approx.ftz", x)


def centred(weight_gradient: Any, gain: Float32 | None, delta: Float32) -> Any:
    return weight_gradient - delta if gain is None else pairs.fma(weight_gradient, gain, -delta)


def across_row(combine: Callable[[Any, Any], Any], x: Any) -> Any:
    for distance in (1, 2):
        x = combine(x, cute.arch.shuffle_sync_bfly(x, distance))
    return x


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
    softmax: Softmax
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
        decays = [_exp2((old - new) * factor) for new, old in zip(row_maxes, before, strict=True)]
        anchors = self.move_anchors(place, scores, row_maxes, rose, anchors)
        shifts = [self.shift_of(row_max) for row_max in row_maxes]
        _by_rows_if(_any_set(shifts), operator.sub, scores, shifts)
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
        return [_exp2((mark - self.row_max[half]) * self.softmax.factor) for half, mark in enumerate(marks)]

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
        rise = ptx.larger(lead, 0.0) + ptx.real("lg2.approx.ftz", 1.0 + _exp2(-ptx.real("abs", lead)))
        returns_lse = self.softmax.extras.dlse is not None  # which leaves the sink out, and has no backward
        return found._replace(
            total=found.total * _exp2(rise), offset=found.offset if returns_lse else found.offset + rise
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


def _any_set(shifts: Sequence[Float32 | Int32]) -> Boolean:
    return cute.arch.vote_any_sync(functools.reduce(operator.or_, (x.bitcast(Int32) for x in shifts)) != 0)


@cute.jit
def _by_rows_if(condition: Boolean, operation: Any, acc: cute.Tensor, own: list[Float32]) -> None:
    if condition:
        _by_rows(operation, acc, own)


def _by_rows(operation: Callable[..., Any], acc: cute.Tensor, own: list[Float32]) -> None:
    for i in range(cute.size(acc)):
        acc[i] = operation(acc[i], own[half_of(i)])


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
        _by_rows_if(moved, operator.mul, acc, decays)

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


@dataclass(frozen=True)
class QueryRows(RowState, TileWeights):
    """The rows of a backward by queries, which read their statistics in their first step."""

    softmax: Softmax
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
        return _any_set([self.shifts[half] for half in range(2)])

    def adjust(self, place: Any, scores: cute.Tensor, pending: Pending | None) -> None:
        _by_rows(operator.sub, scores, [self.shifts[half] for half in range(2)])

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
    def of(cls, softmax: Softmax) -> "Queries":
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


@dataclass(frozen=True)
class Keys(RowState):
    softmax: Softmax

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        return KeysTile(self.softmax, place, {}, self.softmax.gain_in(place) if scores is None else None)

    def needs_adjusting(self, place: Place) -> Boolean | None:
        return None if self.softmax.is_capped else _any_set(place.spread_row_stats(0, 1))

    def adjust(self, place: Place, scores: cute.Tensor, pending: Pending | None) -> None:
        for first in range(0, cute.size(scores), 8):
            shifts = place.row_stats(0, 1, first // 8)
            for i in range(first, first + 8):
                scores[i] = scores[i] - shifts[row_stat_of(i)]

    def value_scales(self, place: Place) -> list[Float32]:
        return [Float32(2.0**-self.softmax.lift)] * 2


@dataclass(frozen=True)
class KeysTile(TileWeights):
    softmax: Softmax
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


def row_stat_place(column: Int32) -> Int32:
    """A tile's first statistics precede its second ones, ordered so that one load gives a consumer four."""
    return (column & -15) | (column & 6) << 1 | (column & 8) >> 2


def row_stat_of(i: int) -> int:
    """Which of the four statistics that one load gives belongs to score `i`."""
    return i // 4 % 2 * 2 + i % 2
