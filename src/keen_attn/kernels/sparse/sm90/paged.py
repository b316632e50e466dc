"""Sparse MLA over FP8 caches on Hopper: the gathered forward, with loaders that widen the keys."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.attention.sm90.wide_shared import WideShared
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.sparse.paged.mantissas import GROUP_WIDTH, GROUPS, Mantissas
from keen_attn.kernels.sparse.paged.widening import KeyTile, Widening
from keen_attn.kernels.sparse.selection import Work
from keen_attn.kernels.sparse.sm90 import gather
from keen_attn.kernels.sparse.sm90.launch import Gathered, launch_sweep
from keen_attn.kernels.sparse.softmax import SparseCall
from keen_attn.kernels.specs.dsa_paged import PagedSparseSpec
from keen_attn.kernels.specs.wide import HALF, PANEL


def _table(shared: WideShared, spec: PagedSparseSpec, stage: Any) -> Any:
    """Those of the stages of keys follow the sweep's own shared memory."""
    return (shared.end + 15 & -16) + stage * Widening(spec, gather.THREADS).table_bytes


@dataclass(frozen=True)
class _Widener(gather.Gatherer):
    @property
    def widening(self) -> Widening:
        return Widening(self.kv.spec, gather.THREADS)

    def read(self, work: Work, first: Int32) -> list[Int32]:
        """The thread's place in the list, its slot, and its slot in the step after.

        The prefetch of that one then waits for no load, which would hold up the copies of a whole tile.
        """
        place = first + self.widening.column
        places = place, place + self.shared.sweep.tile_columns
        return [place, *(self.selection.read(work.query, at, at < work.end) for at in places)]

    def load_keys(self, count: Int32, cue: Int32, keys: list[Int32], following: list[Int32]) -> None:
        """Whatever the copies do not need is done while they are on their way."""
        shared, widening, (_, slot, next_slot), next_place = self.shared, self.widening, keys, following[0]
        record = self.kv.locate(slot, next_place - shared.sweep.tile_columns)  # which spares a register
        halves = shared.kept[0].buffer(count), shared.kept[1].buffer(count)
        tile = KeyTile(halves, _table(shared, self.kv.spec, shared.kept[0].stage(count)), shared.dtype)
        for channel in shared.kept:
            channel.acquire(count)
        widening.start(tile, record)

        shared.steps.acquire(count)
        ptx.store("shared", shared.step_data(count) + widening.column * 4, record.mark, when=widening.leads)
        self.announce(count, cue)
        self.kv.prefetch(self.kv.locate(next_slot, next_place), widening.leads)
        widening.finish(tile)
        for channel in shared.kept:
            channel.publish(count)


def _scale(scores: cute.Tensor, table: Mantissas, group: int) -> None:
    factors = table.factors(group)
    warpgroup.wait_group(0)
    table.scale(scores, factors)


@dataclass(frozen=True)
class _Cached(Gathered):
    @property
    def scales_columns(self) -> bool:
        return self.call.spec.has_mantissas

    def load(self) -> None:
        _Widener(self.call.selection, self.shared, self.call.kv, self.call.rows, None).run()

    def mantissas(self, count: Int32) -> Mantissas:
        table = _table(self.shared, self.call.spec, self.shared.kept[0].stage(count))
        return Widening(self.call.spec, gather.THREADS).mantissas(table)

    def start_scaled_scores(self, scores: cute.Tensor, rows: tiles.Tile, held: Any, count: Int32) -> None:
        table = self.mantissas(count)
        matter = table.matter()
        for group in range(GROUPS + 1):
            first, width = group * GROUP_WIDTH, GROUP_WIDTH if group < GROUPS else PANEL
            half = min(first // HALF, 1)
            keys = self.shared.kept_tile(half, count).take_features(first - half * HALF, width)
            own = tiles.take_operand(held, first - HALF, width) if half else rows.take_features(first, width)
            tiles.multiply(scores, [(own, keys)], (False, False), group > 0)
            if group < GROUPS:
                ptx.choose(matter, partial(_scale, scores, table, group))

    def scaled_weights(self, first_feature: int, count: Int32) -> cute.Tensor:
        shared = self.shared
        steps = range(shared.sweep.tile_columns // 16)
        words = [word for step in steps for word in shared.handoff_tile(count).load_step(step)]
        scaled = self.mantissas(count).weigh(words, first_feature // GROUP_WIDTH, shared.dtype)
        return tiles.operand_of(scaled, shared.dtype)


def launch(call: SparseCall, stream: Any) -> None:
    sweep = call.spec.sweep
    end = _table(WideShared.at(0, sweep, call.kv.dtype), call.spec, sweep.kept_stages)
    launch_sweep(call, _Cached, end, stream)
