"""The attention kernel: one to three persistent blocks on each SM.

| Warps | Role | Registers, with one block on an SM |
| --- | --- | --- |
| 0 | `Scheduler` | 40 |
| 1 | `RowLoader` | 40 |
| 2, 3 | a `ColumnLoader` each | 40 |
| 4 on | `ValueSweep` or `GradientSweep`, with 64 rows for each warpgroup | 232 |

`Shared` lays out the channels between them, and `tuning` sizes those within 227 KiB.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, GridConstant, Int32
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.schedule.mask_table import MaskTable
from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.scheduler import Scheduler
from keen_attn.kernels.attention.sm90.consumer import Consumer
from keen_attn.kernels.attention.sm90.dq_adder import DqAdder
from keen_attn.kernels.attention.sm90.gradient_sweep import GradientSweep
from keen_attn.kernels.attention.sm90.loaders import describe_operands, make_loaders
from keen_attn.kernels.attention.sm90.shared import Shared
from keen_attn.kernels.attention.sm90.value_sweep import ValueSweep
from keen_attn.kernels.attention.stages.finish import QuerySums
from keen_attn.kernels.attention.weights.weighting import Weighting
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90.tiles import Source
from keen_attn.kernels.device.tensors import ELEMENT_TYPES
from keen_attn.kernels.specs.attention import AttentionSpec


@dataclass(frozen=True)
class Job:
    """One sweep of a pass. `operands` are the rows', the columns', and any beside the cache."""

    plan: Plan
    work: ValueSweep | GradientSweep
    operands: tuple[tuple[cute.Tensor, ...], ...]
    spec: AttentionSpec  # with the widths of those
    pages: Pages | None = None
    waits: bool = False  # whether it reads what an earlier sweep writes


@dataclass(frozen=True)
class _Arguments:
    plan: Plan
    weighting: Weighting
    work: ValueSweep | GradientSweep
    pages: Pages | None
    sources: tuple[Source, ...]
    spec: Constexpr[AttentionSpec]
    waits: Constexpr[bool]  # whether it may start only when the kernel before it has ended

    def shared(self, base: Any) -> Shared:
        dtypes = tuple(ELEMENT_TYPES[name] for name in self.spec.dtypes)
        row_stats = self.weighting.row_stats(self.plan.sweep)
        return Shared.at(base, self.plan.sweep, self.spec.widths, dtypes, len(row_stats))

    def scheduler(self, shared: Shared) -> Scheduler:
        hides_padding = self.spec.softmax and (self.plan.sweep.adds_dq or not self.plan.sweep.by_keys)
        return Scheduler(self.plan, MaskTable.of(self.plan), self.spec.beside, hides_padding, shared.stream)

    def loaders(self, shared: Shared, maps: tuple[TensorMap, ...]) -> tuple[Any, ...]:
        operands = tuple(zip(maps, self.sources, strict=False))
        row_stats = self.weighting.row_stats(self.plan.sweep)
        sums = self.work.dq_sums if isinstance(self.work, GradientSweep) else None
        adders = tuple(DqAdder(shared, sums, i) if self.plan.sweep.adds_dq else None for i in range(2))
        return make_loaders(self.plan, shared, operands, self.pages, row_stats, adders)


def launch(call: Call, weighting: Weighting, jobs: list[Job], cleared: QuerySums | None, stream: Any) -> None:
    """Run sweeps that write different outputs.

    The plans are made side by side, and a sweep starts on each SM as soon as the one before leaves it.
    So each of these kernels waits for its predecessor before it *ends*. The first sweep, and any that
    `waits`, does so before it starts.
    """
    call.make_plans([job.plan for job in jobs], stream, cleared)
    for job in jobs:
        sweep, spec = job.plan.sweep, job.spec
        maps, sources = describe_operands(spec, sweep, job.operands)
        arguments = _Arguments(
            job.plan, weighting, job.work, job.pages, sources, spec, job.waits or job is jobs[0]
        )
        _sweep(*maps, arguments).launch(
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
    shared = arguments.shared(ptx.lone_shared_base())
    warp = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
    if ptx.thread() == 0:
        shared.initialise()
        for i in cutlass.range_constexpr(len(arguments.sources)):
            ptx.asm("prefetch.tensormap [%0];", maps[i].get_ptr())
    shared.fill_ones()
    cute.arch.sync_threads()
    if warp < 4:
        cute.arch.setmaxregister_decrease(shared.sweep.producer_registers)
        loaders = arguments.loaders(shared, maps)
        if warp == 0:
            if cutlass.const_expr(arguments.waits):
                cute.arch.griddepcontrol_wait()
            arguments.scheduler(shared).run()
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
        # Through a shuffle, so that the assembler keeps it: reading it again would stall each step.
        lane = cute.arch.shuffle_sync(ptx.lane(), ptx.lane())
        arguments.work.run(Consumer(arguments.plan, shared, arguments.weighting, warp - 4, lane))
