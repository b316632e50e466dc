"""The consumers for heads so wide that 64 rows of their sums fill the registers of two warpgroups.

| Warps | Role |
| --- | --- |
| 0 to 3 | loaders, which differ between dense and gathered columns |
| 4 to 7 | `_Scorer`: `scores = rows[0] @ columns.T`, in a backward sweep also the weights' gradients |
| 8 to 15 | two `_Accumulator`s: `sums += weights @ kept columns`, each for half of the features |

The scorer hands each tile of weights to the accumulating warpgroups through shared memory, so no score is
found twice, and its arithmetic runs while they use the tensor cores. A `Feed` tells both roles where rows and
columns belong. `WideSweep` has the budget of registers, and `WideShared` the channels.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.attention.schedule.stream import DONE, FIRST, LAST, Cue
from keen_attn.kernels.attention.sm90.wide_shared import WideShared
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.row_registers import half_of
from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.specs.wide import HALF, PANEL

THREADS = 512
_PIECE = 128
_BY_FEATURES = False, False


class Feed:
    """Where a sweep's rows and columns come from, and where its sums go."""

    shared: WideShared
    copies_need_fence = False  # before the tensor cores read them. Those of TMA need none

    @property
    def scales_columns(self) -> bool:
        """Whether each 128 features of a kept column have a factor that their tile leaves out."""
        return False

    def start_scaled_scores(self, scores: cute.Tensor, rows: tiles.Tile, held: Any, count: Int32) -> None:
        """If so: find a forward's scores, but for a last group of products that is only started."""
        raise NotImplementedError

    def scaled_weights(self, first_feature: int, count: Int32) -> Iterator[cute.Tensor]:
        """And for an accumulating warpgroup: the step's weights, times the factors of each 128 features."""
        raise NotImplementedError

    def load(self) -> None:
        """The whole work of the first warpgroup."""
        raise NotImplementedError

    def follow(self) -> RowState:
        raise NotImplementedError

    def place(self, step: Cue, count: Int32) -> Any:
        """What the weighting is to know of a step."""
        raise NotImplementedError

    def hold(self, held: cute.Tensor, step: Cue) -> None:
        """Load the second half of the rows into registers."""
        raise NotImplementedError

    def seen(self, step: Cue, count: Int32) -> list[Int32]:
        """Whatever `hide` needs. This runs while the scores are found."""
        raise NotImplementedError

    def hide(self, place: Any, scores: cute.Tensor, seen: list[Int32]) -> None:
        """Modify the scores first."""
        raise NotImplementedError

    def close(self, rows: RowState, place: Any) -> list[Float32]:
        """End the scorer's two rows, and give a factor for each to `write`."""
        return rows.value_scales(place)

    def pass_on_decays(self, rows: RowState, step: Cue) -> None:
        """For the scorer, before it hands over a step: leave what `carry` needs to know of the rows."""

    def carry(self, acc: cute.Tensor, first_feature: int, step: Cue) -> None:
        """For an accumulating warpgroup, before it adds a step: do what that asks of the `Carry`."""

    def scatter(self, rows: RowState, step: Cue, count: Int32) -> None:
        """Find the gradients of the step's columns from the scorer's new tiles, and release the rows."""
        raise NotImplementedError

    def start_scores_and_scatter(self, rows: RowState, scores: cute.Tensor, step: Cue, count: Int32) -> None:
        """Start a step's scores, and meanwhile add what the last `scatter` has left."""
        raise NotImplementedError

    def finish(self, rows: RowState) -> None:
        """For the scorer, after its last step."""

    def write(self, acc: cute.Tensor, first_feature: int, factors: list[Float32], step: Cue) -> None:
        raise NotImplementedError


def _take_registers(count: int) -> None:
    at_launch = 2**16 // THREADS
    (cute.arch.setmaxregister_decrease if count < at_launch else cute.arch.setmaxregister_increase)(count)


