"""The first kernel of an fp16 backward, which finds each query's *gain*: see `Backward`.

With a weight of `p`, the gradient of a score is at most `scale * (2 p (1 - p) |dout| |value| + p |dlse|)`.
The gain keeps that within `2 ** 15`. The bound is seldom reached, so no gain is negative.
"""

import operator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.sparse.gradients import Backward
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.specs.wide import MOST_LIFT, VALUE_DIM

_WARPS = 8


def find_gains(
    given: Backward, selection: Selection, dout: GlobalTensor, lengths: Int64, stream: Any
) -> None:
    """A block for each query. `lengths` are those of the keys, in fp32."""
    _find(_Gains(given, selection, dout, lengths)).launch(
        grid=[selection.queries, 1, 1], block=[_WARPS * 32, 1, 1], smem=_WARPS * 4, stream=stream
    )


@dataclass(frozen=True)
class _Gains:
    given: Backward
    selection: Selection
    dout: GlobalTensor
    lengths: Int64

    def key_length(self, index: Int32) -> Float32:
        key = self.selection.read(ptx.block(), index, index < self.selection.count)
        code, address = "ld.global.nc.f32 %0, [%1];", self.lengths + ptx.wide(key, 4)
        return ptx.asm(code, address, returns=[Float32], when=self.selection.counts(key))

    def bound(self, head: Int32, reach: Float32) -> Float32:
        """For a warp: that of one head, over `scale / 2`."""
        lse, exists = self.given.normalisers, head < self.selection.heads
        features = (first + ptx.lane() * 8 for first in range(0, VALUE_DIM, 256))
        square = sum(
            x * x for feature in features for x in self.dout.load(ptx.block(), head, feature, exists)
        )
        code, address = "ld.global.nc.f32 %0, [%1];", lse.lse + lse.offset(ptx.block(), head)
        dlse = ptx.asm(code, address, returns=[Float32], when=exists & (lse.lse != 0))
        return ptx.real("sqrt.approx", _across_warp(operator.add, square)) * reach + ptx.real("abs", dlse) * 2

    def store(self, bound: Float32) -> None:
        given = self.given
        room = 16.0 - ptx.real("lg2.approx", bound * given.normalisers.softmax.scale)
        lift = ptx.real("min", ptx.larger(ptx.real("cvt.rmi.f32", room), given.lift_log2), MOST_LIFT)
        ptx.store(
            "global", given.gains + ptx.wide(ptx.block(), 4), lift - given.lift_log2, when=ptx.thread() == 0
        )


def _across_warp(combine: Any, x: Float32) -> Float32:
    for distance in (1, 2, 4, 8, 16):
        x = combine(x, cute.arch.shuffle_sync_bfly(x, distance))
    return x


def _largest(x: Float32) -> Float32:
    """In the block. A NaN is ignored."""
    base = ptx.shared_base()
    ptx.store("shared", base + (ptx.thread() >> 5) * 4, _across_warp(ptx.larger, x), when=ptx.lane() == 0)
    cute.arch.sync_threads()
    x = ptx.load("shared", base + (ptx.lane() & (_WARPS - 1)) * 4, 1, Float32)
    cute.arch.sync_threads()
    return _across_warp(ptx.larger, x)


@cute.kernel
def _find(gains: _Gains) -> None:
    reach, bound = Float32(0.0), Float32(0.0)
    for index in cutlass.range(ptx.thread(), gains.selection.count, _WARPS * 32, unroll=8):
        reach = ptx.larger(reach, gains.key_length(index))
    reach = _largest(reach)
    for head in cutlass.range(ptx.thread() >> 5, gains.selection.heads, _WARPS, unroll=4):
        bound = ptx.larger(bound, gains.bound(head, reach))
    gains.store(_largest(bound))
