"""A `Feed` of two warpgroups. One thread of a third loads their panels by TMA, in the order of their use."""

from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, GridConstant, Int32
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Allocator, Channel
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.device.sm90.tiles import Source, Tile
from keen_attn.kernels.device.sm90.turns import Turns
from keen_attn.kernels.sparse.warmup.walk import THREADS, Box, Call, Walk, Weigh, repeat
from keen_attn.kernels.specs.warmup import TILE
from keen_attn.kernels.specs.wide import ROWS

_LOADER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class _Rings:
    """Of the rows' panels and of the columns'."""

    def __init__(self, call: Call, base: Any) -> None:
        self.spec, self.dtype, tiling, memory = call.spec, call.rows.dtype, call.spec.tiling, Allocator(base)
        shapes = (tiling.row_stages, tiling.row_bytes), (tiling.stages, tiling.column_bytes)
        buffers = [memory.take(stages * size) for stages, size in shapes]
        self.rows, self.columns = (
            Channel(memory.take(shape[0] * 16), at, *shape) for at, shape in zip(buffers, shapes, strict=True)
        )
        self.end = memory.end

    def initialise(self) -> None:
        for ring in (self.rows, self.columns):
            ring.initialise(THREADS // 32)
        cute.arch.mbarrier_init_fence()

    def uses(self, step: Int32, panel: Any) -> tuple[Int32, Int32]:
        """Of each ring."""
        tiling, panels = self.spec.tiling, self.spec.panels
        columns = step & tiling.reuse - 1 if tiling.keeps_columns else step
        return ptx.divide(step, tiling.reuse) * panels + panel, columns * panels + panel

    def tile(self, ring: Channel, use: Int32) -> Tile:
        panel = self.spec.tiling.panel
        return Tile.at(ring.buffer(use), ring.stage_bytes // (panel * 2), panel, self.dtype)


def _load(rings: _Rings, walk: Walk, maps: tuple[TensorMap, ...], sources: tuple[Source, ...]) -> None:
    tiling = rings.spec.tiling

    def fill(side: int, step: Int32, panel: int, box: Box) -> None:
        ring, use = (rings.rows, rings.columns)[side], rings.uses(step, panel)[side]
        ring.acquire(use)
        ring.expect(use, ring.stage_bytes)
        target = rings.tile(ring, use), ring.full_barrier(use)
        sources[side].load(maps[side], *target, *box, feature=panel * tiling.panel)

    def visit(step: Int32) -> None:
        are_new = step & tiling.reuse - 1 == 0, (step < tiling.reuse) | (not tiling.keeps_columns)
        for panel in range(rings.spec.panels):
            for side, box in enumerate(walk.boxes(step)):
                if box is not None:
                    ptx.choose(are_new[side], partial(fill, side, step, panel, box))

    repeat(walk.steps, visit)


class _WarpgroupFeed:
    def __init__(self, rings: _Rings, steps: Int32, index: Int32) -> None:
        self.rings, self.steps, self.index, self.tiling = rings, steps, index, rings.spec.tiling
        self.turns = Turns(index, 2 * self.tiling.turns)

    def scores(self, step: Int32) -> cute.Tensor:
        rings, acc, panels = self.rings, tiles.accumulator(self.tiling.columns), self.rings.spec.panels

        def release(panel: Any) -> None:
            row_use, use = rings.uses(step, panel)
            if not self.tiling.keeps_columns:
                rings.columns.release(use)
            rings.rows.release(row_use, when=(step + 1) & self.tiling.reuse - 1 == 0)

        def start(panel: Any, first: bool = False) -> None:
            row_use, use = rings.uses(step, panel)
            rings.columns.wait_with(use, rings.rows, row_use)
            own = rings.tile(rings.rows, row_use).take_rows(self.index * ROWS, ROWS)
            if first:
                self.turns.wait()
            tiles.multiply(acc, [(own, rings.tile(rings.columns, use))], (False, False), not first)
            if self.tiling.turns and panel == panels - 1:
                self.turns.hand_on()

        def follow(panel: Any) -> None:
            start(panel + 1)
            warpgroup.wait_group(1)
            release(panel)

        start(0, first=True)
        if self.tiling.turns:
            for panel in range(panels - 1):
                follow(panel)
        else:  # the addresses of so many panels would not fit in the registers
            repeat(Int32(panels - 1), follow)
        warpgroup.wait_group(0)
        release(panels - 1)
        return acc

    def sum_products(self, held: list[Int32], weigh: Weigh) -> cute.Tensor:
        """A turn has one step's sum and the next step's scores."""
        rings, acc = self.rings, tiles.accumulator(self.tiling.panel)
        rows = tiles.operand_of(held, rings.dtype)
        acc.fill(0.0)

        def visit(step: Int32) -> None:
            columns, scores = rings.tile(rings.columns, step), tiles.accumulator(self.tiling.columns)
            rings.columns.wait(step)
            tiles.multiply(scores, [(rows, columns)], (False, False), False)
            self.turns.hand_on()
            warpgroup.wait_group(0)
            rings.columns.release(step - 1, when=step > 0)
            operands = [tiles.operand_of(words, rings.dtype) for words in weigh(step, scores)]
            self.turns.wait()
            tiles.multiply(acc, [(operand, columns) for operand in operands], (False, True), True)

        self.turns.wait()
        repeat(self.steps, visit)
        self.turns.hand_on()
        warpgroup.wait_group(0)
        return acc


def _run_block(call: Call, walk: Walk, maps: tuple[TensorMap, ...], sources: tuple[Source, ...]) -> None:
    rings = _Rings(call, ptx.lone_shared_base())
    index = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 7))

    def consume() -> None:
        cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
        feed = _WarpgroupFeed(rings, walk.steps, index)
        feed.turns.open()
        walk.run(feed)
        feed.turns.close()

    def load() -> None:
        cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
        ptx.choose(ptx.thread() == THREADS, lambda: _load(rings, walk, maps, sources))

    ptx.choose(ptx.thread() == 0, rings.initialise)
    cute.arch.sync_threads()
    ptx.choose(index < 2, consume, load)


@cute.kernel
def _warmup(
    rows: GridConstant[TensorMap],
    columns: GridConstant[TensorMap],
    sources: tuple,
    call: Call,
    kind: Constexpr[type[Walk]],
) -> None:
    walk = kind(call)
    ptx.choose(walk.steps > 0, lambda: _run_block(call, walk, (rows, columns), sources))


def launch(call: Call, kind: type[Walk], rows: cute.Tensor, columns: cute.Tensor, stream: Any) -> None:
    tiling = call.spec.tiling
    sides = Source.of(rows, TILE, tiling.panel), Source.of(columns, tiling.columns, tiling.panel)
    maps, sources = zip(*sides, strict=True)
    _warmup(*maps, sources, call, kind).launch(
        grid=[kind.blocks(call), 1, 1],
        block=[THREADS + 128, 1, 1],
        smem=_Rings(call, 0).end,
        min_blocks_per_mp=1,
        stream=stream,
    )
