"""A dense bias of 16 bits goes through shared memory, in a tile of queries by keys for each warpgroup.

The loader of the rows copies it by TMA, and consumers read it as they would an operand. So they find no
address and wait for no load from global memory, whether their rows are queries or keys.
"""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.experimental.cuda import (
    TensorMap,
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

from keen_attn.kernels.attention.schedule.stream import Step
from keen_attn.kernels.attention.sm90.shared import Shared
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90.tiles import Tile
from keen_attn.kernels.specs.attention import Sweep
from keen_attn.kernels.specs.scoring import bias_read


def _shape(sweep: Sweep) -> tuple[int, int]:
    return (sweep.tile_columns, 64) if sweep.by_keys else (64, sweep.tile_columns)


def _tile(shared: Shared, use: Int32) -> Tile:
    assert shared.bias is not None
    return Tile.at(shared.bias.buffer(use), *_shape(shared.sweep), cutlass.BFloat16)


@dataclass(frozen=True)
class BiasSource:
    """The map is `[keys, queries, heads, batch]`. The launcher has made sure that TMA can address it."""

    last_head: Int32  # 0 where the bias is shared
    last_batch: Int32

    @staticmethod
    def of(weighting: Any, sweep: Sweep) -> tuple[TensorMap, "BiasSource"]:
        owner: Any = weighting.extras if isinstance(weighting, Softmax) else weighting
        program = owner.modifier.program
        read = bias_read(program.expression)
        assert read is not None
        table = program.tables[program.expression.nodes[read].slot]
        pairs = [*zip(table.sizes, table.values.strides, strict=True)][::-1] + [(Int32(1), Int64(0))] * 2
        counts = [ptx.select(stride == 0, 1, size) for size, stride in pairs[:4]]
        strides = (
            ptx.select(n == 1, 1, x[1] >> 4, Int64) for n, x in zip(counts[1:], pairs[1:], strict=False)
        )
        tensor_map = create_tensor_map_tiled(
            table.values.address,
            cutlass.BFloat16,
            global_dims=[Int64(count) for count in counts],
            global_strides=list(strides),
            box_dims=[64, _shape(sweep)[0], 1, 1],
            swizzle=TensorMapSwizzle.s128b,
            l2_promotion=TensorMapL2Promotion.l2_128b,
        )
        return tensor_map, BiasSource(counts[2] - 1, counts[3] - 1)


@dataclass(frozen=True)
class BiasLoader:
    shared: Shared
    tensor_map: Any
    source: BiasSource

    def boxes(self, step: Step, warpgroup: Int32) -> list[tuple[Int32, ...]]:
        """The coordinates of each panel."""
        sweep, item = self.shared.sweep, self.shared.stream.item(step.item)
        row = item.row + warpgroup * 64
        query, key = (step.column, row) if sweep.by_keys else (row, step.column)
        plane = (
            ptx.least(step.head, self.source.last_head),
            ptx.least(item.sequence.index, self.source.last_batch),
        )
        return [(key + first, query, *plane) for first in range(0, _shape(sweep)[1], 64)]

    @cute.jit
    def prefetch(self, step: Step) -> None:
        """Into L2, while the buffers are still in use."""
        for warpgroup in cutlass.range(self.shared.sweep.warpgroups, unroll=1):
            self._prefetch(self.boxes(step, warpgroup))

    def _prefetch(self, boxes: list[tuple[Int32, ...]]) -> None:
        with cute.arch.elect_one():
            for box in boxes:
                code = "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, { %1, %2, %3, %4 }];"
                ptx.asm(code, self.tensor_map.get_ptr(), *box)

    @cute.jit
    def load(self, count: Int32, step: Step) -> None:
        for warpgroup in cutlass.range(self.shared.sweep.warpgroups, unroll=1):
            self._copy(count * self.shared.sweep.warpgroups + warpgroup, self.boxes(step, warpgroup))

    def close(self, count: Int32) -> None:
        """A `ValueSweep` scores one step past the end, which gets stale tiles."""
        for warpgroup in range(self.shared.sweep.warpgroups):
            self._copy(count * self.shared.sweep.warpgroups + warpgroup, [])

    def _copy(self, use: Int32, boxes: list[tuple[Int32, ...]]) -> None:
        channel, tile = self.shared.bias, _tile(self.shared, use)
        assert channel is not None
        channel.acquire(use)
        with cute.arch.elect_one():
            channel.expect(use, len(boxes) * tile.panel_bytes)
            for panel, box in enumerate(boxes):
                ptx.asm(
                    "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    " [%0], [%1, { %2, %3, %4, %5 }], [%6];",
                    *(
                        tile.take_panel(panel).address,
                        self.tensor_map.get_ptr(),
                        *box,
                        channel.full_barrier(use),
                    ),
                )


def take(shared: Shared, count: Int32, warpgroup: Int32, thread: Int32) -> list[Int32]:
    """For a consumer: its words of a step's bias, in the order of a left operand."""
    sweep, channel = shared.sweep, shared.bias
    assert channel is not None
    use = count * sweep.warpgroups + warpgroup
    tile, steps = _tile(shared, use), range(sweep.tile_columns // 16)
    channel.wait(use)
    if sweep.by_keys:
        row, chunk = (thread & 7) + (thread >> 1 & 8), (thread >> 4 & 6) + (thread >> 3 & 1)
        address = tile.address + row * tile.pitch + (chunk ^ thread & 7) * 16
        fours = [ptx.load_matrices(address + step * 16 * tile.pitch, transposed=True) for step in steps]
    else:
        fours = [tile.load_step(step, thread) for step in steps]
    # An arrival can overtake loads that queue behind atomic additions, and TMA would then overwrite what they
    # have yet to read. So its address depends on them all, through a 0 that the assembler cannot foresee.
    loaded = functools.reduce(
        operator.and_, (four[0] for four in fours), ptx.asm("shr.u32 %0, %1, 31;", count, returns=[Int32])
    )
    replace(channel, barriers=channel.barriers + loaded).release(use)
    return [word for four in fours for word in four]
