"""HSTU's weights. Constant factors go on the fp32 accumulators, so that 16-bit weights do not underflow.

With h = x / 2 and t = tanh(h), silu(x) = h + h t takes one special-function operation. That leaves an
absolute error, which swamps the weight of a *faint* logit. It cannot show beside ordinary weights, so a warp
samples its tiles for those. If it finds none, it replaces each faint logit by one near 0 that has the same
weight, where the formula is precise.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32

from keen_attn.kernels.attention.weights.modified import Modifier, modifying
from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.attention.weights.weighting import Pending, RowState, TileWeights
from keen_attn.kernels.device import pairs, ptx
from keen_attn.kernels.specs.attention import Tiling

# Logits between the first two are faint. Beyond the second, a weight is 0 in any case.
_FAINT, _VANISHING, _HIDDEN = -7.0, -100.0, -256.0
_ORDINARY = -4.0
# A logit nearer to 0 than the first has no weight to speak of either. If most threads have one beyond the
# second, their weights outweigh the errors of so many steps, which are not sampled.
_LEAST, _AMPLE, _COVERED_STEPS = 2.0**-13, 2.0**-2, 8
_BATCH = 8  # scores that are mended in one round


@dataclass(frozen=True)
class Silu:
    half_alpha: Float32
    hidden: Float32  # a score whose weight and gradient are exactly 0
    value_scale: Float32  # for sums of weights times values
    score_scale: Float32  # for sums of `gradient` times queries or keys
    grouped: Boolean  # whether query heads share key heads

    @classmethod
    def of(cls, alpha: Float32, scale: Float32, grouped: Boolean) -> "Silu":
        # An alpha this small rounds every weight to 0, and every gradient of a score with it.
        vanishes = (alpha < 1e-34) & (alpha > -1e-34)
        hidden = ptx.select(vanishes, 0.0, Float32(_HIDDEN) / alpha, Float32)
        return cls(alpha * 0.5, hidden, scale, alpha * scale * 0.5, grouped)

    def modify(self, place: Place, scores: cute.Tensor) -> None:
        pass

    def row_stats(self, sweep: Tiling) -> tuple[Any, ...]:
        return ()

    def score_scales(self, place: Place) -> list[Float32]:
        return [self.score_scale] * 2

    def follow(self, sweep: Tiling) -> RowState:
        covered = cute.make_rmem_tensor(1, Int32)
        covered.fill(0)
        # By keys, the heads of a group take turns, and one head's weights say nothing of another's `dq`.
        return _Sampled(self, covered, ptx.select(self.grouped & sweep.adds_dq, 0, _COVERED_STEPS))


@dataclass(frozen=True)
class ExactSilu(Silu):
    """With two special functions and no branch, which lets a warp-level backward hide it behind a product."""

    def follow(self, sweep: Tiling) -> RowState:
        return _Exact(self)


@dataclass(frozen=True)
class ModifiedSilu(Silu):
    """Its scores are the logits. It is exact, since a tile's modified padding would fool a sample."""

    modifier: Modifier

    @classmethod
    def around(cls, silu: Silu, modifier: Modifier) -> "ModifiedSilu":
        return cls(
            Float32(0.5), Float32(-math.inf), silu.value_scale, silu.score_scale, silu.grouped, modifier
        )

    def modify(self, place: Place, scores: cute.Tensor) -> None:
        self.modifier.modify(place, scores)

    def gradient_unit(self, place: Place) -> Float32:
        return self.value_scale * 0.5

    def follow(self, sweep: Tiling) -> RowState:
        return modifying(_Floored(self), sweep, self.modifier, self)


@dataclass(frozen=True)
class _Exact(RowState, TileWeights):
    silu: Silu

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        return self

    def value_scales(self, place: Place) -> list[Float32]:
        return [self.silu.value_scale] * 2

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        """The slope is 2 silu'."""
        half = score * self.silu.half_alpha
        twice_sigmoid = ptx.real("rcp.approx.ftz", _exponential(half, -2) * 0.5 + 0.5)
        weight = half * twice_sigmoid
        return weight, weight * (2.0 - twice_sigmoid) + twice_sigmoid

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        return weight_gradient * slope


