"""Joining the results of the splits of each query's ids (split-KV), which took no account of the sinks."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.weights.softmax import NO_MAX
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import read_row
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.sparse.softmax import Attending
from keen_attn.kernels.specs.wide import VALUE_DIM

_FEATURES = 64  # of four lanes, in the order of an accumulator's first row


def merge(splits: Attending, whole: Attending, of: Selection, stream: Any) -> None:
    """A warp for each query and head."""
    block = [VALUE_DIM // _FEATURES * 4, 1, 1]
    _merge(splits, of.splits, whole).launch(grid=[of.queries * of.heads, 1, 1], block=block, stream=stream)


@dataclass(frozen=True)
class _Merged:
    """The splits so far. Each LSE is measured from the highest shift, and each weight from `max_lse`."""

    shift: Float32
    max_lse: Float32
    total: Float32
    sums: list[Float32]

    def adding(self, splits: Attending, split: Int32, head: Int32) -> "_Merged":
        softmax = splits.normalisers.softmax
        offset, own_shift = ptx.load("global", softmax.stats.at(head, split), 2, Float32)
        values, shift = _values(splits, split, head), ptx.larger(self.shift, own_shift)
        lse = ptx.select(
            own_shift == NO_MAX, -math.inf, (own_shift - shift) * softmax.factor + offset, Float32
        )
        before = ptx.larger(self.max_lse + (self.shift - shift) * softmax.factor, NO_MAX)
        max_lse = ptx.larger(before, lse)
        decay, weight = ptx.exp2(before - max_lse), ptx.exp2(lse - max_lse)
        sums = [x * decay + y * weight for x, y in zip(self.sums, values, strict=True)]
        return _Merged(shift, max_lse, self.total * decay + weight, sums)


def _first_feature() -> Int32:
    return (ptx.lane() >> 2) * _FEATURES


def _values(splits: Attending, split: Int32, head: Int32) -> list[Float32]:
    words = read_row(splits.out.at(split, head, _first_feature() + (ptx.lane() & 3) * 8), _FEATURES)
    values = [value for word in words for value in ptx.unpack(splits.out.dtype, word)]
    if splits.rests is None:
        return values
    saved = splits.rests.load(split, head, _first_feature(), _FEATURES, ptx.lane() & 3)
    rests = [rest for i, word in enumerate(saved) for rest in splits.rests.decode(word, values[i * 4 :][:4])]
    return [value + rest for value, rest in zip(values, rests, strict=True)]


@cute.kernel
def _merge(splits: Attending, count: Int32, whole: Attending) -> None:
    row = ptx.divide(ptx.block(), whole.normalisers.heads)
    head = ptx.block() - row * whole.normalisers.heads
    merged = _Merged(Float32(NO_MAX), Float32(NO_MAX), Float32(0.0), [Float32(0.0)] * (_FEATURES // 4))
    for split in cutlass.range(row * count, (row + 1) * count, unroll=4):
        merged = merged.adding(splits, split, head)
    _write(merged, whole, row, head)


def _write(merged: _Merged, whole: Attending, row: Int32, head: Int32) -> None:
    empty = merged.shift == NO_MAX
    total = ptx.select(empty, 1.0, merged.total, Float32)
    offset = ptx.select(empty, 0.0, merged.max_lse + ptx.real("lg2.approx", total), Float32)
    share = whole.normalisers.close(row, head, offset, merged.shift, ptx.lane() == 0)
    acc = cute.make_rmem_tensor(_FEATURES // 2, Float32)
    for i in range(cute.size(acc)):
        acc[i] = merged.sums[i // 4 * 2 + i % 2]
    factor = share * ptx.real("rcp.approx.ftz", total)
    whole.write_rows([(row, head, Boolean(True))], acc, _first_feature(), [factor] * 2)
