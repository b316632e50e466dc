"""A sweep's shared memory: four channels of operand tiles, and the notes that tell consumers what is in them.

The producer alone walks the plan and the mask. Consumers see one stream of steps, each a tile of columns.
A step's note is published by the barrier of its first column operand.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.channel import Channel
from keen_attn.kernels.common.plan import Item
from keen_attn.kernels.sm90.tiles import Tile, panel_width
from keen_attn.kernels.specs import ITEM_BYTES, Sweep

FIRST, LAST, PARTIAL, DONE = 1, 2, 4, 8

# Notes need no barriers of their own. A consumer reads one until it releases the step after the next, and
# the producer is at most its stages and one item ahead, so this many are never all in use.
NOTES = 16
MAX_STAGES = NOTES - 4


@dataclass(frozen=True)
class Step:
    flags: Int32
    column: Int32  # in its sequence
    head: Int32  # of the columns
    item: Int32  # how many items this block has had before

    def has(self, flag: int) -> Boolean:
        return self.flags & flag != 0


class _Allocator:
    def __init__(self, base: Any) -> None:
        self.end = base

    def take(self, size: int) -> Any:
        start, self.end = self.end, self.end + size
        return start


@dataclass(frozen=True)
class Shared:
    sweep: Sweep
    widths: tuple[int, int]
    dtype: Any
    rows: tuple[Channel, ...]
    columns: tuple[Channel, ...]
    score_gradients: Int32  # two tiles, keys by queries
    dq_staging: Int32  # 16 fp32 rows of a panel for each warp
    steps: Int32
    items: Int32
    end: Any

    @staticmethod
    def at(base: Any, sweep: Sweep, widths: tuple[int, int], dtype: Any) -> "Shared":
        """With `base` 0, `end` is the size."""
        assert max(sweep.column_stages) <= MAX_STAGES
        memory = _Allocator(base)
        rings = [(sweep.row_stages[i], sweep.tile_rows * widths[i] * 2) for i in range(1 + sweep.differentiates)]
        rings += [(sweep.column_stages[i], sweep.tile_columns * widths[i] * 2) for i in range(2)]
        buffers = [memory.take(stages * size) for stages, size in rings]
        score_gradients = memory.take(sweep.adds_dq * 2 * sweep.tile_rows * sweep.tile_columns * 2)
        dq_staging = memory.take(sweep.adds_dq * sweep.tile_rows * panel_width(widths[0]) * 4)
        channels = tuple(
            Channel(memory.take(stages * 16), start, stages, size)
            for start, (stages, size) in zip(buffers, rings, strict=True)
        )
        steps, items = memory.take(NOTES * 16), memory.take(NOTES * ITEM_BYTES)
        rows, columns = channels[:-2], channels[-2:]
        return Shared(sweep, widths, dtype, rows, columns, score_gradients, dq_staging, steps, items, memory.end)

    def initialise(self) -> None:
        for channel in self.rows + self.columns:
            channel.initialise(self.sweep.warpgroups * 4)
        cute.arch.mbarrier_init_fence()

    def row_tile(self, operand: int, item: Int32) -> Tile:
        return Tile.at(self.rows[operand].buffer(item), self.sweep.tile_rows, self.widths[operand], self.dtype)

    def column_tile(self, operand: int, count: Int32) -> Tile:
        return Tile.at(self.columns[operand].buffer(count), self.sweep.tile_columns, self.widths[operand], self.dtype)

    def item_address(self, item: Int32) -> Int32:
        return self.items + (item & (NOTES - 1)) * ITEM_BYTES

    def item(self, item: Int32) -> Item:
        return Item.load("shared", self.item_address(item))

    def write_step(self, count: Int32, step: Step) -> None:
        ptx.store("shared", self.steps + (count & (NOTES - 1)) * 16, step.flags, step.column, step.head, step.item)

    def step(self, count: Int32) -> Step:
        return Step(*ptx.load("shared", self.steps + (count & (NOTES - 1)) * 16, 4))
