"""What the anchored backward owes the gradient of a dense bias or a table, once its heads are judged.

In a head that stands, each peaked row's anchor gets the gradient that the sweep left out. In a head that is
redone, the sweep by queries finds the anchored sweep's terms again and takes them back. The sweep by keys
then adds the centered ones.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.scoring.bias_sums import BiasSums
from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates, Evaluation
from keen_attn.kernels.attention.scoring.learning import Learning
from keen_attn.kernels.attention.stages.leaks import LeakSums
from keen_attn.kernels.attention.stages.mean_keys import Deferred
from keen_attn.kernels.attention.stages.verdicts import CENTERED, Judge
from keen_attn.kernels.attention.weights.anchored import Anchored
from keen_attn.kernels.attention.weights.modified import Wrapper
from keen_attn.kernels.attention.weights.place import Place, cells
from keen_attn.kernels.attention.weights.row_registers import half_of
from keen_attn.kernels.attention.weights.row_stats import RowStats, centred, ungained
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.attention.weights.weighting import RowState, TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling
from keen_attn.kernels.specs.scoring import bias_read

_THREADS = 1024


@dataclass(frozen=True)
class Relearning(Deferred):
    anchored_deltas: RowStats

    def rows(self, sweep: Tiling) -> Any:
        rows = super().rows(sweep)
        return _RetractingRows(rows, self) if sweep.outputs == ("dq",) else rows


@dataclass(frozen=True)
class _RetractingRows(Wrapper):
    inner: RowState
    softmax: Relearning

    def open(self, place: Place, scores: cute.Tensor | None) -> Any:
        return _RetractingTile(self.inner.open(place, scores), self.softmax, place)


class _Sums:
    """Of all that learns, for the scores of a `place`, or with none for a thread's single score."""

    def __init__(
        self, softmax: Softmax, origin: Coordinates, unit: Float32, sweep: Tiling, place: Place | None = None
    ) -> None:
        assert softmax.extras.modifier is not None
        self.modifier = modifier = softmax.extras.modifier
        self.evaluation, self.unit = Evaluation(modifier.program, origin, modifier.scale), unit
        bias = bias_read(modifier.program.expression)
        self.bias = BiasSums.of(modifier.program, sweep) if bias in modifier.learners else None
        self.plane = self.bias and self.bias.plane(origin.batch, origin.head)
        self.tables = [
            Learning(self.evaluation, x, unit, None)
            if place is None
            else modifier.learning(self.evaluation, x, unit, place)
            for x in modifier.learners
            if x != bias
        ]

    def add(self, gradient: Float32, i: int, cell: Cell, when: Boolean) -> None:
        if self.bias is not None:
            query, key = self.evaluation.origin.query + cell.query, self.evaluation.origin.key + cell.key
            self.bias.add(self.plane, query, key, gradient * self.unit, when)
        for table in self.tables:
            self.modifier.teach(table, self.evaluation, ptx.select(when, gradient, 0.0, Float32), i, cell)

    def close(self) -> None:
        for table in self.tables:
            table.close()


class _RetractingTile(Wrapper):
    takes_pairs = False

    def __init__(self, inner: TileWeights, softmax: Relearning, place: Place) -> None:
        self.inner, self.softmax, self.place = inner, softmax, place

    def subtract_delta(self, weight_gradients: cute.Tensor) -> None:
        softmax, place = self.softmax, self.place
        self.gain, self.cells = softmax.gain_in(place), cells(place.sweep)
        self.sums = _Sums(softmax, place.origin(), -softmax.gradient_unit(place), place.sweep, place)
        self.rows = []
        for head, row, exists in place.queries():
            delta, anchor = ptx.load(
                "global", softmax.anchored_deltas.at(head, ptx.select(exists, row, 0)), 2
            )
            self.rows.append(
                (delta.bitcast(Float32), anchor - place.first_key() - (ptx.lane() & 3) * 2, exists)
            )
        self.inner.subtract_delta(weight_gradients)

    def gradient(self, slope: Float32, weight_gradient: Float32, i: int) -> Float32:
        (delta, anchor, exists), cell = self.rows[half_of(i)], self.cells[i]
        term = slope * centred(weight_gradient, self.gain, delta)
        self.sums.add(term, i, cell, exists & (anchor != cell.key))
        if i == len(self.cells) - 1:
            self.sums.close()
        return self.inner.gradient(slope, weight_gradient, i)


def add_anchors(softmax: Anchored, leaks: LeakSums, judge: Judge, sweep: Tiling, stream: Any) -> None:
    _add(softmax, leaks, judge, sweep).launch(
        grid=[judge.blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream
    )


@cute.kernel
def _add(softmax: Anchored, leaks: LeakSums, judge: Judge, sweep: cutlass.Constexpr[Tiling]) -> None:
    index = ptx.divide(ptx.block(), judge.problem.heads)
    head, sequence = ptx.block() - index * judge.problem.heads, judge.problem.sequence(index)
    stands = ptx.load("global", judge.verdicts.at(index, head)) != CENTERED
    for query in cutlass.range(ptx.thread(), ptx.select(stands, sequence.len_q, 0), _THREADS, unroll=1):
        row = sequence.q_start + query
        key = ptx.load("global", softmax.deltas.at(head, row) + 4) - sequence.k_start
        if cutlass.Uint32(key) < cutlass.Uint32(sequence.len_k):
            _add_anchor(softmax, leaks, sweep, Coordinates(index, head, query, key), row)


def _add_anchor(softmax: Anchored, leaks: LeakSums, sweep: Tiling, at: Coordinates, row: Int32) -> None:
    leak = softmax.unexpected(ptx.load("global", leaks.leak_at(at.head, row), 1, Float32), at.head, row)
    sums = _Sums(softmax, at, -ungained(softmax.unlifted(Float32(1.0)), softmax.gain(at.head, row)), sweep)
    sums.add(leak, 0, Cell(0, 0), Boolean(True))
    sums.close()
