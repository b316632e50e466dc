"""The producers of a forward over an e4m3 cache, which turn its codes into the consumers' 16-bit tiles.

| Warps | Role |
| --- | --- |
| 1 | `_Fetcher`: the rows, and both column operands' codes. Each 128 land in the first of their two panels |
| 2, 3 | a `_Widener` each, which widens half of the rows of both operands in place |

Keys take the dtype of the queries. Values and their weights are fp16, to which one instruction widens.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.attention.schedule.stream import DONE, Step
from keen_attn.kernels.attention.sm90.loaders import ColumnLoader, RowLoader
from keen_attn.kernels.attention.sm90.producers import Producers, by_warp
from keen_attn.kernels.attention.sm90.shared import Shared
from keen_attn.kernels.device import fp8, ptx
from keen_attn.kernels.device.channel import Allocator, Channel
from keen_attn.kernels.device.sm90.tiles import Tile, stored_width

_GROUP = 128  # codes of a row in one panel


@dataclass(frozen=True)
class _Shared(Shared):
    landed: tuple[Channel, ...]  # the codes of each column operand, in its own buffers

    @staticmethod
    def of(shared: Shared) -> "_Shared":
        memory, rows = Allocator(shared.end), shared.sweep.tile_columns
        landed = tuple(
            Channel(memory.take(x.stages * 16), 0, x.stages, rows * (width + -width % _GROUP))
            for x, width in zip(shared.columns, shared.widths, strict=True)
        )
        changes = {"dtypes": (shared.dtypes[0], cutlass.Float16), "end": memory.end}
        return _Shared(**vars(shared) | changes, landed=landed)

    def initialise(self) -> None:
        for channel in self.columns:
            channel.initialise(self.sweep.warpgroups * 4, producer_threads=64)
        Shared.initialise(replace(self, columns=self.landed))


@dataclass(frozen=True)
class _CodeLoader(ColumnLoader):
    shared: _Shared

    def by_lanes(self, boxes: int) -> bool:
        return True

    def landing(self, count: Int32) -> tuple[Channel, Tile]:
        channel, tile = self.shared.landed[self.index], self.shared.column_tile(self.index, count)
        width = channel.stage_bytes // tile.rows // 2
        return channel, replace(tile, width=width, panel_bytes=2 * tile.panel_bytes)


@dataclass(frozen=True, kw_only=True)
class _Fetcher(RowLoader):
    codes: tuple[_CodeLoader, ...]

    def serve(self, count: Int32, step: Step) -> None:
        """The rows come last, since their buffer may be free only once the consumers have this step."""
        sequence = self.shared.stream.item(step.item).sequence
        for loader in self.codes:
            loader.load_pages(count, step, sequence)
        super().serve(count, step)


@dataclass(frozen=True)
class _Widener:
    shared: _Shared
    index: Int32

    @cute.jit
    def run(self) -> None:
        count = Int32(0)
        while not self.shared.stream.take(count).has(DONE):
            for operand in cutlass.range_constexpr(2):
                self.widen(operand, count)
            count += 1
        for closing in cutlass.range(count, count + 2, unroll=1):
            for operand in cutlass.range_constexpr(2):
                self.shared.columns[operand].acquire(closing)
                self.shared.columns[operand].publish(closing)

    def widen(self, operand: int, count: Int32) -> None:
        """A load cannot pass a store, so the loads run ahead."""
        tile, ahead = self.shared.column_tile(operand, count), self.shared.sweep.producer_registers // 8 + 1
        width = stored_width(tile.width)
        groups = (tile.take_features(x, min(width - x, _GROUP)) for x in range(0, width, _GROUP))
        pieces = [piece for group in groups for piece in self.pieces(group)]
        self.shared.landed[operand].wait(count)
        loaded = [ptx.load("shared", source, 2) for source, _ in pieces[:ahead]]
        for i, (_, target) in enumerate(pieces):
            pairs = [pair for word in loaded[i] for pair in fp8.widen_to(tile.dtype, word, True)]
            loaded += [ptx.load("shared", source, 2) for source, _ in pieces[i + ahead :][:1]]
            if i % ahead == 0:  # other lanes read what this one overwrites
                cute.arch.sync_warp()
            ptx.store("shared", target, *pairs)
        cute.arch.fence_proxy("async.shared", space="cta")
        self.shared.columns[operand].publish(count)

    def pieces(self, group: Tile) -> Iterator[tuple[Int32, Int32]]:
        """Where each eight of the lane's codes lie, and where they go.

        The warp has four of every eight rows, in an order that avoids bank conflicts.
        """
        lanes = group.width // 8  # of a row
        piece = ptx.lane() & (lanes - 1)
        for first in range(0, 4, 32 // lanes):
            turn = first + ptx.divide(ptx.lane(), lanes)
            row = (turn & 1) * 4 + (turn >> 1) + self.index * 2
            source = group.address + row * 128 + (piece * 8 ^ row * 16)
            target = group.address + row * 128 + (piece >> 3) * group.panel_bytes + ((piece ^ row) & 7) * 16
            yield from ((source + x, target + x) for x in range(0, group.rows * 128, 1024))


@dataclass(frozen=True)
class WideningProducers(Producers):
    def shared(self, kind: Any, base: Any) -> Any:
        return _Shared.of(super().shared(kind, base))

    def run(self, shared: Any, maps: tuple, warp: Int32, *_: Any, **__: Any) -> None:
        rows, *columns = zip(maps, self.sources, strict=False)
        codes = (
            _CodeLoader(self.plan, shared, i, x, self.pages, None, None, None) for i, x in enumerate(columns)
        )
        fetcher = _Fetcher(self.plan, shared, (rows,), codes=tuple(codes))
        by_warp(warp, lambda: self.schedule(shared), fetcher.run, _Widener(shared, warp - 2).run)
