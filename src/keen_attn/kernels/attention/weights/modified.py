"""A call's expression and its dropout, as wrappers around any weighting's rows and tiles.

Usually `Modifier.modify` changes a step's scores before the mask hides some. But the slope of an expression
that *bends* the scores would then take a register for each until its gradient is found. So a sweep that needs
that slope modifies *late*: each score as it is weighed, with -inf standing for a hidden one.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from keen_attn.kernels.attention.scoring import dense_tables, operations
from keen_attn.kernels.attention.scoring.bias_sums import BiasLearning
from keen_attn.kernels.attention.scoring.diagonals import DiagonalLearning, Windows, shared_nodes
from keen_attn.kernels.attention.scoring.dropout import Dropout, bit_of
from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates, Evaluation, Program
from keen_attn.kernels.attention.scoring.learning import Learning
from keen_attn.kernels.attention.weights.place import HopperPlace, Place, cells
from keen_attn.kernels.attention.weights.weighting import RowState, TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling
from keen_attn.kernels.specs.scoring import bias_read, by_distance, is_cap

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
        # All sweeps must find the same bits, and those that modify late have no windows.
        shares = sweep.family == "sm90" and not self.bends and shared_nodes(self.program.expression)
        own = dict(enumerate(cells(sweep)))
        modify = partial(self.modify_cells, origin, own, scores, sharing=sweep if shares else None)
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
        sharing: Tiling | None = None,
    ) -> None:
        """Any `words` are those of a dense bias. In a sweep that is `sharing`, the warp has `Windows`."""
        evaluation = Evaluation(self.program, origin, self.scale, paired)
        windows = None if sharing is None else Windows(self.program, origin, sharing)
        read = bias_read(self.program.expression)
        for i, cell in own.items():
            cell = cell._replace(product=scores[i]) if self.unit is None else cell
            if words and read is not None:
                halves = operations.halves(words[i // 2], evaluation.nodes[read].dtype)
                evaluation.assume(read, cell, partial(operator.getitem, halves, i % 2))
            if windows is not None:
                for node in windows.nodes:
                    evaluation.assume(node, cell, partial(windows.at, node, cell))
            if self.unit is None:
                scores[i] = self.score(evaluation, cell)
            elif (term := evaluation.value(self.result, cell)) is not None:
                scores[i] = ptx.real("fma.rn", term, self.unit, scores[i])

    @property
    def learners(self) -> list[int]:
        """The nodes whose tables get a gradient."""
        expression, tables = self.program.expression, self.program.tables
        reads = sorted(expression.sources([self.result]) & {*expression.find("table")})
        return [x for x in reads if tables[expression.nodes[x].slot].sums]

    def learns_in(self, sweep: Tiling) -> bool:
        """Only by keys are softmax's gradients exact."""
        return "dk" in sweep.outputs and bool(self.learners)

    def learning(self, evaluation: Evaluation, node: int, unit: Float32, place: Place) -> Any:
        """What adds up the gradient of one of the `learners` in a step."""
        if node == bias_read(self.program.expression):
            return BiasLearning(evaluation, node, unit, place.leads, place.sweep)
        if node in by_distance(self.program.expression):
            return DiagonalLearning(evaluation, node, unit, place.leads, place.sweep)
        return Learning(evaluation, node, unit, place.leads)

    def teach(self, learning: Any, evaluation: Evaluation, gradient: Float32, i: int, cell: Cell) -> None:
        """Give that its share of the gradient of score `i`."""
        slope = evaluation.slope(self.result, learning.place, cell)
        share = gradient * slope
        share = share if isinstance(slope, int) else ptx.select(gradient == 0, 0.0, share, Float32)
        learning.add(share, i, cell)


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
    if modifier is None or not (modifier.is_late(sweep) or modifier.learns_in(sweep)):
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
        self.place, self.cells, self.learns = place, cells(place.sweep), modifier.learns_in(place.sweep)
        self.unit = weighting.gradient_unit(place) if self.learns else None
        if self.is_late:
            self.evaluation = self._evaluate()
        self.slope_is_weight = inner.slope_is_weight and not self.is_late
        self.slopes: dict[int, Float32] = {}
        self.only_caps, self.is_cap = modifier.only_caps, modifier.is_cap
        # Where no one needs a gradient before its chain rule, the two slopes take one register.
        self.joins_slopes = place.sweep.by_keys and not self.learns

    def _evaluate(self) -> Evaluation:
        return Evaluation(self.modifier.program, self.place.origin(), self.modifier.scale)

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
        if self.learns:
            self._learn(gradient, i)
        if self.is_late and not self.joins_slopes:
            self.inner.count(gradient := gradient * self.slopes[i], i)
        return gradient

    def _learn(self, gradient: Float32, i: int) -> None:
        modifier = self.modifier
        if i == 0:  # any earlier, their addresses would make the five-product sweep spill
            self.evaluation = self.evaluation if self.is_late else self._evaluate()
            self.learnings = [
                modifier.learning(self.evaluation, x, self.unit, self.place) for x in modifier.learners
            ]
        for learning in self.learnings:
            modifier.teach(learning, self.evaluation, gradient, i, self.cells[i])
            if i == len(self.cells) - 1:
                learning.close()


@dataclass(frozen=True)
class _DroppingRows(Wrapper):
    inner: RowState
    dropout: Dropout

    def open(self, place: Place, scores: cute.Tensor | None) -> Any:
        kept, sweep = self.dropout.kept(place.origin(), place.sweep), place.sweep
        return _DroppingTile(self.inner.open(place, scores), kept, sweep.by_keys, sweep.outputs != ("dq",))


@dataclass(frozen=True)
class _DroppingTile(Wrapper):
    inner: TileWeights
    kept: list[Int32]
    by_keys: Constexpr[bool]
    sums_values: Constexpr[bool]  # or else its weights are for the mean key, which drops none

    def thin(self, word: Int32, i: int) -> Int32:
        if not self.sums_values:
            return word
        # Two neighbouring bytes have the two bits. Shifted to their signs, those fill half a word each.
        byte, bit = divmod(bit_of(i, self.by_keys), 8)
        code = f"prmt.b32 %0, %1, 0, {0x9988 + byte * 0x1111};"
        return word & ptx.asm(code, self.kept[i // 32] << 7 - bit, returns=[Int32])

    def subtract_delta(self, weight_gradients: cute.Tensor) -> None:
        # In the order of the bits, one instruction turns seven of them into predicates.
        places = ((i // 32, bit_of(i, self.by_keys), i) for i in range(cute.size(weight_gradients)))
        for word, bit, i in sorted(places):
            keeps = self.kept[word] & Int32(Uint32(1 << bit)) != 0
            weight_gradients[i] = ptx.select(keeps, weight_gradients[i], 0.0, Float32)
        self.inner.subtract_delta(weight_gradients)
