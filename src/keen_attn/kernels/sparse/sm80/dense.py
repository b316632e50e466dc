"""Dense MLA on warp-level products: a block runs the forward for each piece of its share."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80.tiles import Tile
from keen_attn.kernels.sparse import key_walk
from keen_attn.kernels.sparse.dense.pieces import Slots
from keen_attn.kernels.sparse.selection import Work
from keen_attn.kernels.sparse.sm80 import forward, gather
from keen_attn.kernels.sparse.softmax import SparseCall


@dataclass(frozen=True)
class _PageWalk(key_walk.KeyWalk):
    """It reads pages, and makes ids of them only a step later, so that no warp waits for the table."""

    selection: Slots

    def read(self, step: Any) -> list[Int32]:
        return [self.selection.page(at, at < self.work.end) for at in self.places(step)]

    def start(self, step: Int32, ids: list[Int32]) -> list[Int32]:
        return super().start(step, list(map(self.selection.id_in, ids, self.places(step))))


def _attend(call: SparseCall, piece: Work) -> None:
    tiling, slots = call.spec.tiling, call.selection.ids_of(piece)
    assert isinstance(slots, Slots)
    first_stage = Tile.at(ptx.shared_base(), tiling.columns, call.spec.width, call.kv.dtype)
    copies = gather.WarpCopies(tiling.threads)
    forward.attend(call, tiling, _PageWalk(slots, piece, call.kv, first_stage, tiling.stages, copies))


@cute.kernel
def _forward(call: SparseCall) -> None:
    ptx.await_predecessor(call.chains)
    for item in cutlass.range(call.selection.items(), unroll=1):
        _attend(call, call.selection.work(item))


def launch(call: SparseCall, stream: Any) -> None:
    tiling = call.spec.tiling
    shared_bytes = forward.shared_offsets(tiling, call.spec.width)[-1]
    key_walk.launch(_forward(call), call.selection, tiling, shared_bytes, stream, call.chains)
