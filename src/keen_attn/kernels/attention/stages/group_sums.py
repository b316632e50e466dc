"""fp32 sums of `dk` and `dv`, for a sweep whose blocks share out the query heads of a group.

A block that walks a whole group keeps that many heads of `q`, `dout` and `dq` in L2, and its work is that
many times as long. With few key heads the first overflows L2, and the second leaves SMs idle.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.attention.schedule.plan import Item
from keen_attn.kernels.attention.stages.plane_sums import PlaneSums
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.device.tensors import GlobalTensor


@dataclass(frozen=True)
class GroupSums:
    dk: PlaneSums
    dv: PlaneSums

    @staticmethod
    def at(address: Int64, keys: Int32, key_heads: Int32, widths: tuple[int, int]) -> "GroupSums":
        """With 0 `keys` they are not in use."""
        dk = PlaneSums(address, keys, key_heads, widths[0], 4)
        return GroupSums(dk, PlaneSums(address + dk.size, keys, key_heads, widths[1], 4))

    @property
    def in_use(self) -> Boolean:
        return self.dk.rows > 0

    @property
    def end(self) -> Int64:
        return self.dv.address + self.dv.size

    def add(self, dk: cute.Tensor, dv: cute.Tensor, item: Item, first_row: Int32, head: Int32) -> None:
        """A warp's accumulators, whose band of keys starts at `first_row` of the item. `dk` has no gain."""
        row = item.row + first_row
        for sums, acc in ((self.dk, dk), (self.dv, dv)):
            sums.add([acc], head, item.sequence.k_start + row, Int32(0), item.sequence.len_k - row)

    @cute.jit
    def round(self, dk: GlobalTensor, dv: GlobalTensor, softmax: Softmax, length: Int32, stream: Any) -> None:
        if self.in_use:
            self.dk.round(dk, softmax.scale_after(None), stream, length)
            self.dv.round(dv, softmax.unlifted(Float32(1.0)), stream, length)
