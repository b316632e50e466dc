"""The first kernels of an fp16 backward, which find the *gain* of the scores' gradients.

Those would often be too small for fp16's normal numbers. A gradient is at most twice the longest row of
`dout` times that of `v`, plus any gradient of the LSE. That bound says by which power of two they can all be
raised. Each sequence and key head has its own gain, since it has its own sums.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.schedule.problem import Problem
from keen_attn.kernels.attention.stages.finish import THREADS, row_blocks, row_share, span_of
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor

_MOST = 24  # doublings
_LEAST = 2.0**-60  # the size of a row of zeros


@dataclass(frozen=True)
class Sizes:
    """fp32 `[heads, rows]`: an operand's squared lengths, rounded down to powers of two."""

    address: Int64
    tensor: GlobalTensor
    heads: Int32
    rows: Int32
    length: Int32  # how many rows each index of the tensor's leading dimension has
    width: Constexpr[int]

    @property
    def span(self) -> int:
        """A row stays within one warp, whose threads take eight features of each span."""
        return min(span_of(self.width), 256)

    def at(self, head: Int32, row: Int32 | int) -> Int64:
        return self.address + (ptx.wide(head, self.rows) + row) * 4

    def measure(self) -> None:
        """Rows that are not finite do not count."""
        head, rows, first = row_share(self.heads, self.span)
        totals = [self._own_squares(head, row, first) for row in rows]
        for row, own in zip(rows, totals, strict=True):
            total = ptx.sum_lanes(own, self.span // 8)
            size = ptx.select(total < math.inf, ptx.larger(total, _LEAST), _LEAST, Float32).bitcast(Int32)
            ptx.store("global", self.at(head, row), size & 0x7F800000, when=(first == 0) & (row < self.rows))

    def _own_squares(self, head: Int32, row: Int32, first: Int32) -> Float32:
        total, sequence = Float32(0.0), ptx.divide(row, self.length)
        for feature in (first + further for further in range(0, self.width, self.span)):
            for i, x in enumerate(self.tensor.load(row, head, feature, row < self.rows, sequence)):
                total += ptx.select(feature + i < self.tensor.width, x * x, 0.0, Float32)  # not the padding
        return total

    @cute.jit
    def largest(self, first_head: Int32, heads: Int32, start: Int32, count: Int32) -> Int32:
        """For a block: the biased exponent of the largest among these."""
        highest, base = Float32(_LEAST).bitcast(Int32), ptx.shared_base()
        for head in cutlass.range(first_head, first_head + heads, unroll=1):
            for row in cutlass.range(start + ptx.thread(), start + count, THREADS, unroll=4):
                highest = ptx.most(highest, ptx.load("global", self.at(head, row)) & 0x7FFFFFFF)
        highest = cute.arch.warp_redux_sync(highest, "max")
        ptx.store("shared", base + (ptx.thread() >> 5) * 4, highest, when=ptx.lane() == 0)
        cute.arch.sync_threads()
        highest = ptx.load("shared", base + (ptx.lane() & (THREADS // 32 - 1)) * 4)
        cute.arch.sync_threads()
        return cute.arch.warp_redux_sync(highest, "max") >> 23


def find_gains(
    problem: Problem, dout: Sizes, v: Sizes, dlse: Sizes | None, lift: int, room: int, stream: Any
) -> None:
    """The gains replace the sizes of `dout`. Spare rows keep theirs, which serve as well as any.

    `dlse` has the gradients themselves, at an address that may be 0. Gradients may yet grow by `2 ** room`.
    """
    shared = {"block": [THREADS, 1, 1], "stream": stream}
    for sizes in (dout, v):
        _measure(sizes).launch(grid=[row_blocks(sizes.rows, sizes.heads, sizes.span), 1, 1], **shared)
    _choose(problem, dout, v, dlse, lift, room).launch(
        grid=[problem.batch * v.heads, 1, 1], smem=THREADS // 8, **shared
    )


@cute.kernel
def _measure(sizes: Sizes) -> None:
    sizes.measure()


@cute.kernel
def _choose(
    problem: Problem, dout: Sizes, v: Sizes, dlse: Any, lift: Constexpr[int], room: Constexpr[int]
) -> None:
    """The weights are already raised by `2 ** lift`. It never lowers what they and the gain give together."""
    index = ptx.divide(ptx.block(), v.heads)
    key_head, sequence = ptx.block() - index * v.heads, problem.sequence(index)
    first_head, start, end = key_head * problem.group, problem.cu_q.at(index), problem.cu_q.at(index + 1)
    if (start >= 0) & (start <= end) & (end <= problem.rows_q):  # or else its rows may be another's
        exponent = dout.largest(first_head, problem.group, start, sequence.len_q)
        exponent += v.largest(key_head, Int32(1), sequence.k_start, sequence.len_k) - 2 * 126 + 2
        if cutlass.const_expr(dlse is not None):
            rows = ptx.select(dlse.address == 0, 0, sequence.len_q)
            exponent = (
                ptx.most(exponent, 2 * (dlse.largest(first_head, problem.group, start, rows) - 126)) + 2
            )
        gain = (127 + ptx.clamp(15 - room - ((exponent + 1) >> 1), 0, _MOST) - lift) << 23
        for head in cutlass.range(first_head, first_head + problem.group, unroll=1):
            for row in cutlass.range(start + ptx.thread(), start + sequence.len_q, THREADS, unroll=1):
                ptx.store("global", dout.at(head, row), gain)