@cute.jit
def run(feed: Feed) -> None:
    """For every thread, once the channels are initialised."""
    registers = feed.shared.sweep.registers
    group = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 7))
    if group == 0:
        _take_registers(registers[0])
        feed.load()
    elif group == 1:
        _take_registers(registers[1])
        _Scorer(feed).run()
    elif group == 2:
        _take_registers(registers[2])
        _Accumulator(feed, 0).run()
    else:
        _take_registers(registers[3])
        _Accumulator(feed, 1).run()


@dataclass(frozen=True)
class _Scorer:
    feed: Feed

    @cute.jit
    def run(self) -> None:
        shared, sweep, rows = self.feed.shared, self.feed.shared.sweep, self.feed.follow()
        held = tiles.operand(sweep.halves[1][1], shared.dtype) if cutlass.const_expr(sweep.holds) else None
        count = Int32(0)
        step = shared.receive(count)
        while not step.has(DONE):
            if cutlass.const_expr(sweep.differentiates):
                step = self.differentiate(rows, step, count)
            else:
                step = self.weigh(rows, step, count, held)
            count += 1
        shared.handoff.acquire(count)
        self.write_cue(step, count)
        shared.handoff.publish(count)
        self.feed.finish(rows)

    @cute.jit
    def open_rows(self, step: Cue, count: Int32, held: cute.Tensor | None) -> None:
        if step.has(FIRST):
            if cutlass.const_expr(held is not None):
                self.feed.hold(held, step)
            for operand in cutlass.range_constexpr(len(self.feed.shared.rows)):
                self.feed.shared.rows[operand].wait(step.item)
            if cutlass.const_expr(self.fences_ahead):
                self.await_kept(count)
                _show_to_products()

    @property
    def fences_ahead(self) -> bool:
        """Whether the fence in `hand_over` also serves the next columns, which a `lead` awaits anyway."""
        return self.feed.copies_need_fence and self.feed.shared.sweep.lead > 0

    def await_kept(self, count: Int32) -> None:
        first, second = self.feed.shared.kept
        first.wait_with(count, second, count)

    def await_half(self, half: int, count: Int32) -> None:
        self.feed.shared.kept[half].wait(count)
        if self.feed.copies_need_fence:
            _show_to_products()

    def close_rows(self, step: Cue) -> None:
        for channel in self.feed.shared.rows:
            channel.release(step.item, when=step.has(LAST))

    def dot_passing(self, acc: cute.Tensor, rows: tiles.Tile, panels: range, step: Cue, count: Int32) -> None:
        """This ends its products, so as to release each panel early."""
        shared, first_use = self.feed.shared, count * (rows.width // PANEL)
        assert shared.passing is not None
        for panel in panels:
            use = first_use + panel
            shared.passing.wait(use)
            tiles.multiply(acc, [(rows.take_panel(panel), shared.passing_tile(use))], _BY_FEATURES, panel > 0)
            self.catch_up(panel + 1, step, count)
            if panel > panels.start:
                warpgroup.wait_group(1)
                shared.passing.release(use - 1)
        warpgroup.wait_group(0)
        shared.passing.release(use)

    def dot_kept(self, acc: cute.Tensor, rows: Any, half: int, count: Int32, shown: bool = False) -> None:
        """`rows` is a whole tile, or this half in registers."""
        columns = self.feed.shared.kept_tile(half, count)
        if isinstance(rows, tiles.Tile):
            width = rows.width - HALF if half else HALF
            rows, columns = rows.take_features(half * HALF, width), columns.take_features(0, width)
        if not shown:
            self.await_half(half, count)
        tiles.multiply(acc, [(rows, columns)], _BY_FEATURES, half > 0)

    def catch_up(self, started: int, step: Cue, count: Int32) -> None:
        """Publish the tile of the step before, if `started` groups of this one's products are the `lead`.

        The delay staggers the accumulating warpgroups' products and the scorer's. If both began at once they
        would end at once, and the tensor cores would idle during the arithmetic that follows.
        """
        if started == self.feed.shared.sweep.lead:
            self.feed.shared.handoff.publish(count - 1, when=~step.has(FIRST))

    def weigh(self, rows: RowState, step: Cue, count: Int32, held: cute.Tensor | None) -> Cue:
        """A step of the forward. Returns the next one."""
        feed, shared, sweep = self.feed, self.feed.shared, self.feed.shared.sweep
        scores, own = tiles.accumulator(sweep.tile_columns), shared.row_tile(0, step.item)
        self.open_rows(step, count, held)
        if shared.passing is not None:
            self.dot_passing(scores, own, range(own.width // PANEL), step, count)
        elif feed.scales_columns:
            assert not sweep.lead
            for half in range(2):  # a wait between the products would cost 7%
                self.await_half(half, count)
            feed.start_scaled_scores(scores, own, held, count)
        else:
            for half in range(2):
                self.dot_kept(
                    scores, own if held is None or not half else held, half, count, self.fences_ahead
                )
                self.catch_up(half + 1, step, count)
        seen, following = feed.seen(step, count), shared.receive(count + 1)
        warpgroup.wait_group(0)
        self.close_rows(step)
        feed.hide(feed.place(step, count), scores, seen)
        rows.adjust_if_needed(feed.place(step, count), scores)

        tile = rows.open(feed.place(step, count), scores)
        weights = tiles.operand_of(pipeline.weigh(tile, scores, shared.dtype), shared.dtype)
        decays = (tile.decays() or (None, [Float32(1.0)] * 2))[1]
        shared.steps.release(count)
        self.hand_over(rows, step, count, weights, decays)
        return following

    def differentiate(self, rows: RowState, step: Cue, count: Int32) -> Cue:
        feed, shared, sweep = self.feed, self.feed.shared, self.feed.shared.sweep
        scores, weight_gradients = (tiles.accumulator(sweep.tile_columns) for _ in range(2))
        own = [shared.row_tile(operand, step.item) for operand in range(2)]
        bursts = [range(*ends) for ends in itertools.pairwise((0, *sweep.bursts))]
        tile = rows.open(feed.place(step, count), None)
        self.open_rows(step, count, None)
        for panels in bursts[:-1]:
            self.dot_passing(weight_gradients, own[1], panels, step, count)
        if sweep.scatters:
            self.await_kept(count)
            _show_to_products()
            feed.start_scores_and_scatter(rows, scores, step, count)
        for half in range(2):
            if not sweep.scatters:
                self.dot_kept(scores, own[0], half, count)
            if not bursts:
                self.dot_kept(weight_gradients, own[1], half, count, shown=True)
        if bursts:
            self.dot_passing(weight_gradients, own[1], bursts[-1], step, count)
        seen = feed.seen(step, count)
        warpgroup.wait_group(0)
        if not sweep.scatters:
            self.close_rows(step)
        feed.hide(feed.place(step, count), scores, seen)

        rows.adjust_if_needed(feed.place(step, count), scores)
        tile.subtract_delta(weight_gradients)
        words = pipeline.differentiate(tile, scores, weight_gradients, shared.dtype)
        weights, score_gradients = (tiles.operand_of(each, shared.dtype) for each in words)
        if not sweep.scatters:
            shared.steps.release(count)
        self.hand_over(rows, step, count, score_gradients, None, weights if sweep.scatters else None)
        if sweep.scatters:
            shared.handoff.wait(count)
            feed.scatter(rows, step, count)
            shared.handoff.release(count)
            shared.steps.release(count)
        return shared.receive(count + 1)

    @cute.jit
    def hand_over(
        self, rows: RowState, step: Cue, count: Int32, left: cute.Tensor, decays: Any, weights: Any = None
    ) -> None:
        """Write the left operand for the accumulating warpgroups, and any `weights` for the scorer itself."""
        shared, leads = self.feed.shared, ptx.lane() & 3 == 0
        shared.handoff.acquire(count)
        tiles.store_operand(shared.handoff_tile(count), left)
        if cutlass.const_expr(weights is not None):
            tiles.store_operand(shared.weight_tile(), weights)
        if cutlass.const_expr(decays is not None):
            ptx.store("shared", shared.factors_at(count), *decays, when=leads)
        self.write_cue(step, count)
        self.feed.pass_on_decays(rows, step)
        if cutlass.const_expr(self.fences_ahead):
            if not step.has(LAST):
                self.await_kept(count + 1)
        _show_to_products()
        if step.has(LAST):
            factors = self.feed.close(rows, self.feed.place(step, count))
            ptx.store("shared", shared.factors_at(count) + 8, *factors, when=leads)
        shared.handoff.publish(count, when=step.has(LAST) if cutlass.const_expr(shared.sweep.lead) else None)

    def write_cue(self, step: Cue, count: Int32) -> None:
        ptx.store("shared", self.feed.shared.letters.buffer(count), step.word, when=ptx.thread() & 127 == 0)


def _show_to_products() -> None:
    cute.arch.fence_proxy("async.shared", space="cta")


@dataclass(frozen=True)
class _Accumulator:
    feed: Feed
    half: cutlass.Constexpr[int]

    def pieces(self) -> list[tuple[int, int]]:
        """The first feature within the half, and the width, of each product.

        The assembler fits each instruction into the 128 registers that a thread has at launch.
        """
        return [(first, _PIECE) for first in range(0, HALF, _PIECE)]

    @cute.jit
    def run(self) -> None:
        sums = [tiles.accumulator(width) for _, width in self.pieces()]
        count = Int32(0)
        step = self.receive(count)
        while not step.has(DONE):
            if cutlass.const_expr(not self.feed.shared.sweep.differentiates):
                self.rescale(sums, step, count)
            self.carry(sums, step)
            factors = self.add(sums, step, count)
            if step.has(LAST):
                self.write(sums, factors, step)
            count += 1
            step = self.receive(count)

    def receive(self, count: Int32) -> Cue:
        self.feed.shared.handoff.wait(count)
        return Cue(ptx.load("shared", self.feed.shared.letters.buffer(count)))

    @cute.jit
    def rescale(self, sums: list[cute.Tensor], step: Cue, count: Int32) -> None:
        decays = ptx.load("shared", self.feed.shared.factors_at(count), 2, Float32)
        if cute.arch.vote_any_sync(~step.has(FIRST) & ~((decays[0] == 1.0) & (decays[1] == 1.0))):
            _scale(sums, decays)

    def add(self, sums: list[cute.Tensor], step: Cue, count: Int32) -> list[Float32]:
        """Returns the closing factors, which mean something only in an item's last step."""
        shared = self.feed.shared
        shared.kept[self.half].wait(count)
        for acc, piece, weights in zip(sums, self.pieces(), self.weights(count), strict=True):
            pair = weights, shared.kept_tile(self.half, count).take_features(*piece)
            tiles.multiply(acc, [pair], (False, True), ~step.has(FIRST))
        factors = ptx.load("shared", shared.factors_at(count) + 8, 2, Float32)
        warpgroup.wait_group(0)
        shared.kept[self.half].release(count)
        shared.handoff.release(count)
        return list(factors)

    def weights(self, count: Int32) -> Iterator[tiles.Tile | cute.Tensor]:
        """For each piece, once the product of the one before has started."""
        if self.feed.scales_columns:
            return self.feed.scaled_weights(self.half * HALF, count)
        return (self.feed.shared.handoff_tile(count) for _ in self.pieces())

    def carry(self, sums: list[cute.Tensor], step: Cue) -> None:
        for acc, (first, _) in zip(sums, self.pieces(), strict=True):
            self.feed.carry(acc, self.half * HALF + first, step)

    def write(self, sums: list[cute.Tensor], factors: list[Float32], step: Cue) -> None:
        for acc, (first, _) in zip(sums, self.pieces(), strict=True):
            self.feed.write(acc, self.half * HALF + first, factors, step)


def _scale(sums: list[cute.Tensor], factors: list[Float32]) -> None:
    for acc in sums:
        for i in range(cute.size(acc)):
            acc[i] = acc[i] * factors[half_of(i)]
