"""The compute warps: they turn each job's scores into 16-bit weights, and write the finished sums.

A row belongs to one warp for good. With two parts of 128 rows each warpgroup has a part, and a warp both
bands of its quarter. With one part, each has a band of every quarter. A tile of 64 rows has one warpgroup.

Once an item has its last scores, no product reads its held rows. The warps replace them with the next item's
before they weigh those scores, since the products of the next item start before the last sums.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.stream import CARRIES, DONE, LAST, LOADS, PARTIAL, STORES, Cue
from keen_attn.kernels.attention.sm90.consumer import Consumer, WarpgroupPlace
from keen_attn.kernels.attention.sm100.shared import Shared
from keen_attn.kernels.attention.stages.splits import SplitSums
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.weighting import Pending, RowState, TileWeights, Weighting
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.pairs import Pair
from keen_attn.kernels.device.sm100 import memory
from keen_attn.kernels.device.tensors import GlobalTensor

_CHUNK = 64  # columns of sums that are in registers at once


@dataclass(frozen=True)
class Results:
    outputs: tuple[GlobalTensor, ...]  # one for each accumulator but a mean key
    split_sums: SplitSums | None


@dataclass(frozen=True)
class Compute:
    plan: Plan
    shared: Shared
    weighting: Weighting
    results: Results
    base: Int32  # of tensor memory
    warp: Int32  # among the compute warps

    @property
    def part(self) -> Any:
        return self.warp >> 2 if self.shared.sweep.row_parts > 1 else 0

    def job(self, count: Int32) -> Int32:
        return count * self.shared.sweep.row_parts + self.part

    def bands(self) -> list[tuple[Consumer, Int32]]:
        """Each with the address of its lanes."""
        shared: Any = self.shared
        rows, quarter = shared.sweep.tile_rows, self.warp & 3
        if rows == 256:
            places = [(self.warp * 2 + i, quarter * 2 + i) for i in range(2)]
        else:
            band = quarter * 2 + (self.warp >> 2)
            places = [(band if rows == 128 else quarter, band)]
        return [
            (Consumer(self.plan, shared, self.weighting, i, ptx.lane()), self.base + band * memory.BAND)
            for i, band in places
        ]

    @cute.jit
    def run(self) -> None:
        rows, count = self.follow(), Int32(0)
        self.hold_rows(count, Boolean(True))
        step = self.receive(count)
        while not step.has(DONE):
            self.hold_rows(count + 1, step.has(LAST))
            self.weigh(rows, step, count)
            if step.has(LAST):
                self.finish(rows, step, count)
            count += 1
            step = self.receive(count)

    def follow(self) -> list[RowState]:
        return [self.weighting.follow(self.plan.sweep) for _ in range(self.shared.sweep.row_parts)]

    def receive(self, count: Int32) -> Cue:
        self.shared.scores.wait(self.job(count))
        memory.after_barrier()
        return self.shared.stream.cue(count)

    def await_sums(self, count: Int32) -> None:
        self.shared.sums.wait(self.job(count))
        memory.after_barrier()

    @cute.jit
    def hold_rows(self, count: Int32, begins: Boolean) -> None:
        """For a step that `begins` an item, or ends the stream."""
        if cutlass.const_expr(any(self.shared.held)):
            if begins:
                self.shared.columns[0].wait(count)
                step = self.shared.stream.cue(count)
                if not step.has(DONE):
                    self.copy_rows(step.item)

    def copy_rows(self, item: Int32) -> None:
        shared, ((me, lanes),) = self.shared, self.bands()
        for i, held in enumerate(shared.held):
            if held:
                shared.rows[i].wait(item)
                band = shared.row_tile(i, item).take_rows(me.first_row(), 16)
                memory.copy_operand(lanes + shared.held_at(i), band.take_features(0, held))
                memory.await_stores()
                memory.before_barrier()
                shared.copies[i].publish(item)

    def weigh(self, rows: list[RowState], step: Cue, count: Int32) -> None:
        shared, sweep, bands, job = self.shared, self.shared.sweep, self.bands(), self.job(count)
        starts = [lanes + shared.scores_at(job, i) for i in range(len(shared.rows)) for _, lanes in bands]
        loaded = memory.load(starts, sweep.tile_columns)
        if sweep.shares_gradients:
            memory.before_barrier()
            shared.gradients.release(job)
        for (me, _), scores in zip(bands, loaded, strict=False):
            self.weighting.modify(WarpgroupPlace(me, step, count), scores)
        self.hide(loaded[: len(bands)], step)
        tiles = [
            _open(own, WarpgroupPlace(me, step, count), scores, loaded[1] if sweep.differentiates else None)
            for own, (me, _), scores in zip(rows, bands, loaded, strict=False)
        ]
        for tile, (_, lanes), scores in zip(tiles, bands, loaded, strict=False):
            if sweep.differentiates:
                tile.subtract_delta(loaded[1])
                lefts = list(pipeline.differentiate(tile, scores, loaded[1], shared.dtypes[0], paired=True))[
                    ::-1
                ]
            else:
                lefts = [pipeline.weigh(tile, scores, shared.dtypes[1], paired=True)]
            for index in range(len(sweep.summed)):
                memory.store_operand(lanes + shared.weights_at(job, index), lefts[index])

        # Every phase of a barrier is waited for, so that its parity cannot come round again unseen.
        self.await_sums(count - 1)
        for tile, (_, lanes) in zip(tiles, bands, strict=True):
            if (decays := tile.decays()) is not None:
                self.rescale(lanes, *decays)
        ptx.choose(step.has(CARRIES), lambda: self.carry(rows, step))
        memory.await_stores()
        memory.before_barrier()
        shared.scores.release(job)

    @cute.jit
    def hide(self, scores: list[cute.Tensor], step: Cue) -> None:
        """As a loop of one round. The assembler turns a branch into predicates, which every step pays for."""
        rounds = ptx.asm(f"and.b32 %0, %1, {PARTIAL};", step.word, returns=[Int32])
        for _ in cutlass.range(0, rounds, PARTIAL, unroll=1):
            self._hide(scores, step)

    def _hide(self, scores: list[cute.Tensor], step: Cue) -> None:
        for (me, _), own in zip(self.bands(), scores, strict=True):
            me.hide_unseen(own, me.seen_in_step(step))

    @cute.jit
    def rescale(self, lanes: Int32, moved: Boolean, decays: list[Float32]) -> None:
        if moved:
            if cute.arch.vote_any_sync(~((decays[0] == 1.0) & (decays[1] == 1.0))):
                first = lanes + self.shared.sums_at(self.part, 0)
                for address in cutlass.range(first, first + self.shared.sum_width(1), _CHUNK, unroll=1):
                    _scale(address, decays)

    def carry(self, rows: list[RowState], step: Cue) -> None:
        memory.await_stores()  # of the rescaled sums
        for own, (me, lanes) in zip(rows, self.bands(), strict=True):
            decays, feature = self.plan.carry.decays(own, me.first_row()), 0
            for index, operand in enumerate(self.shared.sweep.summed):
                width = self.shared.sum_width(operand)
                self.exchange(lanes + self.shared.sums_at(self.part, index), width, me, feature, decays, step)
                feature += width
            assert feature <= self.plan.carry.width

    @cute.jit
    def exchange(
        self, address: Int32, width: int, me: Consumer, feature: int, decays: Any, step: Cue
    ) -> None:
        for first in cutlass.range(0, width, _CHUNK, unroll=1):
            (acc,) = memory.load([address + first], _CHUNK)
            me.plan.carry.exchange(
                acc, me.first_row(), feature + first, decays, step.has(LOADS), step.has(STORES)
            )
            memory.store(address + first, acc)

    def finish(self, rows: list[RowState], step: Cue, count: Int32) -> None:
        shared, sweep = self.shared, self.shared.sweep
        self.await_sums(count)
        for own, (me, lanes) in zip(rows, self.bands(), strict=True):
            place = WarpgroupPlace(me, step, count)
            for index, out in enumerate(self.results.outputs):
                of_scores, operand = sweep.differentiates and index == 0, sweep.summed[index]
                scales = self.weighting.score_scales(place) if of_scores else own.value_scales(place)
                for first in range(0, shared.sum_width(operand), _CHUNK):
                    indices = range(index, index + 1 + own.needs_mean)
                    accs = memory.load(
                        [lanes + shared.sums_at(self.part, i) + first for i in indices], _CHUNK
                    )
                    if own.needs_mean:
                        own.correct(place, *accs)
                    feature = shared.first_feature(operand) + first
                    place.write_or_split(out, self.results.split_sums, own, accs[0], scales, feature)


def _open(
    rows: RowState, place: WarpgroupPlace, scores: cute.Tensor, weight_gradients: cute.Tensor | None
) -> TileWeights:
    if weight_gradients is None:
        rows.adjust_if_needed(place, scores)
        return rows.open(place, scores)
    tile = rows.open(place, None)
    rows.adjust_if_needed(place, scores, Pending(cute.arch.vote_all_sync, lambda: weight_gradients))
    return tile


def _pair(acc: cute.Tensor, i: int) -> Pair:
    return Pair(acc[i], acc[i + 1])


def _scale(address: Int32, factors: list[Float32]) -> None:
    (acc,) = memory.load([address], _CHUNK)
    for i in range(0, cute.size(acc), 2):
        scaled = _pair(acc, i) * factors[i // 2 % 2]
        acc[i], acc[i + 1] = scaled.low, scaled.high
    memory.store(address, acc)
