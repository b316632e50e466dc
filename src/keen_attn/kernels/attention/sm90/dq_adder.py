"""A sweep by keys adds its share of `dq` to fp32 sums: consumers stage it, and the column loaders send it."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.attention.schedule.plan import ROW_OFFSET
from keen_attn.kernels.attention.schedule.stream import Step
from keen_attn.kernels.attention.sm90.shared import Shared, dq_share
from keen_attn.kernels.attention.stages.finish import DQ_PANEL
from keen_attn.kernels.attention.weights.anchored import tile_sign
from keen_attn.kernels.device import ptx

_PITCH = DQ_PANEL * 4
_PANEL_BYTES = 64 * _PITCH


def _staging(shared: Shared, count: Int32, warpgroup: Any) -> tuple[Int32, Int32, int]:
    """The use of the channel, its buffer, and how many panels that has. Any leaks and probes follow them."""
    assert shared.dq is not None
    use = count * 2 + warpgroup
    return use, shared.dq.buffer(use), dq_share(shared.widths[0]) // DQ_PANEL


def reserve(shared: Shared, count: Int32, warpgroup: Int32) -> None:
    assert shared.dq is not None
    shared.dq.acquire(_staging(shared, count, warpgroup)[0])


def await_staging(shared: Shared, count: Int32, warpgroup: Int32) -> None:
    """Wait until that warpgroup has found its `dq` of that step. Step -1 counts as done."""
    assert shared.dq is not None
    shared.dq.wait(_staging(shared, count, warpgroup)[0])


def stage(shared: Shared, count: Int32, warp: Int32, lane: Int32, q_start: Int32, values: list[Any]) -> None:
    """Once the buffer is reserved. `values` are whole panels of an accumulator, then any leaks."""
    assert shared.dq is not None
    use, buffer, panels = _staging(shared, count, warp >> 2)
    row = (warp & 3) * 16 + (lane >> 2)
    offset = row * _PITCH + ((q_start + row) & 3) * 32 + (lane & 3) * 8

    for panel in range(len(values) * 2 // DQ_PANEL):
        for i in range(0, DQ_PANEL // 2, 2):
            place = (offset ^ (i // 4 * 32)) + (panel * _PANEL_BYTES + i // 2 % 2 * 8 * _PITCH)
            ptx.store("shared", buffer + place, *values[panel * DQ_PANEL // 2 + i :][:2])
    if len(values) * 2 % DQ_PANEL:
        place = panels * _PANEL_BYTES + (warp & 3) * 128 + lane * 4
        ptx.store("shared", buffer + place, *values[-4:], when=lane & 3 == 0)
    shared.dq.expect(use, 0)


@dataclass(frozen=True)
class DqAdder:
    """A loader warp's second job. A warpgroup has 64 queries, or if that is all, half their features."""

    shared: Shared
    sums: Any  # `QuerySums`, or with leaks `LeakSums`
    warpgroup: int

    @cute.jit
    def add(self, count: Int32) -> None:
        """Wait for step `count` to be staged, and add those of its rows that are inside the sequence."""
        shared, by_queries = self.shared, self.shared.sweep.tile_columns > 64
        assert shared.dq is not None
        use, buffer, panels = _staging(shared, count, self.warpgroup)
        step, first = shared.stream.step(count), 64 * self.warpgroup * by_queries
        row = shared.stream.item(step.item).sequence.q_start + step.column + first
        valid = ptx.least(step.valid - first, 64)
        shared.dq.wait(use)
        cute.arch.fence_proxy("async.shared", space="cta")
        self.send(buffer, panels, step, row, valid)
        cute.arch.cp_async_bulk_commit_group()
        # With half of the features each, both warpgroups have the same leaks.
        if cutlass.const_expr(shared.ones is not None and (by_queries or self.warpgroup == 0)):
            self.add_leaks(buffer + panels * _PANEL_BYTES, step, row, valid)
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        shared.dq.release(use)

    def send(self, staged: Int32, count: int, step: Step, row: Int32, valid: Int32) -> None:
        first = self.warpgroup * 2 * (self.shared.sweep.tile_columns == 64)
        panels = [4 + self.warpgroup] * (count > 2) + [first, first + 1][:count]
        for place, panel in enumerate(panels):
            if panel * DQ_PANEL < self.sums.width:
                ptx.asm(
                    "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;",
                    *(self.sums.at(step.head, panel, row), staged + place * _PANEL_BYTES, valid * _PITCH),
                    when=(valid > 0) & (ptx.lane() == 0),
                )

    def add_leaks(self, staged: Int32, step: Step, row: Int32, valid: Int32) -> None:
        own = (ptx.lane() >> 3) * 16 + (ptx.lane() & 7)
        address = self.sums.leak_at(step.head, row + own)
        sign = tile_sign(ptx.load("shared", self.shared.stream.item_address(step.item) + ROW_OFFSET))
        words = ptx.load("shared", staged + ptx.lane() * 16, 4)
        for half in range(2):
            leak, probe = (word.bitcast(Float32) for word in (words[half * 2], words[half * 2 + 1] ^ sign))
            self.sums.add_floats(address + half * 64, [leak, probe], own + half * 8 < valid)
