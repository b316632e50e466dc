"""What the anchored backward owes the gradient of a dense bias, once its heads have been judged.

In a head that stands, each peaked row's anchor gets the gradient that the sweep left out. In a head that is
redone, the sweep by queries finds the anchored sweep's terms again and takes them back. The sweep by keys
then adds the centered ones.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.attention.scoring.bias_sums import BiasSums
from keen_attn.kernels.attention.stages.leaks import LeakSums
from keen_attn.kernels.attention.stages.mean_keys import Deferred
from keen_attn.kernels.attention.stages.verdicts import CENTERED, Judge
from keen_attn.kernels.attention.weights.anchored import Anchored
from keen_attn.kernels.attention.weights.modified import Wrapper
from keen_attn.kernels.attention.weights.place import Place, cells
from keen_attn.kernels.attention.weights.softmax import RowStats, centred, half_of, ungained
from keen_attn.kernels.attention.weights.weighting import RowState, TileWeights
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling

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


class _RetractingTile(Wrapper):
    takes_pairs = False

    def __init__(self, inner: TileWeights, softmax: Relearning, place: Place) -> None:
        self.inner, self.softmax, self.place = inner, softmax, place

    def subtract_delta(self, weight_gradients: cute.Tensor) -> None:
        softmax, place = self.softmax, self.place
        assert softmax.extras.modifier is not None
        self.sums, self.origin = BiasSums.of(softmax.extras.modifier.program, place.sweep), place.origin()
        self.plane, self.cells = self.sums.plane(self.origin.batch, self.origin.head), cells(place.sweep)
        self.gain, self.unit = softmax.gain_in(place), -softmax.gradient_unit(place)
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
        term = slope * centred(weight_gradient, self.gain, delta) * self.unit
        query, key = self.origin.query + cell.query, self.origin.key + cell.key
        self.sums.add(self.plane, query, key, term, exists & (anchor != cell.key))
        return self.inner.gradient(slope, weight_gradient, i)


def add_anchors(softmax: Anchored, leaks: LeakSums, judge: Judge, sums: BiasSums, stream: Any) -> None:
    _add(softmax, leaks, judge, sums).launch(grid=[judge.blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream)


@cute.kernel
def _add(softmax: Anchored, leaks: LeakSums, judge: Judge, sums: BiasSums) -> None:
    index = ptx.divide(ptx.block(), judge.problem.heads)
    head, sequence = ptx.block() - index * judge.problem.heads, judge.problem.sequence(index)
    stands = ptx.load("global", judge.verdicts.at(index, head)) != CENTERED
    for query in cutlass.range(ptx.thread(), ptx.select(stands, sequence.len_q, 0), _THREADS, unroll=1):
        row = sequence.q_start + query
        key = ptx.load("global", softmax.deltas.at(head, row) + 4) - sequence.k_start
        if cutlass.Uint32(key) < cutlass.Uint32(sequence.len_k):
            _add_anchor(softmax, leaks, sums, (index, head, query, key), row)


def _add_anchor(
    softmax: Anchored, leaks: LeakSums, sums: BiasSums, at: tuple[Int32, ...], row: Int32
) -> None:
    index, head, query, key = at
    leak = softmax.unexpected(ptx.load("global", leaks.leak_at(head, row), 1, Float32), head, row)
    sums.add(
        sums.plane(index, head), query, key, -ungained(softmax.unlifted(leak), softmax.gain(head, row)), None
    )
