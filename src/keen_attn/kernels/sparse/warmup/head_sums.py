"""For a tile of a slab's table, a sum over all heads: of the indexer's scores, or of attention's weights.

The sums stay in registers while the heads pass. Nothing is hidden meanwhile, since no sum mixes two pairs of
a query and a key: what stands outside a query's range is undefined.
"""

from collections.abc import Callable, Iterator
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from keen_attn.kernels.attention.weights.row_registers import half_of
from keen_attn.kernels.device import ptx
from keen_attn.kernels.sparse.loss.norms import weight
from keen_attn.kernels.sparse.warmup.walk import Box, Call, Feed, further, hide, own_column, own_rows, repeat
from keen_attn.kernels.specs.warmup import SLOPE_LIFT, TILE

_BAND = 16  # tiles of queries that go through the keys together, so that the running blocks fill a square


def _width(call: Call) -> int:
    return call.spec.tiling.columns * call.spec.tiling.reuse


class _HeadSums:
    def __init__(self, call: Call) -> None:
        self.call, self.slab, self.tiling = call, call.slab, call.spec.tiling
        key_tiles, place = ptx.ceil_divide(call.slab.keys, _width(call)), ptx.divide(ptx.block(), _BAND)
        band = ptx.divide(place, key_tiles)
        tile, key_tile = band * _BAND + (ptx.block() & _BAND - 1), place - band * key_tiles
        self.query, self.key = tile * TILE, key_tile * _width(call)
        self.steps = ptx.select(
            call.slab.meets(tile, key_tile, _width(call)), call.heads * self.tiling.reuse, 0
        )

    @staticmethod
    def blocks(call: Call) -> Int32:
        return ptx.ceil_divide(call.slab.tiles, _BAND) * _BAND * ptx.ceil_divide(call.slab.keys, _width(call))

    def boxes(self, step: Int32) -> tuple[Box, Box]:
        head, key = (
            ptx.divide(step, self.tiling.reuse),
            self.key + (step & self.tiling.reuse - 1) * self.tiling.columns,
        )
        rows = Box(self.query, self.slab.queries - self.query, head)
        return rows, Box(key, self.slab.keys - key, ptx.divide(head, self.call.group))

    def zeros(self) -> cute.Tensor:
        sums = cute.make_rmem_tensor(_width(self.call) // 2, Float32)
        sums.fill(0.0)
        return sums

    def own_queries(self) -> list[Int32]:
        """The last stands in for spare ones."""
        return [ptx.least(self.query + row, self.slab.queries - 1) for row in own_rows()]

    def own_pairs(self) -> Iterator[tuple[int, Int64]]:
        """Each even element of the sums, and its address in the table."""
        starts = [self.slab.at(self.query + row, self.key + own_column()) for row in own_rows()]
        return ((i, starts[half_of(i)] + further(i) * 4) for i in range(0, _width(self.call) // 2, 2))

    def add_up(
        self,
        feed: Feed,
        sums: cute.Tensor,
        read: Callable[[Int32, Int32], Any],
        term: Callable[[Float32, Any], Float32],
    ) -> None:
        """Add `term(score, read(query, head))` for each head."""
        queries, reuse = self.own_queries(), self.tiling.reuse

        def visit(head: Int32) -> None:
            of_rows = [read(query, head) for query in queries]
            for part in range(reuse):
                scores = feed.scores(head * reuse + part)
                # Spelt out, or the compiler would put the additions off, and keep their terms in registers.
                for i in range(count := cute.size(scores)):
                    own = part * count + i
                    sums[own] = ptx.real("add", sums[own], term(scores[i], of_rows[half_of(i)]))

        repeat(self.call.heads, visit)

    def write(self, sums: cute.Tensor) -> None:
        for i, address in self.own_pairs():
            ptx.store("global", address, sums[i], sums[i + 1])


class ScoresWalk(_HeadSums):
    """Its `weights` are `[queries, heads]`."""

    def run(self, feed: Feed) -> None:
        call, sums = self.call, self.zeros()

        def read(query: Int32, head: Int32) -> Float32:
            return ptx.load("global", call.weights + (ptx.wide(query, call.heads) + head) * 4, 1, Float32)

        self.add_up(feed, sums, read, lambda score, factor: factor * ptx.real("max.NaN", score, 0.0))
        self.write(sums)


class TargetsWalk(_HeadSums):
    """In the backward, the table has the indexer's scores. They become the loss's lifted slopes, or 0."""

    def run(self, feed: Feed) -> None:
        call, sums = self.call, self.zeros()

        def subtract_guesses() -> None:
            norms = [self.slab.norms.load(query, self.slab.indexer) for query in self.own_queries()]
            for i, address in self.own_pairs():
                row_max, log_total = norms[half_of(i)]
                for odd, score in enumerate(ptx.load("global", address, 2, Float32)):
                    sums[i + odd] = -ptx.exp2(
                        ptx.real("mul.rn", score, call.index_factor) - row_max - log_total
                    )

        def make_slopes() -> None:
            for i in range(cute.size(sums)):
                sums[i] *= -SLOPE_LIFT
            hide(sums, self.key, [self.slab.range(self.query + row) for row in own_rows()], 0.0)

        ptx.choose(call.backward != 0, subtract_guesses)
        self.add_up(feed, sums, self.slab.norms.load, lambda score, norm: weight(score, norm, call.factor))
        ptx.choose(call.backward != 0, make_slopes)
        self.write(sums)
