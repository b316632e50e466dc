"""A sweep by keys adds its share of `dq` to fp32 sums: consumers stage it, and the column loaders send it."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.attention.schedule.plan import ROW_OFFSET
from keen_attn.kernels.attention.schedule.stream import Step
from keen_attn.kernels.attention.sm90.shared import Shared
from keen_attn.kernels.attention.stages.finish import QuerySums
from keen_attn.kernels.attention.weights.anchored import tile_sign
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90.tiles import panel_width


def _staging(shared: Shared, count: Int32, warpgroup: Any) -> tuple[Int32, Int32, int]:
    """The use of the channel, its buffer, and the most pitch of its 64 rows. Any leaks and probes follow."""
    assert shared.dq is not None
    use = count * 2 + warpgroup
    return use, shared.dq.buffer(use), panel_width(shared.widths[0]) * 4


def reserve(shared: Shared, count: Int32, warpgroup: Int32) -> None:
    assert shared.dq is not None
    shared.dq.acquire(_staging(shared, count, warpgroup)[0])


def stage(
    shared: Shared, sums: QuerySums, count: Int32, warp: Int32, lane: Int32, q_start: Int32, acc: cute.Tensor
) -> None:
    """For a consumer that has reserved the buffer. Rows get the layout of the `sums`."""
    assert shared.dq is not None
    use, buffer, pitch = _staging(shared, count, warp >> 2)
    row, own_pitch = (warp & 3) * 16 + (lane >> 2), sums.pitch(warp >> 2)
    offset = row * own_pitch + ((q_start + row) & 3) * 32 + (lane & 3) * 8
    for i in range(0, pitch // 8, 2):
        group, half = i // 4, i // 2 % 2
        place = (offset ^ (group % 4 * 32)) + (group // 4 * 128 + half * 8 * own_pitch)
        inside = own_pitch == pitch if group >= 4 and sums.width % 64 else None
        ptx.store("shared", buffer + place, acc[i], acc[i + 1], when=inside)
    if shared.ones is not None:
        place = 64 * pitch + (warp & 3) * 128 + lane * 4
        ptx.store("shared", buffer + place, *(acc[pitch // 8 + i] for i in range(4)), when=lane & 3 == 0)
    shared.dq.expect(use, 0)


@dataclass(frozen=True)
class DqAdder:
    """A loader warp's second job. A warpgroup has 64 queries, or if there are no more, a panel of them."""

    shared: Shared
    sums: Any  # `QuerySums`, or with leaks `LeakSums`
    warpgroup: int

    @cute.jit
    def add(self, count: Int32) -> None:
        """Wait for step `count` to be staged, and add those of its rows that are inside the sequence."""
        shared, by_queries = self.shared, self.shared.sweep.tile_columns > 64
        assert shared.dq is not None
        use, buffer, pitch = _staging(shared, count, self.warpgroup)
        step, first = shared.stream.step(count), 64 * self.warpgroup * by_queries
        row = shared.stream.item(step.item).sequence.q_start + step.column + first
        valid, panel = ptx.least(step.valid - first, 64), self.warpgroup * (not by_queries)
        shared.dq.wait(use)
        cute.arch.fence_proxy("async.shared", space="cta")
        ptx.asm(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;",
            *(self.sums.at(step.head, panel, row), buffer, valid * self.sums.pitch(panel)),
            when=(valid > 0) & (ptx.lane() == 0),
        )
        cute.arch.cp_async_bulk_commit_group()
        # With a panel each, both warpgroups have the same leaks.
        if cutlass.const_expr(shared.ones is not None and (by_queries or self.warpgroup == 0)):
            self.add_leaks(buffer + 64 * pitch, step, row, valid)
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        shared.dq.release(use)

    def add_leaks(self, staged: Int32, step: Step, row: Int32, valid: Int32) -> None:
        own = (ptx.lane() >> 3) * 16 + (ptx.lane() & 7)
        address = self.sums.leak_at(step.head, row + own)
        sign = tile_sign(ptx.load("shared", self.shared.stream.item_address(step.item) + ROW_OFFSET))
        words = ptx.load("shared", staged + ptx.lane() * 16, 4)
        for half in range(2):
            leak, probe = (word.bitcast(Float32) for word in (words[half * 2], words[half * 2 + 1] ^ sign))
            self.sums.add_floats(address + half * 64, [leak, probe], own + half * 8 < valid)
