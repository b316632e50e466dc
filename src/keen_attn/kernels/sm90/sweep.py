"""The attention kernel: a persistent block on each SM.

| Warps | Role | Registers, with 2 / 3 consumer warpgroups |
| --- | --- | --- |
| 0 | `Scheduler` | 40 / 32 |
| 1 | `RowLoader` | 40 / 32 |
| 2, 3 | a `ColumnLoader` each | 40 / 32 |
| 4 on | `ValueSweep` or `GradientSweep`, with 64 rows for each warpgroup | 232 / 160 |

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
from keen_attn.kernels.common.scheduler import Scheduler
from keen_attn.kernels.common.weighting import Silu
from keen_attn.kernels.sm90.consumer import Consumer
from keen_attn.kernels.sm90.gradient_sweep import GradientSweep
from keen_attn.kernels.sm90.loaders import ColumnLoader, Pages, RowLoader
from keen_attn.kernels.sm90.shared import Shared
from keen_attn.kernels.sm90.tiles import Source
from keen_attn.kernels.sm90.value_sweep import ValueSweep
from keen_attn.kernels.specs import AttentionSpec

_MAPS = 5


@dataclass(frozen=True)
class Job:
    """One sweep of a pass. `operands` are the rows', the columns', and any beside the cache."""

    plan: Plan
    work: ValueSweep | GradientSweep
    operands: tuple[tuple[cute.Tensor, ...], ...]
    pages: Pages | None = None


@dataclass(frozen=True)
class _Arguments:
    plan: Plan
    weighting: Silu
    work: ValueSweep | GradientSweep
    pages: Pages | None
    sources: tuple[Source, ...]
    spec: Constexpr[AttentionSpec]
    leads: Constexpr[bool]  # whether this is the first sweep of its pass

    def shared(self, base: Any) -> Shared:
        dtype = cutlass.BFloat16 if self.spec.dtype == "bfloat16" else cutlass.Float16
        return Shared.at(base, self.plan.sweep, (self.spec.head_dim, self.spec.value_dim), dtype)

    def loaders(self, shared: Shared, maps: tuple[TensorMap, ...]) -> tuple[RowLoader | ColumnLoader, ...]:
        operands, rows = tuple(zip(maps, self.sources, strict=False)), len(shared.rows)
        beside = operands[rows + 2 :] or (None, None)
        columns = (
            ColumnLoader(self.plan, shared, i, operands[rows + i], self.pages, beside[i]) for i in range(2)
        )
        return RowLoader(self.plan, shared, operands[:rows]), *columns


def launch(spec: AttentionSpec, weighting: Silu, jobs: list[Job], stream: Any) -> None:
    """Run sweeps that write different outputs.

    The plans are made side by side, and a sweep starts on each SM as soon as the one before leaves it.
    So each of these kernels waits for its predecessor before it *ends*, and the first sweep before it starts.
    """
    for job in jobs:
        if (table := MaskTable.of(job.plan)) is not None:
            table.fill(job.plan.problem, stream)
    for job in jobs:
        sums = job.work.dq_sums if isinstance(job.work, GradientSweep) else None
        job.plan.make(stream, job is not jobs[0], *(() if sums is None else (sums.address, sums.size)))
    for job in jobs:
        sweep = job.plan.sweep
        boxes = sweep.tile_rows, spec.page_rows or sweep.tile_columns, sweep.tile_columns
        described = [
            Source.of(tensor, box, width)
            for tensors, box in zip(job.operands, boxes, strict=False)
            for tensor, width in zip(tensors, (spec.head_dim, spec.value_dim), strict=False)
        ]
        maps, sources = zip(*described, strict=True)
        arguments = _Arguments(job.plan, weighting, job.work, job.pages, sources, spec, job is jobs[0])
        _sweep(*maps, *maps[:1] * (_MAPS - len(maps)), arguments).launch(
            grid=[job.plan.problem.blocks, 1, 1],
            block=[128 * (1 + sweep.warpgroups), 1, 1],
            smem=arguments.shared(0).end,
            min_blocks_per_mp=sweep.residents,
            preferred_smem_carveout=100,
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
    warp = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
    if ptx.thread() == 0:
        shared.initialise()
        for i in cutlass.range_constexpr(len(arguments.sources)):
            ptx.asm("prefetch.tensormap [%0];", maps[i].get_ptr())
    cute.arch.sync_threads()
    if warp < 4:
        cute.arch.setmaxregister_decrease(shared.sweep.producer_registers)
        loaders = arguments.loaders(shared, maps)
        if warp == 0:
            if cutlass.const_expr(arguments.leads):
                cute.arch.griddepcontrol_wait()
            Scheduler(
                arguments.plan, shared.stream, MaskTable.of(arguments.plan), arguments.spec.beside
            ).run()
            cute.arch.griddepcontrol_launch_dependents()
            cute.arch.griddepcontrol_wait()
        elif warp == 1:
            loaders[0].run()
        elif warp == 2:
            loaders[1].run()
        else:
            loaders[2].run()
    else:
        cute.arch.setmaxregister_increase(shared.sweep.consumer_registers)
        arguments.work.run(Consumer(arguments.plan, shared, arguments.weighting, warp - 4))
