"""A call's expression and its dropout, as wrappers around any weighting's rows and tiles.

Usually `Modifier.modify` changes a step's scores before the mask hides some. But the slope of an expression
that *bends* the scores would then take a register for each until its gradient is found. So a sweep that needs
that slope modifies *late*: each score as it is weighed, with -inf standing for a hidden one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32

from keen_attn.kernels.attention.scoring import dense_tables, operations
from keen_attn.kernels.attention.scoring.bias_sums import BiasLearning
from keen_attn.kernels.attention.scoring.dropout import Dropout
from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates, Evaluation, Program
from keen_attn.kernels.attention.scoring.learning import Learning
from keen_attn.kernels.attention.weights.place import HopperPlace, Place, cells
from keen_attn.kernels.attention.weights.weighting import RowState, TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling
from keen_attn.kernels.specs.scoring import bias_read, is_cap

_TINY = 2.0**-149  # times a finite score it is too small to matter, and times -inf it is -inf


@dataclass(frozen=True)
class Modifier:
    program: Program
    scale: Float32
    # With this, the scale's inverse, scores stay unscaled. Adding 0 to a large one then changes no bit.
    unit: Float32 | None
    bends: Constexpr[bool]
    backward: Constexpr[bool]

    @property
    def result(self) -> int:
        return self.program.expression.find("modified")[0]

    @property
    def only_caps(self) -> bool:
        """Whether nothing but a soft cap bends the scores, so that every slope is finite."""
        expression = self.program.expression
        steps = {x.operation for i, x in enumerate(expression.nodes) if "score" in expression.inputs(i)}
        return steps - {"add"} == {"score", "soft_cap", "modified"}

    @property
    def is_cap(self) -> bool:
        """If so, its scores are the tanh alone, and the weighting's factor has the cap."""
        return is_cap(self.program.expression)

    @property
    def exponent_factor(self) -> Float32:
        """From a bent score to an exponent of 2."""
        nodes, factor = self.program.expression.nodes, Float32(math.log2(math.e))
        if not self.is_cap:
            return factor
        cap = nodes[nodes[nodes[self.result].arguments[0]].arguments[1]]
        return self.program.reals[cap.slot] * factor

    def score(self, evaluation: Evaluation, cell: Cell) -> Float32:
        if self.is_cap:
            return evaluation.tanh(evaluation.nodes[self.result].arguments[0], cell)
        return Float32(evaluation.value(self.result, cell))

    def is_late(self, sweep: Tiling) -> bool:
        return self.bends and self.backward and sweep.outputs != ("dv",)

    def modify(self, place: Place, scores: cute.Tensor) -> None:
        sweep, origin, paired = place.sweep, place.origin(), dense_tables.pairable(self.program.expression)
        modify = partial(self.modify_cells, origin, dict(enumerate(cells(sweep))), scores)
        if sweep.bias_stages:
            return modify(words=cast(HopperPlace, place).bias_words())
        if sweep.family == "sm90":
            dense_tables.prefetch(self.program, origin, sweep)
        if self.is_late(sweep):
            return
        if paired and sweep.family == "sm90" and not sweep.by_keys:
            ptx.choose(dense_tables.in_pairs(self.program, origin, sweep), lambda: modify(paired), modify)
        else:
            modify()

    def modify_cells(
        self,
        origin: Coordinates,
        own: dict[int, Cell],
        scores: cute.Tensor,
        paired: Sequence[int] = (),
        words: Sequence[Int32] = (),
    ) -> None:
        """Any `words` are those of a dense bias."""
        evaluation = Evaluation(self.program, origin, self.scale, paired)
        read = bias_read(self.program.expression)
        for i, cell in own.items():
            cell = cell._replace(product=scores[i]) if self.unit is None else cell
            if words and read is not None:
                evaluation.assume(
                    read, cell, operations.halves(words[i // 2], evaluation.nodes[read].dtype)[i % 2]
                )
            if self.unit is None:
                scores[i] = self.score(evaluation, cell)
            elif (term := evaluation.value(self.result, cell)) is not None:
                scores[i] = ptx.real("fma.rn", term, self.unit, scores[i])

    def learners(self, sweep: Tiling) -> list[int]:
        """The nodes whose tables get a gradient from this sweep. Only by keys are softmax's exact."""
        expression, tables = self.program.expression, self.program.tables
        reads = sorted(expression.sources([self.result]) & {*expression.find("table")})
        return [x for x in reads if "dk" in sweep.outputs and tables[expression.nodes[x].slot].sums]


class Wrapper:
    """It leaves all that it does not define to the wrapped object."""

    inner: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def from_column(self, first: int) -> TileWeights:
        raise NotImplementedError("the wrapped tile's answer would lose the wrapper")


def modifying(rows: RowState, sweep: Tiling, modifier: Modifier | None, weighting: Any) -> Any:
    """`weighting.gradient_unit(place)` is the factor that makes true gradients of the scores'."""
    if modifier is None or not (modifier.is_late(sweep) or modifier.learners(sweep)):
        return rows
    return (_LateRows if modifier.is_late(sweep) else _ModifiedRows)(rows, modifier, weighting)


def dropping(rows: RowState, dropout: Dropout | None) -> Any:
    return rows if dropout is None else _DroppingRows(rows, dropout)


@dataclass(frozen=True)
class _ModifiedRows(Wrapper):
    inner: RowState
    modifier: Modifier
    weighting: Any

    def open(self, place: Place, scores: cute.Tensor | None) -> Any:
        return _ModifiedTile(self.inner.open(place, scores), self.modifier, self.weighting, place)


@dataclass(frozen=True)
class _LateRows(_ModifiedRows):
    """Its tiles shift each score themselves."""

    def needs_adjusting(self, place: Place) -> None:
        return None

    def adjust_if_needed(self, *_: Any) -> None:
        pass


class _ModifiedTile(Wrapper):
    takes_pairs = False

    def __init__(self, inner: TileWeights, modifier: Modifier, weighting: Any, place: Place) -> None:
        self.inner, self.modifier, self.is_late = inner, modifier, modifier.is_late(place.sweep)
        self.evaluation, self.cells = (
            Evaluation(modifier.program, place.origin(), modifier.scale),
            cells(place.sweep),
        )
        bias, unit = bias_read(modifier.program.expression), partial(weighting.gradient_unit, place)
        self.learners = [
            BiasLearning(self.evaluation, x, unit(), place.leads, place.sweep)
            if x == bias
            else Learning(self.evaluation, x, unit(), place.leads)
            for x in modifier.learners(place.sweep)
        ]
        self.slope_is_weight = inner.slope_is_weight and not self.is_late
        self.slopes: dict[int, Float32] = {}
        self.only_caps, self.is_cap = modifier.only_caps, modifier.is_cap
        # Where no one needs a gradient before its chain rule, the two slopes take one register.
        self.joins_slopes = place.sweep.by_keys and not self.learners

    def weigh(self, product: Float32, i: int) -> tuple[Float32, Float32]:
        if not self.is_late:
            return self.inner.weigh(product, i)
        evaluation, result = self.evaluation, self.modifier.result
        cell = self.cells[i] = self.cells[i]._replace(product=product)
        score = self.modifier.score(evaluation, cell)
        if self.is_cap:
            score = operations.fma(product, _TINY, score)
        else:
            score = ptx.select(product == -math.inf, -math.inf, score, Float32)
        slopes = [evaluation.slope(result, x, cell) for x in evaluation.program.expression.find("score")]
        self.slopes[i] = Float32(sum(slopes[1:], slopes[0]) if slopes else 0)
        if not self.only_caps:  # where a score is hidden, others may give anything
            self.slopes[i] = ptx.select(score == -math.inf, 0.0, self.slopes[i], Float32)
        weight, slope = self.inner.weigh(score if self.is_cap else self.inner.shifted(score, i), i)
        if self.joins_slopes:
            return weight, slope * self.slopes[i]
        return self.inner.bend(weight, self.slopes[i], i), slope

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        gradient = self.inner.gradient(slope, weight_gradient, i)
        for learner in self.learners:
            own = self.evaluation.slope(self.modifier.result, learner.place, self.cells[i])
            share = gradient * own
            share = share if isinstance(own, int) else ptx.select(gradient == 0, 0.0, share, Float32)
            learner.add(share, i, self.cells[i])
            if i == len(self.cells) - 1:
                learner.close()
        if self.is_late and not self.joins_slopes:
            self.inner.count(gradient := gradient * self.slopes[i], i)
        return gradient


@dataclass(frozen=True)
class _DroppingRows(Wrapper):
    inner: RowState
    dropout: Dropout

    def open(self, place: Place, scores: cute.Tensor | None) -> Any:
        kept = self.dropout.kept(place.origin(), place.sweep)
        return _DroppingTile(self.inner.open(place, scores), kept, place.sweep.outputs != ("dq",))


@dataclass(frozen=True)
class _DroppingTile(Wrapper):
    inner: TileWeights
    kept: list[Int32]
    sums_values: Constexpr[bool]  # or else its weights are for the mean key, which drops none

    def keeps(self, i: int) -> Boolean:
        return self.kept[i // 32] & Int32(Uint32(1 << i % 32)) != 0

    def thin(self, word: Int32, i: int) -> Int32:
        if self.sums_values:
            word = ptx.select(self.keeps(i), word, word & -0x10000)
            word = ptx.select(self.keeps(i + 1), word, word & 0xFFFF)
        return word

    def subtract_delta(self, weight_gradients: cute.Tensor) -> None:
        for i in range(cute.size(weight_gradients)):
            weight_gradients[i] = ptx.select(self.keeps(i), weight_gradients[i], 0.0, Float32)
        self.inner.subtract_delta(weight_gradients)
