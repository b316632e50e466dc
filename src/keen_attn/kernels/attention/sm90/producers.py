"""The first four warps of a sweep on Hopper or Blackwell: the scheduler, and the three loaders."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Int32
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.attention.schedule.mask_table import MaskTable
from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.scheduler import Scheduler
from keen_attn.kernels.attention.sm90.bias_loader import BiasLoader, BiasSource
from keen_attn.kernels.attention.sm90.loaders import ColumnLoader, RowLoader
from keen_attn.kernels.attention.weights.weighting import Weighting
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90.tiles import Source
from keen_attn.kernels.device.tensors import ELEMENT_TYPES
from keen_attn.kernels.specs.attention import AttentionSpec


@dataclass(frozen=True)
class Producers:
    plan: Plan
    weighting: Weighting
    pages: Pages | None
    sources: tuple[Source, ...]  # of the rows, the columns, and any beside the cache
    spec: Constexpr[AttentionSpec]  # with the widths of those
    waits: Constexpr[bool]  # whether it may start only when the kernel before it has ended
    bias: BiasSource | None  # whose tensor map is the last

    @staticmethod
    def of(
        spec: AttentionSpec, plan: Plan, weighting: Weighting, operands: Any, pages: Pages | None, waits: bool
    ) -> tuple[tuple[TensorMap, ...], "Producers"]:
        """With five tensor maps, of which some may be spare."""
        sweep: Any = plan.sweep
        boxes = sweep.tile_rows // sweep.row_parts, spec.page_size or sweep.tile_columns, sweep.tile_columns
        sides = zip(operands, boxes, strict=False)
        found = (Source.of(x, box, spec.widths[min(i, 1)]) for side, box in sides for i, x in enumerate(side))
        maps, sources = zip(*found, strict=True)
        maps, bias = maps + maps[:1] * (5 - len(maps)), None
        if sweep.bias_stages:
            assert len(sources) < 5
            bias_map, bias = BiasSource.of(weighting, sweep)
            maps = (*maps[:4], bias_map)
        return maps, Producers(plan, weighting, pages, sources, spec, waits, bias)

    def shared(self, kind: Any, base: Any) -> Any:
        """The family's `Shared`."""
        sweep, dtypes = self.plan.sweep, tuple(ELEMENT_TYPES[name] for name in self.spec.dtypes)
        return kind.at(base, sweep, self.spec.widths, dtypes, len(self.weighting.row_stats(sweep)))

    def open(self, shared: Any, maps: tuple) -> None:
        """For one thread, before a block-wide barrier."""
        shared.initialise()
        for tensor_map in maps[: len(self.sources)]:
            ptx.asm("prefetch.tensormap [%0];", tensor_map.get_ptr())

    def run(
        self, shared: Any, maps: tuple, warp: Int32, adders: Any = (None, None), features: Any = (0, 0)
    ) -> None:
        plan, rows, operands = self.plan, len(shared.rows), tuple(zip(maps, self.sources, strict=False))
        beside, stats = (
            operands[rows + 2 :] or (None, None),
            (*self.weighting.row_stats(plan.sweep), None, None),
        )
        first, second = (
            ColumnLoader(
                plan, shared, i, operands[rows + i], self.pages, beside[i], stats[i], adders[i], features[i]
            )
            for i in range(2)
        )
        bias = None if self.bias is None else BiasLoader(shared, maps[4], self.bias)
        by_warp(
            warp,
            lambda: self.schedule(shared),
            RowLoader(plan, shared, operands[:rows], bias).run,
            first.run,
            second.run,
        )

    def schedule(self, shared: Any) -> None:
        plan, hides_padding = self.plan, self.spec.hides_padding(self.plan.sweep)
        ptx.await_predecessor(self.waits)
        Scheduler(plan, MaskTable.of(plan), self.spec.beside, hides_padding, shared.stream).run()
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()


def by_warp(warp: Int32, *roles: Any, first: int = 0) -> None:
    if len(roles) == 1:
        return roles[0]()
    ptx.choose(warp == first, roles[0], lambda: by_warp(warp, *roles[1:], first=first + 1))
