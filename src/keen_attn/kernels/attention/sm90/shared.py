"""A sweep's shared memory: a channel of tiles for each operand, the stream of steps, and room to add `dq`."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.attention.schedule.stream import LEAD, STREAM_BYTES, Stream
from keen_attn.kernels.attention.weights.anchored import SIGNS
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Allocator, Channel
from keen_attn.kernels.device.sm90.tiles import Tile, panel_width, stored_width
from keen_attn.kernels.specs.attention import ROW_STATS_BYTES, Sweep

_LOADERS = 3
_ONES_BYTES = 2048


def dq_share(width: int) -> int:
    """How many features of `dq` a warpgroup finds: a panel, and half of any third."""
    return panel_width(width) + max(width - 128, 0) // 2


@dataclass(frozen=True)
class Shared:
    sweep: Sweep
    widths: tuple[int, int]
    dtypes: tuple[Any, ...]  # of the two column operands, and of the rows and weights that meet each
    rows: tuple[Channel, ...]
    columns: tuple[Channel, ...]
    stream: Stream
    exchange: Int32  # tiles of score gradients, keys by queries
    dq: Channel | None  # with a stage for each warpgroup
    ones: Int32 | None  # 16 rows of a panel, for summing the gradients of scores. Odd columns have `SIGNS`
    row_stats: tuple[Channel, ...]  # each arrives with the column operand of its index
    bias: Channel | None  # with stages for each warpgroup
    end: Any

    @staticmethod
    def at(base: Any, sweep: Sweep, widths: tuple[int, int], dtypes: Any, row_stats_count: int) -> "Shared":
        memory, stored = Allocator(base), [stored_width(width) for width in widths]
        rings = [
            (stages * sweep.row_parts, sweep.tile_rows // sweep.row_parts * stored[min(i, 1)] * 2)
            for i, stages in enumerate(
                (*sweep.row_stages[: 1 + sweep.differentiates], *[1] * sweep.finds_deltas)
            )
        ]
        rings += [(sweep.column_stages[i], sweep.tile_columns * stored[i] * 2) for i in range(2)]
        buffers = [memory.take(stages * size) for stages, size in rings]
        exchange = memory.take(
            sweep.adds_dq * sweep.exchange_stages * sweep.tile_rows * sweep.tile_columns * 2
        )
        bias_stages, bias_bytes = sweep.bias_stages * sweep.warpgroups, 64 * sweep.tile_columns * 2
        bias_buffers = memory.take(bias_stages * bias_bytes)
        ones = memory.take(_ONES_BYTES) if sweep.adds_dq and row_stats_count else None
        dq_bytes = 64 * (dq_share(widths[0]) + 2) * 4
        dq_buffers = memory.take(sweep.adds_dq * 2 * dq_bytes)
        dq = Channel(memory.take(2 * 16), dq_buffers, 2, dq_bytes) if sweep.adds_dq else None
        channels = tuple(
            Channel(memory.take(stages * 16), start, stages, size)
            for start, (stages, size) in zip(buffers, rings, strict=True)
        )
        stream = Stream(Channel(memory.take(LEAD * 16), 0, LEAD, 0), memory.take(STREAM_BYTES))
        # A `ValueSweep` reads row statistics after releasing their operand, so they need a spare place.
        places = (stages + (not sweep.differentiates) for stages in sweep.column_stages[:row_stats_count])
        size = sweep.tile_columns * ROW_STATS_BYTES
        row_stats = tuple(Channel(0, memory.take(count * size), count, size) for count in places)
        bias = Channel(memory.take(bias_stages * 16), bias_buffers, bias_stages, bias_bytes)
        operands, others = (channels[:-2], channels[-2:]), (row_stats, bias if bias_stages else None)
        return Shared(sweep, widths, dtypes, *operands, stream, exchange, dq, ones, *others, memory.end)

    def initialise(self) -> None:
        for i, channel in enumerate(self.rows + self.columns, -len(self.rows)):
            has_row_stats = 0 <= i < len(self.row_stats)
            readers = self.sweep.warpgroups // (self.sweep.row_parts if i < 0 else 1)
            channel.initialise(readers * 4, producer_threads=1 + 32 * has_row_stats)
        self.stream.channel.initialise(_LOADERS, producer_threads=32)
        if self.dq is not None:
            self.dq.initialise(1, producer_threads=128)
        if self.bias is not None:
            self.bias.initialise(4)
        cute.arch.mbarrier_init_fence()

    def fill_ones(self) -> None:
        """For every thread, before a block-wide barrier."""
        if self.ones is not None:
            sign = ptx.select((Int32(SIGNS) >> (ptx.thread() >> 3 & 15)) & 1 == 0, 1.0, -1.0, Float32)
            word, offset = ptx.pack(self.dtypes[0], Float32(1.0), sign), ptx.thread() * 16
            ptx.store("shared", self.ones + offset, *[word] * 4, when=offset < _ONES_BYTES)
            cute.arch.fence_proxy("async.shared", space="cta")

    def row_tile(self, operand: int, use: Int32) -> Tile:
        """Each item has `row_parts` uses of the channel. A third operand is like the second."""
        rows, like = self.sweep.tile_rows // self.sweep.row_parts, min(operand, 1)
        return Tile.at(self.rows[operand].buffer(use), rows, self.widths[like], self.dtypes[like])

    def column_tile(self, operand: int, count: Int32) -> Tile:
        return Tile.at(
            self.columns[operand].buffer(count),
            self.sweep.tile_columns,
            self.widths[operand],
            self.dtypes[operand],
        )

    def exchange_tile(self, count: Int32) -> Tile:
        rows, columns = self.sweep.tile_rows, self.sweep.tile_columns
        stage = count & (self.sweep.exchange_stages - 1)
        return Tile.at(self.exchange + stage * (rows * columns * 2), rows, columns, self.dtypes[0])
