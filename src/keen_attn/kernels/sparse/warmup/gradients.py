"""The indexer's gradients, from a slab's slopes. One walk goes by queries and another by keys:

    sums += (slopes * weights * (rows @ columns.T > 0)) @ columns

Each block has its own fp32 sums at `out`, so no order is left to chance. The operands must be finite, since
the zero of a hidden pair multiplies them. A NaN among the slopes passes even where the ReLU is flat.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from keen_attn.kernels.attention.weights.row_registers import half_of
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import read_operand
from keen_attn.kernels.sparse.loss.gradients import round_with_rests
from keen_attn.kernels.sparse.warmup.walk import Box, Call, Feed, further, own_column, own_rows
from keen_attn.kernels.specs.warmup import SPLIT_TILES, TILE
from keen_attn.kernels.specs.wide import INDEX_DIM

_AHEAD = 4  # steps, by which the slopes are asked into L2


class _Gradients:
    steps: Int32

    def __init__(self, call: Call) -> None:
        self.call, self.slab, self.columns = call, call.slab, call.spec.tiling.columns

    def held(self, first: Int32, count: Int32) -> list[Int32]:
        """The last row stands in for spare ones, whose slopes are 0."""
        rows = (ptx.least(first + row, count - 1) for row in own_rows())
        return read_operand([self.call.rows.at(row, Int32(0), 0) for row in rows], INDEX_DIM)

    def following(self, step: Int32, distance: int = 1) -> Int32:
        return ptx.least(step + distance, self.steps - 1)

    def add(self, first: Int32, acc: cute.Tensor) -> None:
        starts = [
            self.call.out + ptx.wide(first + row, INDEX_DIM * 4) + own_column() * 4 for row in own_rows()
        ]
        places = {i: starts[half_of(i)] + further(i) * 4 for i in range(0, cute.size(acc), 2)}
        earlier = {i: ptx.load("global", at, 2, Float32) for i, at in places.items()}
        for i, at in places.items():
            ptx.store("global", at, earlier[i][0] + acc[i], earlier[i][1] + acc[i + 1])


def _read_pairs(registers: cute.Tensor, addresses: dict[int, Int64]) -> None:
    for i, address in addresses.items():
        code = "ld.global.nc.v2.f32 { %0, %1 }, [%2];"
        registers[i], registers[i + 1] = ptx.asm(code, address, returns=[Float32] * 2)


class QueriesWalk(_Gradients):
    """Its rows are all heads of all queries, `[queries * heads, 1, width]`, so that few slopes serve a tile.

    It leaves out the weights, so that its sums give their gradients too. A query's slopes sum to 0 and cancel
    what its keys have in common, which takes a second product, of what rounding took off them.
    """

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.row = (self.blocks(call) - 1 - ptx.block()) * TILE
        self.first, self.steps = self.slab.touched(ptx.divide(self.row, call.heads * TILE), self.columns)

    @staticmethod
    def blocks(call: Call) -> Int32:
        return ptx.ceil_divide(call.slab.queries * call.heads, TILE)

    def boxes(self, step: Int32) -> tuple[None, Box]:
        key = (self.first + step) * self.columns
        return None, Box(key, self.slab.keys - key, Int32(0))

    def run(self, feed: Feed) -> None:
        call, slopes = self.call, cute.make_rmem_tensor(self.columns // 2, Float32)
        first = self.first * self.columns + own_column()
        starts = [self.slab.at(ptx.divide(self.row + row, call.heads), first) for row in own_rows()]

        def read(step: Int32) -> None:
            own = [start + step * self.columns * 4 for start in starts]
            _read_pairs(slopes, {i: own[half_of(i)] + further(i) * 4 for i in range(0, cute.size(slopes), 2)})
            sector = self.following(step, _AHEAD) * self.columns * 4 + (ptx.lane() & 7) * 32
            ptx.asm(
                "prefetch.global.L2 [%0];",
                ptx.select(ptx.lane() & 8 == 0, starts[0], starts[1], Int64) + sector,
            )

        def weigh(step: Int32, dots: cute.Tensor) -> list[list[Int32]]:
            values = [slopes[i] * ptx.select(dots[i] > 0, 1.0, 0.0, Float32) for i in range(cute.size(dots))]
            operands = round_with_rests(call.rows.dtype, values)
            read(self.following(step))
            return operands

        read(Int32(0))
        self.add(self.row, feed.sum_products(self.held(self.row, self.slab.queries * call.heads), weigh))


class KeysWalk(_Gradients):
    """A block has a tile of keys and a split of the queries, and `out` is `[splits, pitch, width]`.

    A step is one head of some queries, whose slopes stay while all their heads pass. The `weights` are
    `[heads, queries]`, with whole tiles of queries, and at most 1.
    """

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        key_tiles = ptx.ceil_divide(call.slab.keys, TILE)
        self.split = ptx.divide(ptx.block(), key_tiles)
        self.key_tile = ptx.block() - self.split * key_tiles
        first, end = self.slab.tiles, Int32(0)
        for tile in (self.split * SPLIT_TILES + i for i in range(SPLIT_TILES)):
            meets = self.slab.meets(tile, self.key_tile, TILE)
            first, end = ptx.select(meets, ptx.least(first, tile), first), ptx.select(meets, tile + 1, end)
        self.query, self.steps = first * TILE, ptx.most(end - first, 0) * (TILE // self.columns) * call.heads

    @staticmethod
    def blocks(call: Call) -> Int32:
        return ptx.ceil_divide(call.slab.keys, TILE) * ptx.ceil_divide(call.slab.tiles, SPLIT_TILES)

    def boxes(self, step: Int32) -> tuple[None, Box]:
        part = ptx.divide(step, self.call.heads)
        query = self.query + part * self.columns
        return None, Box(query, self.slab.queries - query, step - part * self.call.heads)

    def run(self, feed: Feed) -> None:
        call, slab, key = self.call, self.slab, self.key_tile * TILE
        slopes, weights = (cute.make_rmem_tensor(self.columns // 2, Float32) for _ in range(2))

        def read_slopes(query: Int32) -> None:
            written = slab.meets(ptx.divide(query, TILE), self.key_tile, TILE)
            first = slab.at(query + own_column(), key + own_rows()[0])
            for i in range(cute.size(slopes)):
                address = first + ptx.wide(further(i), slab.pitch * 4) + half_of(i) * 32
                slopes[i] = ptx.asm("ld.global.nc.f32 %0, [%1];", address, returns=[Float32], when=written)

        def read(step: Int32) -> None:
            query, _, head = self.boxes(step)[1]
            first = call.weights + (ptx.wide(head, slab.tiles * TILE) + query + own_column()) * 4
            _read_pairs(weights, {i: first + further(i) * 4 for i in range(0, cute.size(weights), 4)})
            ptx.choose(head == 0, lambda: read_slopes(query))

        def weigh(step: Int32, dots: cute.Tensor) -> list[list[Int32]]:
            factors = [ptx.select(dots[i] > 0, weights[i & ~2], 0.0, Float32) for i in range(cute.size(dots))]
            values = [slopes[i] * factor for i, factor in enumerate(factors)]
            words = [ptx.pack(call.rows.dtype, *values[i : i + 2]) for i in range(0, len(values), 2)]
            read(self.following(step))
            return [words]

        read(Int32(0))
        self.add(self.split * slab.pitch + key, feed.sum_products(self.held(key, slab.keys), weigh))
