"""The fp32 sums of a dense bias's gradient, in the order in which a sweep by keys has it in registers.

A *patch* is 16 keys by 8 queries, which is four scores for each lane of a warp. A row of patches has all the
queries, so a warp's step adds to one stretch of memory, and each instruction fills whole lines.

The row ends with the *span* of queries whose sums have been cleared, and a *mark* for each 128 queries, which
is set if a step has reached them. The sums that a mask hides are then never read, and may hold anything.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.scoring.evaluation import Cell, Evaluation, Program, Table
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling
from keen_attn.kernels.specs.scoring import BIAS_KEYS, BIAS_QUERIES, bias_read

PATCH_BYTES = 512


@dataclass(frozen=True)
class BiasSums:
    """The last two strides of the table's `sums` are those of a patch, and of a row of patches."""

    table: Table
    axes: Constexpr[tuple[str, ...]]  # what indexes each of the other dimensions
    dtype: Constexpr[str]
    # Whether a lane's four sums are neighbours. Without vector additions, each is beside the next lane's.
    in_fours: Constexpr[bool]

    @staticmethod
    def of(program: Program, sweep: Tiling) -> "BiasSums":
        nodes, read = program.expression.nodes, bias_read(program.expression)
        assert read is not None
        axes = tuple(nodes[x].operation for x in nodes[read].arguments[:-2])
        return BiasSums(program.tables[nodes[read].slot], axes, nodes[read].dtype, sweep.family != "sm80")

    def plane(self, batch: Int32, head: Int32) -> Int64:
        """Where the sums of that sequence and head start."""
        assert self.table.sums is not None
        address, indices = self.table.sums.address, {"batch": batch, "head": head}
        for axis, size, stride in zip(self.axes, self.table.sizes, self.table.sums.strides, strict=False):
            if axis in indices:
                address += ptx.wide(ptx.least(indices[axis], size - 1), stride)
        return address

    def patch(self, plane: Int64, query: Int32, key: Int32, columns: int = 8) -> Int64:
        """The first of those for so many queries. Whatever the coordinates, they all lie in the plane."""
        return self._row(plane, key) + ptx.wide(ptx.least(query, self._padded - columns) >> 3, PATCH_BYTES)

    def span(self, plane: Int64, key: Int32) -> Int64:
        return self._row(plane, key) + ptx.wide(self._padded, BIAS_KEYS * 4)

    def mark(self, plane: Int64, query: Int32, key: Int32) -> Int64:
        own = ptx.divide(ptx.least(query, self._padded - 1), BIAS_QUERIES)
        return self.span(plane, key) + (own + 2) * 4

    @property
    def _padded(self) -> Int32:
        return (self.table.sizes[-2] + BIAS_QUERIES - 1) & -BIAS_QUERIES

    def _row(self, plane: Int64, key: Int32) -> Int64:
        assert self.table.sums is not None
        row = ptx.divide(ptx.least(key, self.table.sizes[-1] - 1), BIAS_KEYS)
        return plane + ptx.wide(row, self.table.sums.strides[-1])

    def offset(self, lane: Any, i: Any) -> Any:
        """Of a lane's score `i` in a patch."""
        return lane * 16 + i * 4 if self.in_fours else lane * 4 + i * 128

    def add(self, plane: Int64, query: Int32, key: Int32, value: Float32, when: Boolean | None) -> None:
        """To one element."""
        offset = self.offset((key & 7) * 4 + (query >> 1 & 3), (key >> 2 & 2) + (query & 1))
        ptx.asm("red.global.add.f32 [%0], %1;", self.patch(plane, query, key) + offset, value, when=when)


class BiasLearning:
    """As `Learning`, for a dense bias. Hidden scores add their zeros."""

    def __init__(
        self, evaluation: Evaluation, place: int, unit: Float32, counts: Boolean | None, sweep: Tiling
    ) -> None:
        assert BIAS_QUERIES % sweep.tile_columns == 0
        self.place, self.unit, self.counts = place, unit, counts
        self.sums, origin = BiasSums.of(evaluation.program, sweep), evaluation.origin
        plane = self.sums.plane(origin.batch, origin.head)
        first = self.sums.patch(plane, origin.query, origin.key, sweep.tile_columns)
        self.address = first + self.sums.offset(ptx.lane(), 0)
        ptx.store("global", self.sums.mark(plane, origin.query, origin.key), 1)
        self.pending: list[Float32] = []

    def add(self, gradient: Float32, i: int, cell: Cell) -> None:
        self.pending.append(gradient * self.unit)
        address = self.address + i // 4 * PATCH_BYTES
        if not self.sums.in_fours:
            address += self.sums.offset(0, i % 4)
            ptx.asm("red.global.add.f32 [%0], %1;", address, self.pending.pop(), when=self.counts)
        elif i % 4 == 3:
            code = f"red.global.add.v4.f32 [%0], {ptx.registers(1, 4)};"
            ptx.asm(code, address, *self.pending, when=self.counts)
            self.pending = []

    def close(self) -> None:
        assert not self.pending
