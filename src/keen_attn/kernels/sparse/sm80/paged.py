"""Sparse MLA over FP8 caches on warp-level products: the forward, with a walk that widens the keys.

The crews have four warps, so each warp has one group of features. After the forward's own shared memory, each
stage has its table, and then a word for each key that is -1 if the key is skipped.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80.crew import Crew
from keen_attn.kernels.device.sm80.tiles import Tile
from keen_attn.kernels.sparse import key_walk
from keen_attn.kernels.sparse.paged.mantissas import GROUPS, Mantissas
from keen_attn.kernels.sparse.paged.widening import KeyTile, Widening
from keen_attn.kernels.sparse.sm80 import forward, gather
from keen_attn.kernels.sparse.softmax import SparseCall
from keen_attn.kernels.specs.dsa_paged import PagedSparseSpec
from keen_attn.kernels.specs.wide import HALF


def _table_offset(spec: PagedSparseSpec, stage: Any) -> Any:
    size = Widening(spec, spec.tiling.threads).table_bytes + spec.tiling.columns * 4
    return forward.shared_offsets(spec.tiling, spec.width)[-1] + stage * size


@dataclass(frozen=True)
class HalfCrew(Crew):
    """For up to eight heads, whose scores the band's other rows repeat. That spares shared memory's banks."""

    def add_up(self, accs: list[cute.Tensor]) -> None:
        (scores,) = accs
        places = [i for i in range(cute.size(scores)) if i % 4 < 2]
        upper = cute.make_rmem_tensor(len(places), Float32)
        for j, i in enumerate(places):
            upper[j] = scores[i]
        super().add_up([upper])
        for j, i in enumerate(places):
            scores[i], scores[i + 2] = upper[j], upper[j]


@dataclass(frozen=True)
class _CacheWalk(key_walk.KeyWalk):
    """Its `work` ends that many slots after its start."""

    keys: Any  # `Caches`

    @property
    def widening(self) -> Widening:
        return Widening(self.keys.spec, self.keys.spec.tiling.threads)

    def key_tile(self, step: Int32) -> KeyTile:
        tile, stage = self.tile(step), step - ptx.divide(step, self.stages) * self.stages
        table = self.first_stage.address + _table_offset(self.keys.spec, stage)
        return KeyTile((tile.address, tile.take_features(HALF, HALF).address), table, tile.dtype)

    def skipped(self, step: Int32, column: Int32) -> Int32:
        return self.key_tile(step).table + self.widening.table_bytes + column * 4

    def mantissas(self, step: Int32) -> Mantissas:
        return self.widening.mantissas(self.key_tile(step).table)

    def place(self, step: Any) -> Int32:
        return step * self.first_stage.rows + self.widening.column

    def slot(self, step: Any) -> Int32:
        place = self.place(step)
        return self.selection.read(self.work.query, self.work.start + place, place < self.work.end)

    def start_key(self, step: Int32, slot: Int32) -> None:
        record, widening = self.keys.locate(slot, self.work.start + self.place(step)), self.widening
        widening.start(self.key_tile(step), record)
        ptx.store("shared", self.skipped(step, widening.column), record.mark, when=widening.leads)

    @cute.jit
    def run(self, visit: Callable[[Int32, Tile, list[Int32]], None]) -> None:
        slots = [self.slot(i) for i in range(self.stages)]
        for i in cutlass.range_constexpr(self.stages - 1):
            self.start_key(Int32(i), slots[i])
        slot = slots[-1]
        for step in cutlass.range(self.steps, unroll=1):
            following = self.slot(step + self.stages)
            self.widening.finish(self.key_tile(step), self.stages - 2)
            cute.arch.sync_threads()
            self.start_key(step + (self.stages - 1), slot)
            column = ptx.lane() & (self.first_stage.rows - 1)
            visit(step, self.tile(step), [ptx.load("shared", self.skipped(step, column))])
            slot = following
        cute.arch.cp_async_wait_group(0)


def _run_block(call: SparseCall) -> None:
    spec, tiling, work = call.spec, call.spec.tiling, call.selection.work(Int32(0))
    assert tiling.crew == GROUPS
    work = dataclasses.replace(work, end=call.selection.extent(work))
    first_stage = Tile.at(ptx.shared_base(), tiling.columns, spec.width, call.kv.dtype)
    copies = gather.WarpCopies(tiling.threads)
    walk = _CacheWalk(call.selection, work, call.kv, first_stage, tiling.stages, copies)
    crew_type = HalfCrew if spec.half_band else Crew
    forward.attend(call, tiling, walk, walk.mantissas if spec.has_mantissas else None, crew_type)


@cute.kernel
def _forward(call: SparseCall) -> None:
    _run_block(call)


def launch(call: SparseCall, stream: Any) -> None:
    tiling = call.spec.tiling
    key_walk.launch(_forward(call), call.selection, tiling, _table_offset(call.spec, tiling.stages), stream)
