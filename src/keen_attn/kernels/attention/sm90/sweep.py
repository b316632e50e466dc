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
from cutlass import GridConstant, Int32
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.sm90.consumer import Consumer
from keen_attn.kernels.attention.sm90.dq_adder import DqAdder
from keen_attn.kernels.attention.sm90.gradient_sweep import GradientSweep
from keen_attn.kernels.attention.sm90.producers import Producers
from keen_attn.kernels.attention.sm90.shared import Shared
from keen_attn.kernels.attention.sm90.value_sweep import ValueSweep
from keen_attn.kernels.attention.sm90.widening import WideningProducers
from keen_attn.kernels.attention.weights.weighting import Weighting
from keen_attn.kernels.device import ptx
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


def launch(weighting: Weighting, jobs: list[Job], stream: Any) -> None:
    """Run sweeps that write different outputs.

    The plans are made side by side, and a sweep starts on each SM as soon as the one before leaves it.
    So each of these kernels waits for its predecessor before it *ends*. The first sweep, and any that
    `waits` or redoes heads, does so before it starts.
    """
    for job in jobs:
        sweep, waits = job.plan.sweep, job.waits or job is jobs[0]
        maps, producers = Producers.of(job.spec, job.plan, weighting, job.operands, job.pages, waits)
        if job.spec.quantised:
            producers = WideningProducers(**vars(producers))
        _sweep(*maps, producers, job.work).launch(
            grid=[job.plan.problem.blocks, 1, 1],
            block=[128 * (1 + sweep.warpgroups), 1, 1],
            smem=producers.shared(Shared, 0).end,
            min_blocks_per_mp=sweep.residents,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )


def _adders(shared: Shared, work: Any) -> list[DqAdder | None]:
    return [DqAdder(shared, work.dq_sums, i) if shared.sweep.adds_dq else None for i in range(2)]


@cute.kernel
def _sweep(
    map0: GridConstant[TensorMap],
    map1: GridConstant[TensorMap],
    map2: GridConstant[TensorMap],
    map3: GridConstant[TensorMap],
    map4: GridConstant[TensorMap],
    producers: Producers,
    work: Any,
) -> None:
    maps = map0, map1, map2, map3, map4
    if cutlass.const_expr(producers.plan.redo is None):
        _run(maps, producers, work)
    else:  # nearly always there is no head to redo
        cute.arch.griddepcontrol_wait()
        if producers.plan.totals()[0] > 0:
            _run(maps, producers, work)
        else:
            cute.arch.griddepcontrol_launch_dependents()


@cute.jit
def _run(maps: tuple, producers: Producers, work: Any) -> None:
    shared = producers.shared(Shared, ptx.lone_shared_base())
    warp = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
    if ptx.thread() == 0:
        producers.open(shared, maps)
    shared.fill_ones()
    cute.arch.sync_threads()
    if warp < 4:
        cute.arch.setmaxregister_decrease(shared.sweep.producer_registers)
        producers.run(shared, maps, warp, _adders(shared, work))
    else:
        cute.arch.setmaxregister_increase(shared.sweep.consumer_registers)
        # Through a shuffle, so that the assembler keeps it: reading it again would stall each step.
        lane = cute.arch.shuffle_sync(ptx.lane(), ptx.lane())
        work.run(Consumer(producers.plan, shared, producers.weighting, warp - 4, lane))
