"""What follows from each row's saved normaliser: the LSE that a call returns, and the gradient of a sink."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from keen_attn.kernels.attention.stages.finish import THREADS
from keen_attn.kernels.attention.weights.row_stats import NO_MAX, ungained
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.scoring import SINK_PARTS


@dataclass(frozen=True)
class Lse:
    """fp32 `[sequences, heads, length]`. Packed rows are sequences of length 1."""

    softmax: Softmax
    address: Int64
    heads: Int32
    length: Int32

    def write(self, stream: Any) -> None:
        blocks = ptx.ceil_divide(self.softmax.stats.rows, THREADS) * self.heads
        _write(self).launch(grid=[blocks, 1, 1], block=[THREADS, 1, 1], stream=stream)


@cute.kernel
def _write(lse: Lse) -> None:
    softmax, tile = lse.softmax, ptx.divide(ptx.block(), lse.heads)
    head, row = ptx.block() - tile * lse.heads, tile * THREADS + ptx.thread()
    if row < softmax.stats.rows:
        offset, shift = ptx.load("global", softmax.stats.at(head, row), 2, Float32)
        value = (shift * softmax.factor + (offset + float(softmax.lift))) * math.log(2)
        sequence = ptx.divide(row, lse.length)
        place = (ptx.wide(sequence, lse.heads - 1) + head) * lse.length + row
        ptx.store("global", lse.address + place * 4, ptx.select(shift == NO_MAX, -math.inf, value, Float32))


def sum_pulls(softmax: Softmax, pulls: Int64, heads: Int32, stream: Any) -> None:
    """Into fp32 `[heads, SINK_PARTS]`, always in the same order. The launcher adds up each head's parts."""
    _sum(softmax, pulls).launch(
        grid=[heads, SINK_PARTS, 1], block=[THREADS, 1, 1], smem=THREADS // 8, stream=stream
    )


@cute.kernel
def _sum(softmax: Softmax, pulls: Int64) -> None:
    head, part, total = ptx.block(), Int32(cute.arch.block_idx()[1]), Float32(0.0)
    for row in cutlass.range(
        part * THREADS + ptx.thread(), softmax.stats.rows, SINK_PARTS * THREADS, unroll=1
    ):
        total -= _pull(softmax, head, row)
    ptx.store(
        "shared", ptx.shared_base() + (ptx.thread() >> 5) * 4, ptx.sum_lanes(total), when=ptx.lane() == 0
    )
    cute.arch.sync_threads()
    own = ptx.load("shared", ptx.shared_base() + (ptx.lane() & (THREADS // 32 - 1)) * 4, 1, Float32)
    address = pulls + (ptx.wide(head, SINK_PARTS) + part) * 4
    ptx.store("global", address, ptx.sum_lanes(own, THREADS // 32), when=ptx.thread() == 0)


def _pull(softmax: Softmax, head: Int32, row: Int32) -> Float32:
    """The sink's weight times the row's delta. A row that sees no key may be a spare one, with NaN."""
    delta, remainder = ptx.load("global", softmax.deltas.at(head, row), 2, Float32)
    pull = ungained(softmax.sink_weight(head, row) * (delta + remainder), softmax.gain(head, row))
    return ptx.select(
        ptx.load("global", softmax.stats.at(head, row) + 4, 1, Float32) == NO_MAX, 0.0, pull, Float32
    )
