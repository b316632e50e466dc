"""The factors, statistics and extras of a softmax, which the rows of all its sweeps read."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.scoring.dropout import Dropout
from keen_attn.kernels.attention.weights.modified import Modifier
from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.attention.weights.row_stats import NO_MAX, RowStats, exp2, gained, ungained
from keen_attn.kernels.device import pairs, ptx
from keen_attn.kernels.specs.attention import Tiling

_T = TypeVar("_T", bound="Terms")


@dataclass(frozen=True)
class Extras:
    modifier: Modifier | None = None
    dropout: Dropout | None = None
    sinks: Int64 | None = None  # fp32 `[heads]`
    dlse: Int64 | None = None  # fp32 `[heads, rows]`, or 0


@dataclass(frozen=True)
class Terms:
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

    def rescaled(self: _T, by: Float32) -> _T:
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

    def probability(self, score: Float32, offset: Float32) -> tuple[Float32, Float32]:
        """Of a shifted score. Twice, since it is its own slope."""
        weight = exp2(pairs.fma(score, self.factor, -offset))
        return weight, weight
