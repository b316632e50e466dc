"""What both passes of sparse MLA know of a warp's share of the heads and of their features."""

from dataclasses import dataclass

from cutlass import Boolean, Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80.tiles import BAND
from keen_attn.kernels.sparse.key_walk import KeyWalk
from keen_attn.kernels.sparse.selection import Work
from keen_attn.kernels.specs.wide import VALUE_DIM


@dataclass(frozen=True)
class HeadBand:
    """Sixteen heads, as a weighting's place. Rows begin before the walk, so no step is their `first`."""

    walk: KeyWalk
    index: Int32

    @property
    def first(self) -> Boolean:
        return Boolean(False)

    def heads(self) -> tuple[Work, list[tuple[Int32, Boolean]]]:
        rows = [self.index * BAND + (ptx.lane() >> 2) + 8 * half for half in range(2)]
        return self.walk.work, self.walk.selection.heads_of(self.walk.work, rows)


def slices(width: int, member: Int32, members: int) -> list[tuple[Int32, int]]:
    """The first feature and the width of a warp's share of the values, and then of any further features."""
    spans = [(0, VALUE_DIM), (VALUE_DIM, width - VALUE_DIM)]
    return [(first + member * (count // members), count // members) for first, count in spans if count]
