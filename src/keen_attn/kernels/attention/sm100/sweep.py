"""The attention kernel: a persistent block on each SM, for one slice of the outputs' features.

| Warps | Role | Registers, with 256 rows |
| --- | --- | --- |
| 0 | `Scheduler` | 40 |
| 1 to 3 | `RowLoader`, and a `ColumnLoader` for each operand | 40 |
| 4 | `Products`; it also owns tensor memory | 56 |
| 8 on | `Compute` | 208 |

With fewer rows, the registers that every thread has at launch are enough. `Shared` lays out both memories,
and `tuning` sizes the tiles within 227 KiB and 512 columns.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, GridConstant, Int32
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.attention.schedule.mask_table import MaskTable
from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.scheduler import Scheduler
from keen_attn.kernels.attention.sm90.loaders import describe_operands, make_loaders
from keen_attn.kernels.attention.sm100.compute import Compute, Results
from keen_attn.kernels.attention.sm100.products import Products
from keen_attn.kernels.attention.sm100.shared import Shared
from keen_attn.kernels.attention.weights.weighting import Weighting
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90.tiles import Source
from keen_attn.kernels.device.sm100 import memory
from keen_attn.kernels.device.tensors import ELEMENT_TYPES
from keen_attn.kernels.specs.attention import AttentionSpec

_PRODUCT_WARP, _FIRST_COMPUTE_WARP = 4, 8


@dataclass(frozen=True)
class _Arguments:
    plan: Plan
    weighting: Weighting
    results: Results
    pages: Pages | None
    sources: tuple[Source, ...]
    spec: Constexpr[AttentionSpec]
    waits: Constexpr[bool]  # whether it may start only when the kernel before it has ended

    def shared(self, base: Any) -> Shared:
        dtypes = tuple(ELEMENT_TYPES[name] for name in self.spec.dtypes)
        row_stats = self.weighting.row_stats(self.plan.sweep)
        return Shared.at(base, self.plan.sweep, self.spec.widths, dtypes, len(row_stats))

    def schedule(self, shared: Shared) -> None:
        hides_padding = self.spec.softmax and not self.plan.sweep.by_keys
        ptx.await_predecessor(self.waits)
        Scheduler(self.plan, MaskTable.of(self.plan), self.spec.beside, hides_padding, shared.stream).run()
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()

    def loaders(self, shared: Any, maps: tuple[TensorMap, ...]) -> tuple[Any, ...]:
        operands = tuple(zip(maps, self.sources, strict=False))
        row_stats = self.weighting.row_stats(self.plan.sweep)
        features = 0, 0 if self.plan.sweep.differentiates else shared.first_feature(1)
        return make_loaders(self.plan, shared, operands, self.pages, row_stats, features=features)


def launch(
    spec: AttentionSpec,
    plan: Plan,
    weighting: Weighting,
    results: Results,
    operands: Any,
    pages: Pages | None,
    waits: bool,
    stream: Any,
) -> None:
    """As on Hopper, it starts on each SM as soon as the kernel before leaves, and ends after that one."""
    maps, sources = describe_operands(spec, plan.sweep, operands)
    arguments = _Arguments(plan, weighting, results, pages, sources, spec, waits)
    _sweep(*maps, arguments).launch(
        grid=[plan.problem.blocks, plan.sweep.slices, 1],
        block=[32 * (_FIRST_COMPUTE_WARP + plan.sweep.compute_warps), 1, 1],
        smem=arguments.shared(0).end,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


def _take_registers(shared: Shared, count: int) -> None:
    if shared.sweep.row_parts > 1:
        (cute.arch.setmaxregister_decrease if count < 128 else cute.arch.setmaxregister_increase)(count)


def _leave_tensor_memory(shared: Shared, wait: Any) -> None:
    memory.before_barrier()
    wait(barrier_id=1, number_of_threads=32 * (1 + shared.sweep.compute_warps))


@cute.kernel
def _sweep(
    map0: GridConstant[TensorMap],
    map1: GridConstant[TensorMap],
    map2: GridConstant[TensorMap],
    map3: GridConstant[TensorMap],
    map4: GridConstant[TensorMap],
    arguments: _Arguments,
) -> None:
    maps, shared = (map0, map1, map2, map3, map4), arguments.shared(ptx.shared_base())
    warp = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
    if ptx.thread() == 0:
        shared.initialise()
        for i in cutlass.range_constexpr(len(arguments.sources)):
            ptx.asm("prefetch.tensormap [%0];", maps[i].get_ptr())
    if warp == _PRODUCT_WARP:
        memory.allocate(shared.slot)
    memory.sync_block()
    base = Int32(cute.arch.make_warp_uniform(ptx.load("shared", shared.slot)))
    if warp < _PRODUCT_WARP:
        _take_registers(shared, 40)
        loaders = arguments.loaders(shared, maps)
        if warp == 0:
            arguments.schedule(shared)
        elif warp == 1:
            loaders[0].run()
        elif warp == 2:
            loaders[1].run()
        else:
            loaders[2].run()
    elif warp < _FIRST_COMPUTE_WARP:
        _take_registers(shared, 56)
        if warp == _PRODUCT_WARP:
            Products(shared, base).run()
            _leave_tensor_memory(shared, cute.arch.barrier)
            memory.after_barrier()
            memory.free(base)
    else:
        _take_registers(shared, 208)
        own = warp - _FIRST_COMPUTE_WARP
        Compute(arguments.plan, shared, arguments.weighting, arguments.results, base, own).run()
        _leave_tensor_memory(shared, cute.arch.barrier_arrive)
