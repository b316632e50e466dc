"""The attention kernel: a persistent block on each SM, with one producer warp and 2 or 3 consumer warpgroups.

| Warps | Role | Registers, with 2 / 3 consumers |
| --- | --- | --- |
| 0 | `Producer`; warps 1 to 3 leave at once | 40 / 32 |
| 4 on | `ValueSweep` or `GradientSweep`, 64 rows for each warpgroup | 232 / 160 |

`Shared` lays out the channels between them, and `tuning` sizes those within 227 KiB.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, GridConstant, Int32
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.mask_table import MaskTable
from keen_attn.kernels.common.plan import Plan
from keen_attn.kernels.common.weighting import Silu
from keen_attn.kernels.sm90.consumer import Consumer
from keen_attn.kernels.sm90.gradient_sweep import GradientSweep
from keen_attn.kernels.sm90.producer import Pages, Producer
from keen_attn.kernels.sm90.shared import Shared
from keen_attn.kernels.sm90.tiles import Source
from keen_attn.kernels.sm90.value_sweep import ValueSweep
from keen_attn.kernels.specs import AttentionSpec

_REGISTERS = {2: (40, 232), 3: (32, 160)}
_MAPS = 5


@dataclass(frozen=True)
class _Arguments:
    plan: Plan
    weighting: Silu
    work: ValueSweep | GradientSweep
    table: MaskTable | None
    pages: Pages | None
    sources: tuple[Source, ...]
    spec: Constexpr[AttentionSpec]

    def shared(self, base: Any) -> Shared:
        dtype = cutlass.BFloat16 if self.spec.dtype == "bfloat16" else cutlass.Float16
        return Shared.at(base, self.plan.sweep, (self.spec.head_dim, self.spec.value_dim), dtype)

    def producer(self, shared: Shared, maps: tuple[TensorMap, ...]) -> Producer:
        operands, rows = tuple(zip(maps, self.sources, strict=False)), len(shared.rows)
        columns, beside = operands[rows : rows + 2], operands[rows + 2 :]
        return Producer(self.plan, shared, self.table, operands[:rows], columns, self.pages, beside)


def launch(
    spec: AttentionSpec,
    plan: Plan,
    weighting: Silu,
    work: ValueSweep | GradientSweep,
    operands: tuple[tuple[cute.Tensor, ...], ...],
    pages: Pages | None,
    stream: Any,
) -> None:
    """Plan one sweep and run it. `operands` are the rows', the columns', and any beside the cache."""
    sweep, widths = plan.sweep, (spec.head_dim, spec.value_dim)
    table = None
    if plan.mask.intervals is not None:
        sizes = (sweep.tile_columns, sweep.tile_rows) if sweep.by_keys else (sweep.tile_rows, sweep.tile_columns)
        table = MaskTable(plan.mask.intervals, *sizes)
        table.fill(plan.problem, stream)
    plan.make(stream, *((work.dq_sums.address, work.dq_sums.size) if sweep.adds_dq else ()))

    boxes = sweep.tile_rows, spec.page_rows or sweep.tile_columns, sweep.tile_columns
    described = [
        Source.of(tensor, box, width)
        for tensors, box in zip(operands, boxes, strict=False)
        for tensor, width in zip(tensors, widths, strict=False)
    ]
    maps, sources = zip(*described, strict=True)
    arguments = _Arguments(plan, weighting, work, table, pages, sources, spec)
    _sweep(*maps, *maps[:1] * (_MAPS - len(maps)), arguments).launch(
        grid=[plan.problem.blocks, 1, 1],
        block=[128 * (1 + sweep.warpgroups), 1, 1],
        smem=arguments.shared(0).end,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def _sweep(
    map0: GridConstant[TensorMap],
    map1: GridConstant[TensorMap],
    map2: GridConstant[TensorMap],
    map3: GridConstant[TensorMap],
    map4: GridConstant[TensorMap],
    arguments: _Arguments,
) -> None:
    maps = map0, map1, map2, map3, map4
    shared = arguments.shared(ptx.shared_base())
    producer_registers, consumer_registers = _REGISTERS[shared.sweep.warpgroups]
    warp = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
    if ptx.thread() == 0:
        shared.initialise()
        for i in cutlass.range_constexpr(len(arguments.sources)):
            ptx.asm("prefetch.tensormap [%0];", maps[i].get_ptr())
    cute.arch.sync_threads()
    if warp < 4:
        cute.arch.setmaxregister_decrease(producer_registers)
        if warp == 0:
            arguments.producer(shared, maps).run()
    else:
        cute.arch.setmaxregister_increase(consumer_registers)
        arguments.work.run(Consumer(arguments.plan, shared, arguments.weighting, (warp >> 2) - 1))
