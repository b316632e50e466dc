"""Merging the splits of a row's keys (split-KV). They are added in order, so the bits repeat."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.attention.stages.finish import THREADS, load_eight
from keen_attn.kernels.attention.weights.softmax import NO_MAX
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

    def close(self) -> tuple[Float32, Float32]:
        """The whole row's offset, and the factor for its sums."""
        empty = self.shift == NO_MAX
        total = ptx.select(empty, 1.0, self.total, Float32)
        offset = ptx.select(empty, 0.0, self.max_lse + ptx.real("lg2.approx", total), Float32)
        return offset, ptx.real("rcp.approx.ftz", total)


@dataclass(frozen=True)
class SplitSums:
    """fp32 `[slots, heads, tile_rows, width]`, in which slots times heads is at most the grid's width."""

    address: Int64
    heads: Int32
    tile_rows: Constexpr[int]
    width: Constexpr[int]
    softmax: Constexpr[bool]  # then a row is a split's own output, and its LSE follows

    def at(self, slot: Int32, head: Int32, row: Int32, feature: Any) -> Int64:
        pitch = self.width * 4 + SPLIT_STATS_BYTES * self.softmax
        return self.address + (((slot * self.heads + head) * self.tile_rows + row) * pitch + feature * 4)

    @cute.jit
    def merge(self, plan: Plan, out: GlobalTensor, factor: Float32, stream: Any) -> None:
        """`factor` is that of softmax's scores, or else of the sums."""
        if plan.may_split:
            grid = [plan.problem.blocks, -(-self.tile_rows * self.width // (8 * THREADS)), 1]
            _merge(self, plan, out, factor).launch(
                grid=grid, block=[THREADS, 1, 1], stream=stream, use_pdl=plan.sweep.chains
            )

    def adding(
        self, merged: Merged, place: tuple[Int32, Int32, Int32], feature: Int32, factor: Float32
    ) -> Merged:
        values = load_eight(self.at(*place, feature))
        if self.softmax:
            return merged.adding(values, ptx.load("global", self.at(*place, self.width), 2, Float32), factor)
        return dataclasses.replace(merged, sums=[x + y for x, y in zip(merged.sums, values, strict=True)])

    def share(self) -> tuple[Int32, Int32, Int32, Int32]:
        """For a thread that merges: its slot, head and row, and the first of its eight features."""
        slot, element = ptx.divide(ptx.block(), self.heads), (ptx.slice_index() * THREADS + ptx.thread()) * 8
        row = ptx.divide(element, self.width)
        return slot, ptx.block() - slot * self.heads, row, element - row * self.width

    @cute.jit
    def gather(
        self, first: tuple[Int32, Int32, Int32], splits: Int32, feature: Int32, factor: Float32
    ) -> Merged:
        """From the first split's slot, head and row."""
        merged = Merged.of_none(8)
        for split in cutlass.range(splits, unroll=4):
            merged = self.adding(merged, (first[0] + split, *first[1:]), feature, factor)
        return merged

    def finished(self, merged: Merged, factor: Float32) -> list[Float32]:
        scale = merged.close()[1] if self.softmax else factor
        return [x * scale for x in merged.sums]


@cute.kernel
def _merge(sums: SplitSums, plan: Plan, out: GlobalTensor, factor: Float32) -> None:
    """The blocks of a tile's first split merge all its splits."""
    ptx.await_predecessor(plan.sweep.chains)
    slot, head, row, feature = sums.share()
    if slot < plan.totals()[1]:
        item = Item.load("global", plan.split_address(slot))
        if (item.split == 0) & (row < ptx.least(item.sequence.len_q - item.row, sums.tile_rows)):
            merged = sums.gather((slot, head, row), item.splits, feature, factor)
            values, row = sums.finished(merged, factor), item.sequence.q_start + item.row + row
            out.store(row, head, feature, values, Boolean(True), item.sequence.index)
