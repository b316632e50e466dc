"""A warp's share of an item: its rows, the products that make scores, and the place of each band."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.band import Band, StepPlace
from keen_attn.kernels.attention.schedule.boolean_table import BooleanTable
from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.attention.schedule.stream import FIRST, PARTIAL
from keen_attn.kernels.attention.sm80.loads import Loads
from keen_attn.kernels.attention.sm80.steps import Step
from keen_attn.kernels.attention.weights.weighting import RowState, Weighting
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.crew import Crew
from keen_attn.kernels.device.sm80.tiles import BAND, Tile, Words
from keen_attn.kernels.device.tensors import GlobalTensor

Held = list[list[Words]]  # for each row operand, or in a pair for the warp's own


@dataclass(frozen=True)
class Consumer:
    loads: Loads
    weighting: Weighting

    @property
    def sweep(self) -> Any:
        return self.loads.plan.sweep

    @property
    def crew(self) -> Crew:
        return Crew(self.sweep.crew_size, self.loads.base + self.loads.layout.partials)

    @property
    def crew_index(self) -> Int32:
        return self.crew.index & (self.sweep.crews - 1) if self.sweep.paired else self.crew.index

    @property
    def weighs(self) -> Boolean:
        """Which warp of a pair this is: see `paired_sweep`."""
        return ptx.thread() >= self.sweep.copiers

    def either(self, weighers: Tile, partners: Tile) -> Tile:
        return replace(weighers, address=ptx.select(self.weighs, weighers.address, partners.address))

    def crew_rows(self, tile: Tile) -> Tile:
        count = BAND * self.sweep.bands
        return tile.take_rows(self.crew_index * count, count)

    def own_rows(self, operand: int) -> list[Tile]:
        return [self.crew_rows(tile) for tile in self.loads.row_tiles(operand, self.crew.member)]

    def own_columns(self, operand: int, stage: Int32) -> Tile:
        return self.crew.share(self.loads.column_tile(operand, stage))

    def open_rows(self, step: Step) -> Held:
        """Start copying the rows. Those that are held also arrive, and make way for the columns."""
        self.loads.start_rows(step)
        if waits := any(self.sweep.held):
            tiles.await_copies()
        own = (self.own_rows(i)[0] for i in range(len(self.loads.operands.rows)))
        held = [tiles.load_operand(tile) for tile in ([self.either(*own)] if self.sweep.paired else own)]
        if waits:
            cute.arch.sync_threads()
        return held

    def dot(self, operand: int, held: Held, stage: Int32) -> list[cute.Tensor]:
        """`rows @ columns.T`, over this warp's features."""
        return self.dot_tiles(held[operand], self.own_rows(operand)[1], self.own_columns(operand, stage))

    def dot_tiles(self, held: list[Words], rest: Tile, columns: Tile) -> list[cute.Tensor]:
        sweep = self.sweep
        slices = [tiles.accumulators(sweep.bands, sweep.tile_columns) for _ in range(sweep.own_parts)]
        for feature in range(0, columns.width, 16):
            beyond = feature - (columns.width - rest.width)
            if beyond < 0:
                rows = [words[feature // 4 :][:4] for words in held]
            else:
                rows = [rest.square(row, beyond, True) for row in range(0, rest.rows, BAND)]
            tiles.dot_step(slices[feature * sweep.own_parts // columns.width], rows, columns, feature)
        for accs in zip(*slices, strict=True):
            for i in range(cute.size(accs[0])):
                accs[0][i] = ptx.add_in_pairs([acc[i] for acc in accs])
        return slices[0]

    def places(self, step: Step, stage: Int32) -> list["WarpPlace"]:
        first_row = self.crew_index * (BAND * self.sweep.bands)
        return [
            WarpPlace(self.loads.plan, self.weighting, self.loads, step, stage, first_row + BAND * band)
            for band in range(self.sweep.bands)
        ]

    def hide(self, scores: list[cute.Tensor], step: Step, stage: Int32) -> None:
        """Modify the scores first."""
        for place, own in zip(self.places(step, stage), scores, strict=True):
            self.weighting.modify(place, own)
        ptx.choose(step.has(PARTIAL), lambda: self._hide(scores, step))

    def _hide(self, scores: list[cute.Tensor], step: Step) -> None:
        for place, own in zip(self.places(step, Int32(0)), scores, strict=True):
            place.hide_unseen(own, place.seen())

    def adjust(self, rows: list[RowState], scores: list[cute.Tensor], step: Step, stage: Int32) -> None:
        for own, place, band in zip(rows, self.places(step, stage), scores, strict=True):
            own.adjust_if_needed(place, band)

    def carry(self, rows: list[RowState], sums: Any, loads: Boolean, stores: Boolean) -> None:
        """Warps that have the same rows each take their own part of those rows' `Carry`."""
        carry, features = self.loads.plan.carry, sum(cute.size(accs[0]) * 2 for accs in sums)
        member = Int32(self.weighs) if self.sweep.paired else self.crew.member
        assert features * self.sweep.crew_size * (1 + self.sweep.paired) <= carry.width
        for band, (own, *accs) in enumerate(zip(rows, *sums, strict=True)):
            first_row, feature = (self.crew_index * self.sweep.bands + band) * BAND, member * features
            decays = carry.decays(own, first_row, member)
            for acc in accs:
                carry.exchange(acc, first_row, feature, decays, loads, stores)
                feature += cute.size(acc) * 2

    def write(self, out: GlobalTensor, place: "WarpPlace", acc: cute.Tensor, scales: list[Float32]) -> None:
        place.write(out, acc, scales, self.crew.member * (cute.size(acc) * 2))


@dataclass(frozen=True)
class WarpPlace(Band, StepPlace):
    """One of a warp's bands in one step, as a weighting sees it."""

    plan: Plan
    weighting: Weighting
    loads: Loads
    step: Step
    stage: Int32
    row: Int32

    def first_row(self) -> Int32:
        return self.row

    @property
    def first(self) -> Boolean:
        return self.step.has(FIRST)

    @property
    def band(self) -> Band:
        return self

    @property
    def leads(self) -> Boolean | None:
        return Consumer(self.loads, self.weighting).crew.member == 0 if self.sweep.score_parts > 1 else None

    def item(self) -> Item:
        return self.loads.steps.item()

    def head(self) -> Int32:
        return self.loads.steps.heads(self.step)[0]

    def kv_head(self) -> Int32:
        return self.loads.steps.heads()[1]

    def column(self) -> Int32:
        return self.step.column

    def seen(self) -> list[Int32]:
        item, step = self.loads.steps.item(), self.step
        seen = self.seen_in(item, step)
        if (table := BooleanTable.of(self.plan)) is None:
            return seen
        head = self.loads.steps.heads(step)[0]
        allowed = table.words(item.sequence, head, item.row, step.column, self.row * 2 + ptx.lane())
        return [a & b for a, b in zip(seen, allowed, strict=True)]

    def row_stats(self, index: int, which: int, group: int) -> tuple[Float32, ...]:
        address = self.loads.row_stats_at(index, which, self.stage) + (ptx.lane() & 3) * 16 + group * 64
        return ptx.load("shared", address, 4, Float32)

    def spread_row_stats(self, index: int, which: int) -> tuple[Int32, ...]:
        pair = ptx.lane() & (self.plan.sweep.tile_columns // 2 - 1)
        return ptx.load("shared", self.loads.row_stats_at(index, which, self.stage) + pair * 8, 2)
