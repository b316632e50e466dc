"""How scores become weights, and how that is differentiated. Kernels call this while tracing.

`pipeline` says in which order, and `place` how a thread's scores are numbered. `weigh` and `gradient` also
take a `Pair` of the scores `i` and `i + 1`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling


class Pending(NamedTuple):
    """Products that may still run while scores are adjusted."""

    unanimous: Callable[[Boolean], Boolean]  # among the threads that share those products
    wait: Callable[[], cute.Tensor | None]  # gives the gradients of the weights, if the sweep has them


class TileWeights:
    """A weighting during one step. Its methods are called in this order, and most may do nothing."""

    takes_pairs = True
    slope_is_weight = False  # if it is, a weight takes no register of its own until it is rounded

    def from_column(self, first: int) -> "TileWeights":
        """The same step for scores that count from a later multiple of 16 columns."""
        raise NotImplementedError

    def shifted(self, score: Float32, i: int) -> Float32:
        """What `RowState.adjust` would have made of a score that is modified late."""
        return score

    def weigh(self, score: Float32, i: int) -> tuple[Float32, Float32]:
        """The weight, and the slope that `gradient` needs."""
        raise NotImplementedError

    def bend(self, weight: Float32, slope: Float32, i: int) -> Float32:
        """What the next product takes in that weight's place, given the slope of the late modification."""
        return weight

    def decays(self) -> tuple[Boolean, list[Float32]] | None:
        """If earlier steps' sums may have to shrink to this one's scale: whether they do, and by how much."""
        return None

    def rescale(self, acc: cute.Tensor) -> None:
        """Apply those. Later scores may be weighed after this."""

    def read_deltas(self, count: int) -> None:
        """Start reading what `subtract_delta` needs for the first `count` scores."""

    def subtract_delta(self, weight_gradients: cute.Tensor) -> None:
        """Change the gradients of the weights in place."""

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        raise NotImplementedError

    def count(self, gradient: Float32, i: int) -> None:
        """See that gradient once it has been multiplied by the slope of a late modification."""

    def tally(self, word: Int32, dtype: Any, i: int) -> None:
        """See weights `i` and `i + 1` once rounded, or in a `GradientSweep`, the scores' gradients."""

    def thin(self, word: Int32, i: int) -> Int32:
        """The rounded weights `i` and `i + 1`, less any that dropout takes."""
        return word

    def close(self) -> None:
        """End a step of a `ValueSweep`, or of a `GradientSweep` that adds to `dq`, while its products run."""


class RowState:
    """What a weighting remembers of a thread's rows from step to step."""

    needs_mean = False  # whether `correct` is to be called
    adjusts_together = True  # whether all warps with the same `Pending` need adjusting in the same steps

    def needs_adjusting(self, place: Place) -> Boolean | None:
        """For a whole warp. It is None if the answer is always no."""
        return None

    def adjust(self, place: Place, scores: cute.Tensor, pending: Pending | None) -> None:
        """Change the scores in place once they are hidden, and perhaps their weights' gradients too."""

    def adjust_if_needed(self, place: Place, scores: cute.Tensor, pending: Pending | None = None) -> None:
        if (needed := self.needs_adjusting(place)) is not None:
            ptx.choose(needed, lambda: self.adjust(place, scores, pending))

    def open(self, place: Place, scores: cute.Tensor | None) -> TileWeights:
        """Begin a step: a `GradientSweep` before it has the scores, and a `ValueSweep` after `adjust`."""
        raise NotImplementedError

    def value_scales(self, place: Place) -> list[Float32]:
        """End the rows, and give each its factor for sums of weights times values."""
        raise NotImplementedError

    def save(self, place: Place, acc: cute.Tensor, scales: list[Float32]) -> list[Float32]:
        """A `ValueSweep` is about to write its rows. This may apply their scales, and gives the rest."""
        return scales

    def marks(self) -> list[Float32] | None:
        """If steps rescale the sums, what each row's present scale follows from."""
        return None

    def decays_since(self, marks: Sequence[Float32]) -> list[Float32]:
        raise NotImplementedError

    def leaks(self, place: Place) -> list[tuple[Float32, Float32]]:
        """End the rows of a sweep by queries without `correct`, and give what `LeakSums` keeps of each."""
        raise NotImplementedError

    def correct(self, place: Place, dq: cute.Tensor, mean_key: cute.Tensor) -> None:
        """End the rows of a sweep by queries."""
        raise NotImplementedError


class Weighting(Protocol):
    @property
    def hidden(self) -> Float32:
        """A score whose weight and gradient are exactly 0."""

    def modify(self, place: Place, scores: cute.Tensor) -> None:
        """Change the scores in place, before the mask hides any."""

    def score_scales(self, place: Place) -> list[Float32]:
        """Each row's factor for sums of `gradient` times queries or keys."""

    def row_stats(self, sweep: Tiling) -> tuple[Any, ...]:
        """The `RowStats` that are to be loaded with the first column operand, and with the second."""

    def follow(self, sweep: Tiling) -> RowState: ...
