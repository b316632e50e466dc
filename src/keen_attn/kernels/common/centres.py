"""The first kernel of the softmax backward: each query's centre, `dout . out`.

It is a tensor-core product in the same steps of 16 features as `dout . v`. So where a row's output is one of
the values, the two give the same bits, and their difference is exactly 0.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.finish import Destination
from keen_attn.kernels.common.softmax import NO_TOP, Softmax

_THREADS = 256
_ROWS = _THREADS // 4


@dataclass(frozen=True)
class Centres:
    softmax: Softmax
    dout: Destination
    out: Destination
    length: Int32  # how many rows each index of the leading dimension has
    heads: Int32
    width: Constexpr[int]

    def find(self, stream: Any) -> None:
        blocks = ptx.ceil_divide(self.softmax.centres.rows, _ROWS) * self.heads
        _find(self).launch(grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream)


@cute.kernel
def _find(centres: Centres) -> None:
    _find_in_block(centres)


def _find_in_block(c: Centres) -> None:
    """A warp multiplies eight rows of `dout` by the same rows of `out`, and keeps the diagonal."""
    tile = ptx.divide(ptx.block(), c.heads)
    head, own = ptx.block() - tile * c.heads, tile * _ROWS + (ptx.thread() >> 2)
    row, feature = ptx.least(own, c.softmax.centres.rows - 1), (ptx.lane() & 3) * 4
    addresses = [x.at(row, head, feature, ptx.divide(row, c.length)) for x in (c.dout, c.out)]
    load = "ld.global.nc.v2.b32 { %0, %1 }, [%2];"
    steps = [
        [
            ptx.asm(load, x + first * 2, returns=[Int32] * 2, when=first + feature < c.out.width)
            for x in addresses
        ]
        for first in range(0, c.width, 16)
    ]
    top = ptx.load("global", c.softmax.stats.at(head, row), 1, Float32)

    kind = "bf16" if c.out.dtype is cutlass.BFloat16 else "f16"
    product = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
        f" {ptx.registers(0, 4)}, {{ %4, %4, %5, %5 }}, {{ %6, %7 }}, {ptx.registers(8, 4)};"
    )
    sums = [Float32(0.0)] * 4
    for left, right in steps:
        sums = ptx.asm(product, *left, *right, *sums, returns=[Float32] * 4)
    centre = ptx.select(ptx.lane() & 4 == 0, sums[0], sums[1], Float32)
    # A row that sees no key may be a spare one, whose `dout` is NaN.
    centre = ptx.select(top == NO_TOP, 0.0, centre, Float32)
    diagonal = ptx.lane() & 3 == ptx.lane() >> 3
    ptx.store("global", c.softmax.centres.at(head, row), centre, when=diagonal & (own == row))
