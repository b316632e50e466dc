"""The kernel of an fp16 backward that finds each query's *gain*: see `Backward`.

With a weight of `p`, the gradient of a score is at most `scale * (2 p (1 - p) |dout| |value| + p |dlse|)`.
The gain keeps that within `2 ** 15`. The bound is seldom reached, so no gain is negative.
"""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.sparse.gradients import Backward
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.specs.wide import MOST_LIFT

_LOAD = "ld.global.f32 %0, [%1];"
_AT_ONCE = 32


@dataclass(frozen=True)
class Gains:
    given: Backward
    selection: Selection
    squares: Int64  # see `Deltas`
    lengths: Int64  # of the keys, in fp32

    def find(self, stream: Any) -> None:
        """A warp for each query."""
        _find(self).launch(grid=[self.selection.queries, 1, 1], block=[32, 1, 1], stream=stream)

    def longest_key(self, first: Int32) -> Float32:
        """Of a lane's next ids. Their loads start together."""
        selection, places = self.selection, (first + 32 * i for i in range(_AT_ONCE))
        keys = [selection.read(ptx.block(), place, place < selection.count) for place in places]
        cute.arch.sync_warp()
        lengths = [
            ptx.asm(_LOAD, self.lengths + ptx.wide(key, 4), returns=[Float32], when=selection.counts(key))
            for key in keys
        ]
        return functools.reduce(ptx.larger, lengths)

    def bound(self, head: Int32, reach: Float32) -> Float32:
        """That of one head, over `scale / 2`."""
        lse, offset = self.given.normalisers.lse, self.given.normalisers.offset(ptx.block(), head)
        length = ptx.real("sqrt.approx", ptx.load("global", self.squares + offset, 1, Float32))
        return (
            length * reach
            + ptx.real("abs", ptx.asm(_LOAD, lse + offset, returns=[Float32], when=lse != 0)) * 2
        )

    def store(self, bound: Float32) -> None:
        given = self.given
        room = 16.0 - ptx.real("lg2.approx", bound * given.normalisers.softmax.scale)
        lift = ptx.real("min", ptx.larger(ptx.real("cvt.rmi.f32", room), given.lift_log2), MOST_LIFT)
        address = given.gains + ptx.wide(ptx.block(), 4)
        ptx.store("global", address, lift - given.lift_log2, when=ptx.lane() == 0)


def _largest(x: Float32) -> Float32:
    """Of a warp's numbers, none of which is negative."""
    return cute.arch.warp_redux_sync(x.bitcast(Int32), "max").bitcast(Float32)


@cute.kernel
def _find(gains: Gains) -> None:
    """A NaN is ignored."""
    reach, bound = Float32(0.0), Float32(0.0)
    for first in cutlass.range(0, gains.selection.count, 32 * _AT_ONCE, unroll=1):
        reach = ptx.larger(reach, gains.longest_key(first + ptx.lane()))
    reach = _largest(reach)
    for head in cutlass.range(ptx.lane(), gains.selection.heads, 32, unroll=1):
        bound = ptx.larger(bound, gains.bound(head, reach))
    gains.store(_largest(bound))
