"""What each block of the decoding sweep leaves in global memory for the kernel that closes the call."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from keen_attn.kernels.attention.decoding.work import Work
from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import ITEM_BYTES
from keen_attn.kernels.specs.decoding import THREADS

_NOTE_BYTES = ITEM_BYTES + 16


@dataclass(frozen=True)
class Notes:
    """First each block's work that an earlier share began, if any. Then whether each saw bad metadata."""

    address: Int64
    blocks: Int32

    @property
    def _own(self) -> Int64:
        return self.address + ptx.block() * _NOTE_BYTES

    def _flag_of(self, block: Int32) -> Int64:
        return self.address + (self.blocks * _NOTE_BYTES + block * 4)

    def clear(self) -> None:
        """A barrier must follow."""
        ptx.store("global", self._own + ptx.thread() * 4, 0, when=ptx.thread() < _NOTE_BYTES // 4)
        ptx.store("global", self._flag_of(ptx.block()), 0, when=ptx.thread() == 0)

    def flag(self, when: Boolean) -> None:
        ptx.store("global", self._flag_of(ptx.block()), 1, when=when)

    def leave(self, work: Work) -> None:
        writes = (work.item.split > 0) & (ptx.thread() == 0)
        work.item.store("global", self._own, when=writes)
        ptx.store("global", self._own + ITEM_BYTES, work.index, when=writes)

    def work(self, plan: Plan) -> Work:
        """It is split 0 if there is none."""
        return Work.of(plan, Item.load("global", self._own), ptx.load("global", self._own + ITEM_BYTES))

    @cute.jit
    def any_flag(self) -> Boolean:
        """For the block."""
        flags = Int32(0)
        for first in cutlass.range(ptx.thread(), self.blocks, 4 * THREADS, unroll=1):
            for i in cutlass.range_constexpr(4):
                flags |= ptx.load("global", self._flag_of(ptx.least(first + i * THREADS, self.blocks - 1)))
        return ptx.at_barrier("or", flags != 0, 0, THREADS)
