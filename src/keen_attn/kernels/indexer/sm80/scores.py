"""A warp's scores. It holds its queries in registers, with their heads as the columns of its products."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80.tiles import Words
from keen_attn.kernels.indexer.lists import add_head
from keen_attn.kernels.indexer.problem import IndexProblem, Inputs, Share
from keen_attn.kernels.indexer.sm80.keys import read_query


def fresh_thread() -> Int32:
    """What follows from this is not hoisted out of loops, to hold registers all through the products."""
    return ptx.asm("mov.b32 %0, %1;", ptx.thread(), returns=[Int32])


@dataclass(frozen=True)
class Scores:
    """Of each four lanes, `spec.query_lanes` neighbours share a query, and take its heads in turn."""

    problem: IndexProblem
    inputs: Inputs

    @property
    def spec(self) -> Any:
        return self.problem.spec

    def query_of(self, lane: Int32) -> Int32:
        """Within the block's group."""
        return ptx.divide(lane & 3, self.spec.query_lanes)

    def head_of(self, lane: Int32, slot: Any) -> Int32:
        return slot * self.spec.query_lanes + (lane & (self.spec.query_lanes - 1))

    def column(self, share: Share, lane: Int32, slot: Any) -> tuple[Int32, Int32]:
        """The row and the head of a lane's product. Padding repeats the last of each."""
        row = ptx.least(share.first_row + self.query_of(lane), self.problem.rows - 1)
        return row, ptx.least(self.head_of(lane, slot), self.spec.heads - 1)

    def queries(self, share: Share, lane: Int32, converts: bool = False) -> list[Words]:
        """Right operands of 8 columns. Column `n` comes from lanes `4n` to `4n + 3`, for lane `n // 2`."""
        slots = range(0, self.spec.lane_heads, 2)
        columns = (self.column(share, lane >> 3, slot + ((lane >> 2) & 1)) for slot in slots)
        return [read_query(self.spec, self.inputs.q.at(*column), converts) for column in columns]

    def weights(self, share: Share, lane: Int32) -> list[Float32]:
        columns = (self.column(share, lane, slot) for slot in range(self.spec.lane_heads))
        return [self.inputs.weight(*column) for column in columns]

    def own_keys(self, first: Int32, count: int) -> list[Int32]:
        """Those whose scores `add_across` gives to this lane."""
        lanes = self.spec.query_lanes
        own = first + (ptx.lane() >> 2) + (ptx.lane() & (lanes - 1)) * 8
        return [own + further for further in range(0, count, 8 * lanes)]

    def band_sums(
        self, operands: Iterable[tuple[int, Words]], dtype: Any, queries: list[Words], weights: list[Float32]
    ) -> list[Float32]:
        """The sums over a lane's heads, for its two of 16 keys. Each of their `operands` names its step."""
        products = [[Float32(0.0)] * 4 for _ in queries]
        for step, keys in operands:
            for i, words in enumerate(queries):
                products[i] = ptx.warp_product(dtype, keys, words[step * 2 : step * 2 + 2], products[i])
        sums = [Float32(0.0), Float32(0.0)]
        for slot, weight in enumerate(weights):
            for half in range(2):
                added = add_head(sums[half], products[slot // 2][half * 2 + slot % 2], weight)
                if (slot + 1) * self.spec.query_lanes > self.spec.heads:
                    # A weight of 0 would turn a padding head's infinite product into NaN.
                    added = ptx.select(
                        self.head_of(ptx.lane(), slot) < self.spec.heads, added, sums[half], Float32
                    )
                sums[half] = added
        return sums


def add_across(values: list[Float32], lanes: int) -> list[Float32]:
    """Sum each value over `lanes` neighbours, of which lane `i` gets every such sum from the `i`-th on.

    All sums pair the lanes alike, so a score's rounding does not depend on its key's place.
    """
    for distance in (1, 2)[: lanes // 2]:
        upper = ptx.lane() & distance != 0
        values = [
            ptx.select(upper, odd, even, Float32)
            + cute.arch.shuffle_sync_bfly(ptx.select(upper, even, odd, Float32), distance)
            for even, odd in zip(values[::2], values[1::2], strict=True)
        ]
    return values
