"""Where a sweep keeps things: its channels in shared memory, and its columns of tensor memory.

A *job* is one step for one part of the rows. Jobs take turns at two buffers of scores, so the tensor cores
work on one while the other is weighted. The weights, and the scores' gradients, then replace the scores.

Tensor memory has the scores, then the sums, and at its end the *held* features of the row operands. Products
of 64 rows fill only the first bands, so there the second product of each kind takes the other bands.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.attention.schedule.stream import LEAD, STREAM_BYTES, Stream
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Allocator, Channel
from keen_attn.kernels.device.sm90.tiles import Tile
from keen_attn.kernels.device.sm100.memory import BAND
from keen_attn.kernels.specs.attention import ROW_STATS_BYTES
from keen_attn.kernels.specs.sm100 import TENSOR_COLUMNS, BlackwellSweep

_LOADERS = 3


@dataclass(frozen=True)
class Shared:
    sweep: BlackwellSweep
    widths: tuple[int, int]
    dtypes: tuple[Any, ...]  # of the two column operands, and of the rows and weights that meet each
    rows: tuple[Channel, ...]
    columns: tuple[Channel, ...]
    row_stats: tuple[Channel, ...]
    stream: Stream
    scores: Channel  # "full" when a job has its scores, and "empty" when it has its weights
    sums: Channel  # "full" when a job's weights have been added
    gradients: Channel  # "empty" when the weights' gradients have been read, if jobs share their buffer
    copies: tuple[Channel, ...]  # "full" when an item's held features are in tensor memory
    slot: Int32  # holds the address of tensor memory
    end: Any

    @staticmethod
    def at(
        base: Any, sweep: BlackwellSweep, widths: tuple[int, int], dtypes: Any, row_stats_count: int
    ) -> "Shared":
        memory, part_rows = Allocator(base), sweep.tile_rows // sweep.row_parts
        rings = [
            (sweep.row_stages[i] * sweep.row_parts, part_rows * widths[i])
            for i in range(1 + sweep.differentiates)
        ]
        loaded = widths[0], widths[1] // (1 if sweep.differentiates else sweep.slices)
        rings += [(sweep.column_stages[i], sweep.tile_columns * loaded[i]) for i in range(2)]
        buffers = [memory.take(stages * values * 2) for stages, values in rings]

        def channel(stages: int, start: Any = 0, size: int = 0) -> Channel:
            return Channel(memory.take(stages * 16), start, stages, size)

        *rows, first, second = (
            channel(n, at, values * 2) for at, (n, values) in zip(buffers, rings, strict=True)
        )
        # An operand that only makes scores is released up to two steps before its row statistics are read.
        size = sweep.tile_columns * ROW_STATS_BYTES
        places = (sweep.column_stages[i] + 2 * (i not in sweep.summed) for i in range(row_stats_count))
        row_stats = tuple(Channel(0, memory.take(count * size), count, size) for count in places)
        stream = Stream(channel(LEAD), memory.take(STREAM_BYTES))
        copies = tuple(channel(int(held > 0)) for held in sweep.held(widths))
        gradients = channel(int(sweep.shares_gradients))
        signals = channel(2), channel(sweep.row_parts), gradients, copies, memory.take(4)
        return Shared(
            sweep, widths, dtypes, tuple(rows), (first, second), row_stats, stream, *signals, memory.end
        )

    def initialise(self) -> None:
        """The tensor cores release each operand, with one arrival."""
        for i, channel in enumerate(self.rows + self.columns, -len(self.rows)):
            channel.initialise_threads(1 + 32 * (0 <= i < len(self.row_stats)), 1)
        self.stream.channel.initialise(_LOADERS, producer_threads=32)
        self.scores.initialise(self.sweep.compute_warps // self.sweep.row_parts, producer_threads=2)
        self.sums.initialise_threads(1, 1)
        self.gradients.initialise(self.sweep.compute_warps)
        for channel in self.copies:
            channel.initialise_threads(32 * self.sweep.compute_warps, 1)
        cute.arch.mbarrier_init_fence()

    def row_tile(self, operand: int, use: Int32) -> Tile:
        rows = self.sweep.tile_rows // self.sweep.row_parts
        return Tile.at(self.rows[operand].buffer(use), rows, self.widths[operand], self.dtypes[operand])

    def column_tile(self, operand: int, count: Int32) -> Tile:
        channel, rows = self.columns[operand], self.sweep.tile_columns
        return Tile.at(channel.buffer(count), rows, channel.stage_bytes // (2 * rows), self.dtypes[operand])

    def first_feature(self, operand: int) -> Any:
        """Of this block's slice of the sums over that operand."""
        return ptx.slice_index() * self.sum_width(operand) if self.sweep.slices > 1 else 0

    def sum_width(self, operand: int) -> int:
        return self.widths[operand] // self.sweep.slices

    @property
    def held(self) -> tuple[int, int]:
        return self.sweep.held(self.widths)

    def scores_at(self, job: Int32, operand: int = 0) -> Any:
        """This and the rest are offsets in tensor memory. Operand 1 gives the weights' gradients."""
        if operand and self.sweep.shares_gradients:
            return 2 * self.sweep.tile_columns
        return (job & 1) * self.sweep.tile_columns + operand * BAND

    def weights_at(self, job: Int32, index: int) -> Int32:
        """The left operand of an accumulator: in a backward sweep, first the scores' gradients."""
        return self.scores_at(job) + index * (BAND if self.sweep.rows == 64 else self.sweep.tile_columns // 2)

    def sums_at(self, part: Any, index: int) -> Any:
        widths, start = [self.sum_width(i) for i in self.sweep.summed], self.sweep.score_columns
        if self.sweep.rows == 64:
            assert start + max(widths) <= TENSOR_COLUMNS, "too many columns"
            return start + index * BAND
        assert start + self.sweep.row_parts * sum(widths) <= TENSOR_COLUMNS, "too many columns"
        return start + part * sum(widths) + sum(widths[:index])

    def held_at(self, operand: int) -> int:
        if self.sweep.rows == 64:
            return TENSOR_COLUMNS - self.held[operand] // 2 + operand * BAND
        return TENSOR_COLUMNS - sum(self.held[operand:]) // 2