@dataclass(frozen=True)
class _Floored(_Exact):
    takes_pairs = False

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        """A logit of -inf would make NaN."""
        return super().weigh(ptx.real("max.NaN", score, _HIDDEN), i)


@dataclass(frozen=True)
class _Sampled(_Exact):
    covered: cute.Tensor  # how many steps the last sample still vouches for
    coverage: Int32  # and how many it does at first

    def needs_adjusting(self, place: Place) -> Boolean:
        return place.first | (self.covered[0] <= 0)

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        self.covered[0] = self.covered[0] - 1
        return self

    def adjust(self, place: Place, scores: cute.Tensor, pending: Pending | None) -> None:
        lanes = cute.arch.vote_ballot_sync(_has_ordinary(self.silu, scores, _AMPLE))
        ample = cute.arch.popc(lanes) >= 16
        if pending is not None:
            ample = pending.unanimous(ample)
        self.covered[0] = ptx.select(ample, self.coverage, 0)
        ptx.choose(~ample, lambda: _mend_if_faint(self.silu, scores, pending and pending.wait()))

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        """The slope is 2 silu' - 1."""
        half = score * self.silu.half_alpha
        tanh = pairs.special("tanh.approx", half)
        weight = half * tanh + half
        return weight, weight * (1.0 - tanh) + tanh

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        return weight_gradient * slope + weight_gradient


def _exponential(x: Float32, factor: float) -> Float32:
    return ptx.exp2(x * (factor * math.log2(math.e)))


def _has_ordinary(silu: Silu, scores: cute.Tensor, least: float) -> Boolean:
    """Of the thread's first and last score."""
    first, last = (
        (half > _ORDINARY / 2) & (ptx.real("abs", half) > least / 2)
        for half in (scores[i] * silu.half_alpha for i in (0, cute.size(scores) - 1))
    )
    return first | last


def _has_faint(silu: Silu, scores: cute.Tensor) -> Boolean:
    """Numbers of one sign have the order of their bits, so this is one instruction for each score."""
    first, end = ((silu.hidden * (logit / _HIDDEN)).bitcast(Int32) for logit in (_FAINT, _VANISHING))
    nearest = Int32(-1)
    for i in range(cute.size(scores)):
        nearest = ptx.asm("min.u32 %0, %1, %2;", nearest, scores[i].bitcast(Int32) - first, returns=[Int32])
    return Uint32(nearest) < Uint32(end - first)


@cute.jit
def _mend_if_faint(silu: Silu, scores: cute.Tensor, weight_gradients: Constexpr[Any]) -> None:
    """In rounds, since a main loop is slower for the mere length of the code that it jumps over."""
    if not cute.arch.vote_any_sync(_has_ordinary(silu, scores, _LEAST)):
        if cute.arch.vote_any_sync(_has_faint(silu, scores)):
            for _ in cutlass.range(cute.size(scores) // _BATCH, unroll=1):
                _mend_batch(silu, scores, weight_gradients)


def _mend_batch(silu: Silu, scores: cute.Tensor, weight_gradients: cute.Tensor | None) -> None:
    """Mend the first scores, and move them to the end.

    A stand-in's slope is not the faint logit's, so the gradient of its weight makes up for that.
    """
    for i in range(_BATCH):
        half = scores[i] * silu.half_alpha
        exponential, is_faint = _exponential(half, 2), half < _FAINT / 2
        # To 1e-4, this factor stands for the sigmoid's divisor and for the stand-in's own curvature.
        bend = 1.0 - 1.74 * half * exponential
        ratio = 2.0 * exponential * bend
        scores[i] = ptx.select(is_faint, scores[i] * ratio, scores[i], Float32)
        if weight_gradients is not None:
            ratio *= (1.0 + 2.0 * half) * bend
            weight_gradients[i] = ptx.select(is_faint, ratio, 1.0, Float32) * weight_gradients[i]
    for acc in (scores,) if weight_gradients is None else (scores, weight_gradients):
        values = [acc[i] for i in range(cute.size(acc))]
        for i, value in enumerate(values[_BATCH:] + values[:_BATCH]):
            acc[i] = value
