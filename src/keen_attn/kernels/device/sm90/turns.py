"""Warpgroups that use the tensor cores in turn, so that one's arithmetic hides behind another's products."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.device import ptx

_FIRST_BARRIER = 1  # of the named barriers, one for each warpgroup
FREE_BARRIER = 4  # the first that is left for other uses


@dataclass(frozen=True)
class Turns:
    index: Int32  # of this warpgroup
    warpgroups: int  # or 0 for no turns

    @cute.jit
    def open(self) -> None:
        if cutlass.const_expr(self.warpgroups):
            if self.index == self.warpgroups - 1:
                self.hand_on()

    @cute.jit
    def close(self) -> None:
        if cutlass.const_expr(self.warpgroups):
            if self.index == 0:
                self.wait()

    def wait(self) -> None:
        if self.warpgroups:
            cute.arch.barrier(barrier_id=_FIRST_BARRIER + self.index, number_of_threads=256)

    def hand_on(self) -> None:
        if self.warpgroups:
            following = ptx.select(self.index == self.warpgroups - 1, 0, self.index + 1)
            cute.arch.barrier_arrive(barrier_id=_FIRST_BARRIER + following, number_of_threads=256)
