"""Merging the splits of a row's keys (split-KV). They are added in a fixed order, so the bits repeat."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.attention.stages.finish import THREADS, load_eight
from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import SPLIT_STATS_BYTES


@dataclass(frozen=True)
class Merged:
    """The splits so far. Each LSE is measured from the highest shift, and each weight from `max_lse`."""

    shift: Float32
    max_lse: Float32
    total: Float32
    sums: list[Float32]

    @staticmethod
    def of_none(count: int) -> "Merged":
        return Merged(Float32(NO_MAX), Float32(NO_MAX), Float32(0.0), [Float32(0.0)] * count)

    def adding(self, values: list[Float32], stats: Sequence[Float32], factor: Float32) -> "Merged":
        """With a split's output, and its LSE as an offset and a shift: see `Softmax`."""
        offset, own_shift = stats
        shift = ptx.larger(self.shift, own_shift)
        lse = ptx.select(own_shift == NO_MAX, -math.inf, (own_shift - shift) * factor + offset, Float32)
        before = ptx.larger(self.max_lse + (self.shift - shift) * factor, NO_MAX)
        max_lse = ptx.larger(before, lse)
        decay, weight = ptx.exp2(before - max_lse), ptx.exp2(lse - max_lse)
        sums = [x * decay + y * weight for x, y in zip(self.sums, values, strict=True)]
        return Merged(shift, max_lse, self.total * decay + weight, sums)

    def plus(self, values: list[Float32]) -> "Merged":
        """With a split's plain sums."""
        return dataclasses.replace(self, sums=[x + y for x, y in zip(self.sums, values, strict=True)])

    def close(self) -> tuple[Float32, Float32]:
        """The whole row's offset, and the factor for its sums."""
        empty = self.shift == NO_MAX
        total = ptx.select(empty, 1.0, self.total, Float32)
        offset = ptx.select(empty, 0.0, self.max_lse + ptx.real("lg2.approx", total), Float32)
        return offset, ptx.real("rcp.approx.ftz", total)


@dataclass(frozen=True)
class SplitSums:
    """fp32 `[slots, heads, tile_rows, width]`, with no more slots times heads than there are blocks."""

    address: Int64
    heads: Int32
    tile_rows: Constexpr[int]
    width: Constexpr[int]
    softmax: Constexpr[bool]  # then a row is a split's own output, and its LSE follows

    def at(self, slot: Int32, head: Int32, row: Int32, feature: Any) -> Int64:
        pitch = self.width * 4 + SPLIT_STATS_BYTES * self.softmax
        return self.address + (((slot * self.heads + head) * self.tile_rows + row) * pitch + feature * 4)

    def grid(self, plan: Plan) -> list[Any]:
        """Of a kernel that merges. Each split has a thread for each eight features of its rows."""
        return [plan.problem.blocks, self._blocks, 1]

    @property
    def _blocks(self) -> int:
        return -(-self.tile_rows * self.width // (8 * THREADS))

    @cute.jit
    def merge(self, plan: Plan, out: GlobalTensor, factor: Float32, stream: Any) -> None:
        """`factor` is that of softmax's scores, or else of the sums."""
        if plan.may_split:
            _merge(self, plan, out, factor).launch(
                grid=self.grid(plan), block=[THREADS, 1, 1], stream=stream, use_pdl=plan.sweep.chains
            )

    def adding(
        self, merged: Merged, place: tuple[Int32, Int32, Int32], feature: Int32, factor: Float32
    ) -> Merged:
        values = load_eight(self.at(*place, feature))
        if self.softmax:
            return merged.adding(values, ptx.load("global", self.at(*place, self.width), 2, Float32), factor)
        return merged.plus(values)

    def slot_and_head(self) -> tuple[Int32, Int32]:
        """Of a block that merges."""
        slot = ptx.divide(ptx.block(), self.heads)
        return slot, ptx.block() - slot * self.heads

    @cute.jit
    def gather(self, item: Item, rows: Int32, factor: Float32, write: Constexpr[Any]) -> None:
        """The blocks of all a tile's splits merge its `rows`, with up to 32 lanes for each eight features.

        The first of those lanes calls `write` with the row, the first feature and what is `Merged`.
        """
        shift = ptx.least(31 - Int32(cute.arch.clz(item.splits)), 5)
        thread = (item.split * self._blocks + ptx.slice_index()) * THREADS + ptx.thread()
        member, element = thread & ((Int32(1) << shift) - 1), (thread >> shift) * 8
        row = ptx.divide(element, self.width)
        if cute.arch.vote_any_sync(row < rows):
            merged, feature, head = Merged.of_none(8), element - row * self.width, self.slot_and_head()[1]
            for split in cutlass.range(
                member, ptx.select(row < rows, item.splits, 0), Int32(1) << shift, unroll=1
            ):
                merged = self.adding(merged, (item.slot - item.split + split, head, row), feature, factor)
            for step in cutlass.range(shift, unroll=1):
                merged = self.with_lane(merged, Int32(1) << step, factor)
            if (row < rows) & (member == 0):
                write(row, feature, merged)

    def with_lane(self, merged: Merged, distance: Int32, factor: Float32) -> Merged:
        def theirs(*own: Float32) -> list[Float32]:
            return [cute.arch.shuffle_sync_bfly(x, distance) for x in own]

        if not self.softmax:
            return merged.plus(theirs(*merged.sums))
        offset, scale = merged.close()
        return merged.adding(theirs(*(x * scale for x in merged.sums)), theirs(offset, merged.shift), factor)

    def write(
        self, out: GlobalTensor, item: Item, factor: Float32, row: Int32, feature: Int32, merged: Merged
    ) -> None:
        scale, row = merged.close()[1] if self.softmax else factor, item.sequence.q_start + item.row + row
        values = [x * scale for x in merged.sums]
        out.store(row, self.slot_and_head()[1], feature, values, Boolean(True), item.sequence.index)


@cute.kernel
def _merge(sums: SplitSums, plan: Plan, out: GlobalTensor, factor: Float32) -> None:
    ptx.await_predecessor(plan.sweep.chains)
    if sums.slot_and_head()[0] < plan.totals()[1]:
        item = Item.load("global", plan.split_address(sums.slot_and_head()[0]))
        rows = ptx.least(item.sequence.len_q - item.row, sums.tile_rows)
        sums.gather(item, rows, factor, partial(sums.write, out, item, factor))
