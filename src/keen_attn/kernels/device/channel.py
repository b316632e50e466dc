"""A ring of shared-memory buffers between one producer warp and the consumer warps."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Int32, Int64

from keen_attn.kernels.device import ptx


class Allocator:
    """Lays out shared memory. From a `base` of 0, `end` is the size."""

    def __init__(self, base: Any) -> None:
        self.end = base

    def take(self, size: int) -> Any:
        start, self.end = self.end, self.end + size
        return start


@dataclass(frozen=True)
class Channel:
    """Each side counts its own uses from zero and passes that count, so the channel itself has no state."""

    barriers: Int32  # 16 bytes a stage: "full", then "empty"
    buffers: Int32
    stages: int
    stage_bytes: int

    def stage(self, use: Int32) -> Int32:
        return use - ptx.divide(use, self.stages) * self.stages

    def _lap(self, use: Int32) -> Int32:
        return ptx.divide(use, self.stages) & 1

    def _barrier(self, use: Int32, offset: int) -> cute.Pointer:
        address = self.full_barrier(use) + offset
        return cute.make_ptr(Int64, address, AddressSpace.smem, assumed_align=8)

    def full_barrier(self, use: Int32) -> Int32:
        return self.barriers + self.stage(use) * 16

    def empty_barrier(self, use: Int32) -> Int32:
        return self.full_barrier(use) + 8

    def buffer(self, use: Int32) -> Int32:
        return self.buffers + self.stage(use) * self.stage_bytes

    def initialise(self, consumer_warps: int, producer_threads: int = 1) -> None:
        """For one thread, before a block-wide barrier."""
        self.initialise_threads(producer_threads, consumer_warps * 32)

    def initialise_threads(self, producers: int, consumers: int) -> None:
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self._barrier(Int32(stage), 0), producers)
            cute.arch.mbarrier_init(self._barrier(Int32(stage), 8), consumers)

    def acquire(self, use: Int32) -> None:
        """Producer: wait until every consumer has released the buffer's previous contents."""
        cute.arch.mbarrier_wait(self._barrier(use, 8), self._lap(use) ^ 1)

    def expect(self, use: Int32, copied_bytes: int) -> None:
        """Each producer thread: publish its earlier writes, once that many bytes have been copied in too."""
        cute.arch.mbarrier_arrive_and_expect_tx(self._barrier(use, 0), copied_bytes)

    def publish(self, use: Int32, when: Boolean | None = None) -> None:
        """Each producer thread: the same, where nothing is copied."""
        ptx.asm("mbarrier.arrive.shared.b64 _, [%0];", self.full_barrier(use), when=when)

    def wait(self, use: Int32) -> None:
        """Consumer: wait until the buffer is full."""
        cute.arch.mbarrier_wait(self._barrier(use, 0), self._lap(use))

    def wait_with(self, use: Int32, other: "Channel", other_use: Int32) -> None:
        """Wait for two channels in the time of one."""
        ptx.asm(
            "{ .reg .pred a, b; AGAIN: mbarrier.try_wait.parity.shared.b64 a, [%0], %1;"
            " mbarrier.try_wait.parity.shared.b64 b, [%2], %3; and.pred a, a, b; @!a bra AGAIN; }",
            *(self.full_barrier(use), self._lap(use), other.full_barrier(other_use), other._lap(other_use)),
        )

    def release(self, use: Int32, when: Boolean | None = None) -> None:
        """Consumer, every thread: it has finished reading the buffer.

        One arrival for each warp is no faster, and racecheck does not see that it covers the other lanes.
        """
        ptx.asm("mbarrier.arrive.shared.b64 _, [%0];", self.empty_barrier(use), when=when)
