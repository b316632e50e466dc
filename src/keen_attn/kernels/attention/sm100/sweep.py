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

from typing import Any

import cutlass.cute as cute
from cutlass import GridConstant, Int32
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.sm90.producers import Producers
from keen_attn.kernels.attention.sm100.compute import Compute, Results
from keen_attn.kernels.attention.sm100.products import Products
from keen_attn.kernels.attention.sm100.shared import Shared
from keen_attn.kernels.attention.weights.weighting import Weighting
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm100 import memory
from keen_attn.kernels.specs.attention import AttentionSpec

_PRODUCT_WARP, _FIRST_COMPUTE_WARP = 4, 8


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
    maps, producers = Producers.of(spec, plan, weighting, operands, pages, waits)
    _sweep(*maps, producers, results).launch(
        grid=[plan.problem.blocks, plan.sweep.slices, 1],
        block=[32 * (_FIRST_COMPUTE_WARP + plan.sweep.compute_warps), 1, 1],
        smem=producers.shared(Shared, 0).end,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


def _first_value(shared: Shared) -> Any:
    """A forward loads only its own slice of the values."""
    return 0 if shared.sweep.differentiates else shared.first_feature(1)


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
    producers: Producers,
    results: Results,
) -> None:
    maps, shared = (map0, map1, map2, map3, map4), producers.shared(Shared, ptx.shared_base())
    warp = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
    if ptx.thread() == 0:
        producers.open(shared, maps)
    if warp == _PRODUCT_WARP:
        memory.allocate(shared.slot)
    memory.sync_block()
    base = Int32(cute.arch.make_warp_uniform(ptx.load("shared", shared.slot)))
    if warp < _PRODUCT_WARP:
        _take_registers(shared, 40)
        producers.run(shared, maps, warp, features=(0, _first_value(shared)))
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
        Compute(producers.plan, shared, producers.weighting, results, base, own).run()
        _leave_tensor_memory(shared, cute.arch.barrier_arrive)
