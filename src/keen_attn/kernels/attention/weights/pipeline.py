"""The score pipeline, which every sweep of every family runs between its products.

1. `Weighting.modify` changes the scores, and the mask then hides some. See `modified` for the exception.
2. `RowState.adjust` handles rare cases, and `RowState.open` gives the step's `TileWeights`.
3. A forward sweep calls `weigh`, and a backward sweep `TileWeights.subtract_delta` and `differentiate`.
   They return words of two 16-bit values in the order of a left operand.

To hide arithmetic behind a product, a sweep may do the first scores *early*. With `paired`, two scores share
each instruction, as Blackwell allows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.attention.weights.weighting import TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.pairs import Pair

Values = Any  # an accumulator, or a list in its order


def _apply(function: Callable[..., Any], operands: Sequence[Values], i: int, paired: bool) -> Any:
    """`function` of elements `i` and `i + 1`. It returns a tuple, and so does this: of two values each."""
    if paired:
        results = function(*(Pair(x[i], x[i + 1]) for x in operands), i)
        return tuple((pair.low, pair.high) for pair in results)
    return tuple(zip(*(function(*(x[j] for x in operands), j) for j in (i, i + 1)), strict=True))


def weigh_early(
    tile: TileWeights, scores: cute.Tensor, count: int, start: int = 0, paired: bool = False
) -> None:
    """Replace scores by their fp32 weights."""
    for i in range(start, count, 2):
        scores[i], scores[i + 1] = _apply(tile.weigh, [scores], i, paired and tile.takes_pairs)[0]


def weigh(
    tile: TileWeights, scores: cute.Tensor, dtype: Any, early: int = 0, paired: bool = False
) -> list[Int32]:
    """All the weights of a forward step, which this ends."""
    weigh_early(tile, scores, cute.size(scores), early, paired)
    words = []
    for i in range(0, cute.size(scores), 2):
        word = ptx.pack(dtype, scores[i], scores[i + 1])
        tile.tally(word, dtype, i)
        words.append(tile.thin(word, i))
    tile.close()
    return words


def weigh_for_backward(
    tile: TileWeights, scores: cute.Tensor, dtype: Any, indices: range, paired: bool = False
) -> list[Int32]:
    """The weights of those scores, which this replaces by their slopes."""
    words = []
    for i in indices[::2]:
        weights, (scores[i], scores[i + 1]) = _apply(tile.weigh, [scores], i, paired and tile.takes_pairs)
        words.append(tile.thin(ptx.pack(dtype, *weights), i))
    return words


def weigh_ahead(tile: TileWeights, scores: cute.Tensor, dtype: Any, count: int) -> Callable[[], list[Int32]]:
    """`weigh_for_backward` of the first scores. Where it spares registers, rounding waits for the call."""
    if not tile.slope_is_weight:
        words = weigh_for_backward(tile, scores, dtype, range(count))
        return lambda: words
    weigh_early(tile, scores, count)
    return lambda: [tile.thin(ptx.pack(dtype, scores[i], scores[i + 1]), i) for i in range(0, count, 2)]


def chain(
    tile: TileWeights, slopes: Values, weight_gradients: Values, dtype: Any, i: int, paired: bool = False
) -> Int32:
    """The gradients of scores `i` and `i + 1`."""

    def gradient(slope: Float32, weight_gradient: Float32, j: int) -> tuple[Float32]:
        return (tile.gradient(slope, weight_gradient, j),)

    word = ptx.pack(dtype, *_apply(gradient, [slopes, weight_gradients], i, paired and tile.takes_pairs)[0])
    tile.tally(word, dtype, i)
    return word


def differentiate(
    tile: TileWeights,
    scores: cute.Tensor,
    weight_gradients: Values,
    dtype: Any,
    early: Sequence[Int32] = (),
    paired: bool = False,
) -> tuple[list[Int32], list[Int32]]:
    """The weights and the scores' gradients of a backward step. `early` came from `weigh_for_backward`."""
    weights, gradients = list(early), []
    for i in range(0, cute.size(scores), 2):
        if i >= 2 * len(early):
            weights += weigh_for_backward(tile, scores, dtype, range(i, i + 2), paired)
        gradients.append(chain(tile, scores, weight_gradients, dtype, i, paired))
    return weights, gradients
