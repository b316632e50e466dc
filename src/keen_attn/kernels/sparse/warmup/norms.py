"""The norms of the attention's heads: a block takes one head of a tile of queries through their span."""

import math

import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.sparse.loss.norms import RunningNorms
from keen_attn.kernels.sparse.warmup.walk import Box, Call, Feed, hide, own_column, own_rows, repeat
from keen_attn.kernels.specs.warmup import TILE


class NormsWalk:
    """Neighbouring blocks share a head, and so its keys in L2. Later queries, which see more, go first."""

    def __init__(self, call: Call) -> None:
        self.call, self.columns, self.head = (
            call,
            call.spec.tiling.columns,
            ptx.divide(ptx.block(), call.slab.tiles),
        )
        tile = (self.head + 1) * call.slab.tiles - 1 - ptx.block()
        self.query, (self.first, self.steps) = tile * TILE, call.slab.touched(tile, self.columns)

    @staticmethod
    def blocks(call: Call) -> Int32:
        return call.slab.tiles * call.heads

    def boxes(self, step: Int32) -> tuple[Box, Box]:
        slab, key = self.call.slab, (self.first + step) * self.columns
        rows = Box(self.query, slab.queries - self.query, self.head)
        return rows, Box(key, slab.keys - key, ptx.divide(self.head, self.call.group))

    def run(self, feed: Feed) -> None:
        slab, running = self.call.slab, RunningNorms(self.call.factor)
        queries = [self.query + row for row in own_rows()]
        ranges = [slab.range(query) for query in queries]
        common = ptx.most(ranges[0][0], ranges[1][0]), ptx.least(ranges[0][1], ranges[1][1])

        def visit(step: Int32) -> None:
            scores, key = feed.scores(step), (self.first + step) * self.columns
            at_edge = (key < common[0]) | (key + self.columns > common[1])
            ptx.choose(at_edge, lambda: hide(scores, key, ranges, -math.inf))
            running.add([scores[i] for i in range(cute.size(scores))])

        repeat(self.steps, visit)
        for half, query in enumerate(queries):
            slab.norms.store(
                query, self.head, running.finish(half), (query < slab.queries) & (own_column() == 0)
            )
