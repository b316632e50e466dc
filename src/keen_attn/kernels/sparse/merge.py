"""Joining the results of the splits of each query's ids (split-KV), which took no account of the sinks."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.stages.splits import Merged
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import read_row
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.sparse.softmax import Attending
from keen_attn.kernels.specs.wide import VALUE_DIM

_FEATURES = 64  # of four lanes, in the order of an accumulator's first row


def merge(splits: Attending, whole: Attending, of: Selection, stream: Any) -> None:
    launch(_merge(splits, of.splits, whole), of.queries * of.heads, stream)


def launch(kernel: Any, warps: Int32, stream: Any, chains: bool = False) -> None:
    """With a warp for each query and head."""
    kernel.launch(grid=[warps, 1, 1], block=[VALUE_DIM // _FEATURES * 4, 1, 1], stream=stream, use_pdl=chains)


def own_row(whole: Attending) -> tuple[Int32, Int32]:
    """The warp's query and head."""
    row = ptx.divide(ptx.block(), whole.normalisers.heads)
    return row, ptx.block() - row * whole.normalisers.heads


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
    row, head = own_row(whole)
    write(gather(splits, row * count, (row + 1) * count, head), whole, row, head)


@cute.jit
def gather(splits: Attending, first: Int32, end: Int32, head: Int32) -> Merged:
    merged, softmax = Merged.of_none(_FEATURES // 4), splits.normalisers.softmax
    for split in cutlass.range(first, end, unroll=4):
        values, stats = (
            _values(splits, split, head),
            ptx.load("global", softmax.stats.at(head, split), 2, Float32),
        )
        merged = merged.adding(values, stats, softmax.factor)
    return merged


def write(merged: Merged, whole: Attending, row: Int32, head: Int32) -> None:
    offset, scale = merged.close()
    share = whole.normalisers.close(row, head, offset, merged.shift, ptx.lane() == 0)
    acc = cute.make_rmem_tensor(_FEATURES // 2, Float32)
    for i in range(cute.size(acc)):
        acc[i] = merged.sums[i // 4 * 2 + i % 2]
    whole.write_rows([(row, head, Boolean(True))], acc, _first_feature(), [share * scale] * 2)
