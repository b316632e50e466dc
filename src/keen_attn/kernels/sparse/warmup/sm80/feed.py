"""A `Feed` of eight warps that copy their own panels. A stage has one of the rows and one of the columns."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.tiles import BAND, Tile
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.sparse.warmup.walk import THREADS, Box, Call, Walk, Weigh, repeat
from keen_attn.kernels.specs.warmup import TILE, WalkTiling


def _stage_bytes(tiling: WalkTiling) -> int:
    return tiling.column_bytes + tiling.row_bytes * (tiling.row_stages > 0)


def _copy(tile: Tile, x: GlobalTensor, box: Box) -> None:
    def locate(row: Int32, further: int) -> tuple[Int64, Boolean]:
        exists = row + further < box.valid
        return x.at(ptx.select(exists, box.row + row + further, 0), box.head, 0), exists

    tiles.start_copy(tile, THREADS, locate, x.width)


class _WarpFeed:
    def __init__(self, call: Call, walk: Walk) -> None:
        self.call, self.walk, self.tiling, self.panels = call, walk, call.spec.tiling, call.spec.panels

    def stage(self, use: Int32) -> tuple[Tile, Tile]:
        """Uses count the panels of all steps."""
        tiling, dtype = self.tiling, self.call.rows.dtype
        at = ptx.shared_base() + (use - ptx.divide(use, tiling.stages) * tiling.stages) * _stage_bytes(tiling)
        rows = Tile.at(at + tiling.column_bytes, TILE, tiling.panel, dtype)
        return rows, Tile.at(at, tiling.columns, tiling.panel, dtype)

    def start(self, use: Int32) -> None:
        step = ptx.divide(use, self.panels)

        def copy() -> None:
            operands, first = (
                (self.call.rows, self.call.columns),
                (use - step * self.panels) * self.tiling.panel,
            )
            for tile, x, box in zip(self.stage(use), operands, self.walk.boxes(step), strict=True):
                if box is not None:
                    _copy(tile, x.from_feature(first), box)

        ptx.choose(step < self.walk.steps, copy)
        cute.arch.cp_async_commit_group()

    def receive(self, use: Int32) -> tuple[Tile, Tile]:
        cute.arch.cp_async_wait_group(self.tiling.stages - 2)
        cute.arch.sync_threads()
        self.start(use + self.tiling.stages - 1)
        return self.stage(use)

    def scores(self, step: Int32) -> cute.Tensor:
        accs = tiles.accumulators(1, self.tiling.columns)

        def add(panel: Int32) -> None:
            rows, columns = self.receive(step * self.panels + panel)
            tiles.dot_rows(accs, rows.take_rows((ptx.thread() >> 5) * BAND, BAND), columns)

        repeat(Int32(self.panels), add)
        return accs[0]

    def sum_products(self, held: list[Int32], weigh: Weigh) -> cute.Tensor:
        (acc,) = tiles.accumulators(1, self.tiling.panel)

        def visit(step: Int32) -> None:
            columns, scores = self.receive(step)[1], tiles.accumulators(1, self.tiling.columns)
            tiles.dot_rows(scores, [held], columns)
            operands = weigh(step, scores[0])
            tiles.add_product([acc] * len(operands), operands, columns)

        repeat(self.walk.steps, visit)
        return acc

    def run(self) -> None:
        for use in range(self.tiling.stages - 1):
            self.start(Int32(use))
        self.walk.run(self)


@cute.kernel
def _warmup(call: Call, kind: Constexpr[type[Walk]]) -> None:
    walk = kind(call)
    ptx.choose(walk.steps > 0, _WarpFeed(call, walk).run)


def launch(call: Call, kind: type[Walk], rows: cute.Tensor, columns: cute.Tensor, stream: Any) -> None:
    tiling = call.spec.tiling
    _warmup(call, kind).launch(
        grid=[kind.blocks(call), 1, 1],
        block=[THREADS, 1, 1],
        smem=tiling.stages * _stage_bytes(tiling),
        min_blocks_per_mp=1,
        stream=stream,
    )
