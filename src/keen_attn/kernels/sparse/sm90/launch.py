"""Sparse MLA on Hopper: a wide sweep whose rows are the heads of one query.

Keys and values are one gathered tile, so each step loads it once. The backward is one sweep too: the
accumulating warpgroups find `dq`, while the scorer multiplies out `dkv` for the step's keys and adds it to
their sums. The scorer also has the features past the values', of `dq` and of the mean key.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.schedule.stream import FIRST, LAST, Cue
from keen_attn.kernels.attention.sm90 import wide_sweep
from keen_attn.kernels.attention.sm90.wide_shared import WideShared
from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.sparse.gradients import Backward, SparseGradients
from keen_attn.kernels.sparse.selection import Selection, Work, own_rows
from keen_attn.kernels.sparse.sm90 import gather, scatter
from keen_attn.kernels.sparse.softmax import SparseCall
from keen_attn.kernels.specs.wide import HALF, PANEL, VALUE_DIM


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


@dataclass(frozen=True, kw_only=True)
class _Scattering(SparseGradients):
    unsent: scatter.Shares  # the last panel of the step before, which is added while the scores are found
    last: tuple[cute.Tensor, ...]  # any features past the values', of `dq` and of the mean key


@dataclass(frozen=True)
class Gathered(wide_sweep.Feed):
    shared: WideShared
    call: SparseCall

    copies_need_fence = True

    def initialise(self) -> None:
        """For one thread, before a block-wide barrier."""
        self.shared.initialise(gather.THREADS, gather.THREADS)

    def load(self) -> None:
        call = self.call
        out = call.given.out if isinstance(call.given, Backward) else None
        gather.Gatherer(call.selection, self.shared, call.kv, call.rows, out).run()

    def follow(self) -> RowState:
        rows, extra = self.call.given.follow(), self.shared.sweep.width - VALUE_DIM
        if isinstance(rows, SparseGradients):
            last = (tiles.accumulator(extra), tiles.accumulator(extra)) if extra else ()
            return _Scattering(**vars(rows), unsent=scatter.Shares.empty(), last=last)
        return rows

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
    def hide(self, place: Any, scores: cute.Tensor, seen: list[Int32]) -> None:
        if seen[0] | seen[1] != 0:
            own = [word >> (ptx.lane() & 3) for word in seen]
            for i in cutlass.range_constexpr(cute.size(scores)):
                scores[i] = ptx.select(own[i % 2] & (1 << i // 4 * 4) == 0, scores[i], -math.inf, Float32)

    def close(self, rows: RowState, place: Any) -> list[Float32]:
        return rows.corrections(place)[0] if isinstance(rows, SparseGradients) else rows.value_scales(place)

    def scatter(self, rows: RowState, step: Cue, count: Int32) -> None:
        shared, sums = self.shared, self.call.sums
        assert sums is not None and isinstance(rows, _Scattering)
        left = shared.handoff_tile(count), shared.weight_tile()

        def operands(panel: int) -> scatter.Pairs:
            """The sums of the last features run beside one panel's product, and end with it."""
            if rows.last and panel == 2:
                keys = shared.kept_tile(1, count).take_features(HALF, PANEL)
                for own, tile in zip(rows.last, left, strict=True):
                    tiles.multiply(own, [(tile, keys)], (False, True), ~step.has(FIRST))
            if rows.last and panel == 3:
                shared.kept[1].release(count)
            sides = range(2 if panel * PANEL < VALUE_DIM else 1)
            return [(left[i], shared.row_tile(i, step.item).take_panel(panel)) for i in sides]

        def release_rows() -> None:
            for channel in shared.rows:
                channel.release(step.item, when=step.has(LAST))

        keys = [ptx.load("shared", shared.step_data(count) + row * 4) for row in own_rows()]
        factor = rows.inverse_gain[0] if shared.dtype is cutlass.Float16 else None
        scatter.add_all_but_last(sums, rows.unsent, keys, operands, factor, release_rows)
        if rows.last:
            _write_last_features_if(step.has(LAST), rows, self.place(step, count))

    def start_scores_and_scatter(self, rows: Any, scores: cute.Tensor, step: Cue, count: Int32) -> None:
        queries, halves = self.shared.row_tile(0, step.item), self.shared.sweep.halves
        keys = [
            self.shared.kept_tile(half, count).take_panel(panel)
            for half, (_, width) in enumerate(halves)
            for panel in range(width // PANEL)
        ]
        assert len(keys) >= 2 * scatter.SHARES, "or some shares would never be added"
        for panel, tile in enumerate(keys):
            if panel in range(0, 2 * scatter.SHARES, 2):
                rows.unsent.add_last(self.call.sums, panel // 2)
            tiles.multiply(scores, [(queries.take_panel(panel), tile)], (False, False), panel > 0)

    def finish(self, rows: RowState) -> None:
        if isinstance(rows, _Scattering):
            assert self.call.sums is not None
            rows.unsent.add_last(self.call.sums)

    def write(self, acc: cute.Tensor, first_feature: int, factors: list[Float32], step: Cue) -> None:
        place, given = _Place(self.call.selection, step), self.call.given
        if not self.shared.sweep.scatters:
            return given.write(place, acc, first_feature, factors)
        for first in range(0, cute.size(acc) * 2, 32):  # no more of `out` fits in the registers
            given.write(place, tiles.take_columns(acc, first, 32), first_feature + first, factors)


@cute.jit
def _write_last_features_if(ends: Boolean, rows: _Scattering, place: _Place) -> None:
    if ends:
        rows.given.write_last(place, rows.last[0], rows.last[1], VALUE_DIM, rows.corrections(place)[1])


@cute.kernel
def _sweep(call: SparseCall, feed: cutlass.Constexpr[type[Gathered]]) -> None:
    base = ptx.lone_shared_base if cutlass.const_expr(call.spec.sweep.scatters) else ptx.shared_base
    shared = WideShared.at(base(), call.spec.sweep, call.kv.dtype)
    if ptx.thread() == 0:
        feed(shared, call).initialise()
    cute.arch.sync_threads()
    ptx.await_predecessor(call.chains)
    wide_sweep.run(feed(shared, call))


def launch(call: SparseCall, stream: Any) -> None:
    launch_sweep(call, Gathered, WideShared.at(0, call.spec.sweep, call.kv.dtype).end, stream)


def launch_sweep(call: SparseCall, feed: type[Gathered], shared_bytes: int, stream: Any) -> None:
    _sweep(call, feed).launch(
        grid=[call.selection.blocks, 1, 1],
        block=[wide_sweep.THREADS, 1, 1],
        smem=shared_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=call.chains,
    )
