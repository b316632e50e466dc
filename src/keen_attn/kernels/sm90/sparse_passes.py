"""Sparse MLA on Hopper: a wide sweep whose rows are the heads of one query.

Keys and values are one gathered tile, so each step loads it once. The backward is one sweep too: the summers
find `dq`, while the scorer multiplies out `dkv` for the step's keys and adds it to their sums.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.fragments import write_row
from keen_attn.kernels.common.selection import Selection, Work, own_rows
from keen_attn.kernels.common.softmax import pair
from keen_attn.kernels.common.sparse_softmax import Backward, SparseCall, SparseForward, SparseGradients
from keen_attn.kernels.common.stream import FIRST, Cue
from keen_attn.kernels.common.weighting import Rows
from keen_attn.kernels.sm90 import gather, scatter, tiles, wide_sweep
from keen_attn.kernels.sm90.wide_shared import WideShared
from keen_attn.kernels.wide_specs import HALF, PANEL, VALUE_DIM


@dataclass(frozen=True)
class _Place:
    selection: Selection
    step: Cue

    @property
    def first(self) -> Boolean:
        return self.step.has(FIRST)

    def heads(self) -> tuple[Work, list[tuple[Int32, Boolean]]]:
        work = self.selection.work(self.step.item)
        return work, self.selection.own_heads(work)


@dataclass(frozen=True)
class _Gathered(wide_sweep.Feed):
    shared: WideShared
    call: SparseCall

    copies_need_fence = True

    def load(self) -> None:
        gather.Gatherer(self.call.selection, self.shared, self.call.kv, self.call.rows).run()

    def follow(self) -> Rows:
        given = self.call.given
        if isinstance(given, Backward):
            return SparseGradients(given, pair(), pair())
        return SparseForward(given.softmax, pair(), pair(), given.normalisers)

    def place(self, step: Cue, count: Int32) -> _Place:
        return _Place(self.call.selection, step)

    def hold(self, held: cute.Tensor, step: Cue) -> None:
        """Rows are independent in the forward, so those past the last head may repeat it."""
        work, heads = _Place(self.call.selection, step).heads()
        gather.hold_rows(held, [self.call.rows[0].at(work.query, head, HALF) for head, _ in heads])

    def seen(self, step: Cue, count: Int32) -> list[Int32]:
        """Of the even columns and the odd ones, a bit for each that is *hidden*."""
        lane = ptx.least(ptx.lane(), self.shared.sweep.tile_columns // 2 - 1)
        keys = ptx.load("shared", self.shared.step_data(count) + lane * 8, 2)
        return [cute.arch.vote_ballot_sync(key < 0) for key in keys]

    @cute.jit
    def hide(self, scores: cute.Tensor, step: Cue, seen: list[Int32]) -> None:
        if seen[0] | seen[1] != 0:
            own = [word >> (ptx.lane() & 3) for word in seen]
            for i in cutlass.range_constexpr(cute.size(scores)):
                scores[i] = ptx.select(own[i % 2] & (1 << i // 4 * 4) == 0, scores[i], -math.inf, Float32)

    def scatter(self, step: Cue, count: Int32) -> None:
        shared, sums = self.shared, self.call.sums
        assert sums is not None
        left = shared.handoff_tile(count), shared.weight_tile()

        def start(acc: cute.Tensor, panel: int) -> None:
            operands = range(2 if panel * PANEL < VALUE_DIM else 1)
            pairs: Any = [(left[i], shared.row_tile(i, step.item).take_panel(panel)) for i in operands]
            tiles.multiply(acc, pairs, (True, True), False)

        keys = [ptx.load("shared", shared.step_data(count) + row * 4) for row in own_rows()]
        scatter.add(sums, keys, start)

    def write(self, acc: cute.Tensor, first_feature: int, factors: list[Float32], step: Cue) -> None:
        (work, heads), out = _Place(self.call.selection, step).heads(), self.call.result
        for half, (head, exists) in enumerate(heads):
            address = out.at(work.row, head, first_feature + (ptx.lane() & 3) * 8)
            write_row(address, ptx.select(exists, HALF, 0), out.dtype, acc, half, factors[half])


@cute.kernel
def _sweep(call: SparseCall) -> None:
    shared = WideShared.at(ptx.shared_base(), call.spec.sweep, call.kv.dtype)
    if ptx.thread() == 0:
        shared.initialise(gather.THREADS, gather.THREADS)
    cute.arch.sync_threads()
    wide_sweep.run(_Gathered(shared, call))


def launch(call: SparseCall, stream: Any) -> None:
    _sweep(call).launch(
        grid=[call.selection.blocks, 1, 1],
        block=[wide_sweep.THREADS, 1, 1],
        smem=WideShared.at(0, call.spec.sweep, call.kv.dtype).end,
        min_blocks_per_mp=1,
        stream=stream,
    )
