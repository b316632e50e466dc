"""A slab: the rectangle of queries and keys that one launch covers. Both are counted from its corner."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.sparse.loss.norms import Norms
from keen_attn.kernels.specs.warmup import TILE, SlabNumbers


@dataclass(frozen=True)
class Slab:
    """Ranges and the table have rows for whole tiles of queries. The spare ones see no key."""

    ranges: Int64  # int32 `[queries, 2]`
    spans: Int64  # int32 `[tiles, 2]`: the least range that holds those of a tile's queries
    table: Int64  # fp32 `[queries, pitch]`. Only its tiles that meet a span are ever written
    norms: Norms  # of the attention's heads, and then of the indexer, whose maximum is scaled already
    queries: Int32
    first_key: Int32
    keys: Int32
    pitch: Int32

    @staticmethod
    def of(numbers: tuple) -> "Slab":
        n = SlabNumbers(*numbers)
        sizes = map(Int32, (n.queries, n.first_key, n.keys, n.pitch))
        return Slab(n.ranges, n.spans, n.table, Norms(n.norms, Int32(n.softmaxes)), *sizes)

    @property
    def tiles(self) -> Int32:
        return ptx.ceil_divide(self.queries, TILE)

    @property
    def indexer(self) -> Int32:
        """Its place among the norms."""
        return self.norms.softmaxes - 1

    def _clipped(self, address: Int64) -> tuple[Int32, Int32]:
        start, end = (ptx.clamp(x - self.first_key, 0, self.keys) for x in ptx.load("global", address, 2))
        return start, end

    def range(self, query: Int32) -> tuple[Int32, Int32]:
        return self._clipped(self.ranges + ptx.wide(query, 8))

    def touched(self, tile: Int32, columns: int) -> tuple[Int32, Int32]:
        """The first tile of so many keys that meets the span of a tile of queries, and how many do."""
        start, end = self._clipped(self.spans + ptx.wide(ptx.least(tile, self.tiles - 1), 8))
        first, exists = ptx.divide(start, columns), (start < end) & (tile < self.tiles)
        return first, ptx.select(exists, ptx.ceil_divide(end, columns) - first, 0)

    def meets(self, tile: Int32, key_tile: Int32, columns: int) -> Boolean:
        first, count = self.touched(tile, columns)
        return (first <= key_tile) & (key_tile < first + count)

    def at(self, query: Int32, key: Int32) -> Int64:
        return self.table + (ptx.wide(query, self.pitch) + key) * 4
