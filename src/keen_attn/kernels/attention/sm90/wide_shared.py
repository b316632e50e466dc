"""A wide sweep's shared memory: the channels between its loaders, scorer and accumulating warpgroups."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.attention.schedule.stream import Cue
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Allocator, Channel
from keen_attn.kernels.device.sm90.tiles import Tile
from keen_attn.kernels.specs.wide import PANEL, ROWS, VALUE_DIM, WideSweep

CUE_BYTES = 16
_WEIGHT_BYTES = ROWS * PANEL * 2
_LETTER_BYTES = CUE_BYTES + ROWS * 8


@dataclass(frozen=True)
class WideShared:
    sweep: WideSweep
    dtype: Any
    rows: tuple[Channel, ...]
    kept: tuple[Channel, ...]  # one for each half, which its accumulating warpgroup releases
    passing: Channel | None
    steps: Channel  # from a loader to the scorer: a `Cue`, then `step_bytes`
    handoff: Channel  # to the accumulating warpgroups: a tile of weights, or of the scores' gradients
    letters: Channel  # with each of those: a `Cue`, then for each row its decay and its closing factor
    weights: Int32  # one more such tile, for a scorer that scatters
    end: Any

    @staticmethod
    def at(base: Any, sweep: WideSweep, dtype: Any) -> "WideShared":
        memory, columns = Allocator(base), sweep.tile_columns
        weights = memory.take(sweep.scatters * _WEIGHT_BYTES)
        rings = [(1, ROWS * width * 2) for width in sweep.row_widths]
        rings += [(sweep.kept_stages, columns * width * 2) for _, width in sweep.halves]
        rings += [(sweep.passing_stages, columns * PANEL * 2), (sweep.handoff_stages, _WEIGHT_BYTES)]
        rings += [(sweep.step_stages, CUE_BYTES + sweep.step_bytes)]
        buffers = [memory.take(stages * size) for stages, size in rings]
        *operands, passing, handoff, steps = (
            Channel(memory.take(stages * 16), start, stages, size)
            for start, (stages, size) in zip(buffers, rings, strict=True)
        )
        letters = Channel(0, memory.take(handoff.stages * _LETTER_BYTES), handoff.stages, _LETTER_BYTES)
        channels = tuple(operands[:-2]), tuple(operands[-2:]), passing if passing.stages else None
        return WideShared(sweep, dtype, *channels, steps, handoff, letters, weights, memory.end)

    def initialise(self, tile_threads: int, step_threads: int) -> None:
        """The arguments say how many threads publish an operand, and a step."""
        for channel in (*self.rows, *self.kept, self.passing):
            if channel is not None:  # a scorer that scatters may read the last features of the kept columns
                shares = channel is self.kept[1] and self.sweep.scatters and self.sweep.width > VALUE_DIM
                channel.initialise(8 if shares else 4, tile_threads)
        self.steps.initialise(4, step_threads)
        self.handoff.initialise(12 if self.sweep.scatters else 8, 128)
        cute.arch.mbarrier_init_fence()

    def receive(self, count: Int32) -> Cue:
        self.steps.wait(count)
        return Cue(ptx.load("shared", self.steps.buffer(count)))

    def step_data(self, count: Int32) -> Int32:
        return self.steps.buffer(count) + CUE_BYTES

    def row_tile(self, operand: int, item: Int32) -> Tile:
        return Tile.at(self.rows[operand].buffer(item), ROWS, self.sweep.row_widths[operand], self.dtype)

    def kept_tile(self, half: int, count: Int32) -> Tile:
        width = self.sweep.halves[half][1]
        return Tile.at(self.kept[half].buffer(count), self.sweep.tile_columns, width, self.dtype)

    def passing_tile(self, use: Int32) -> Tile:
        assert self.passing is not None
        return Tile.at(self.passing.buffer(use), self.sweep.tile_columns, PANEL, self.dtype)

    def handoff_tile(self, count: Int32) -> Tile:
        return Tile.at(self.handoff.buffer(count), ROWS, PANEL, self.dtype)

    def weight_tile(self) -> Tile:
        return Tile.at(self.weights, ROWS, PANEL, self.dtype)

    def factors_at(self, count: Int32) -> Int32:
        """Of the thread's two rows: both decays, then both closing factors."""
        return self.letters.buffer(count) + CUE_BYTES + ((ptx.thread() & 127) >> 2) * 16
