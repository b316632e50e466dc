"""Where a thread's scores are in the problem.

A thread has scores in two rows of a tile. Score `i` is in row `i // 2 % 2` of those, and in column `i % 2` of
the two that the thread has in group `i // 4` of eight columns.
"""

from typing import Any, Protocol

from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates
from keen_attn.kernels.specs.attention import Tiling


def cells(sweep: Tiling) -> list[Cell]:
    """How far each of a thread's scores is from its first."""
    offsets = ((i // 2 % 2 * 8, i // 4 * 8 + i % 2) for i in range(sweep.tile_columns // 2))
    return [Cell(column, row) if sweep.by_keys else Cell(row, column) for row, column in offsets]


class Place(Protocol):
    """A thread's share of one step, as a weighting sees it. Every GPU family gives the same answers."""

    @property
    def first(self) -> Boolean:
        """Whether this is the first step of its tile of rows."""

    @property
    def sweep(self) -> Tiling: ...

    @property
    def leads(self) -> Boolean | None:
        """If several warps find the same scores, whether this is the first."""

    def origin(self) -> Coordinates:
        """Those of the thread's first score."""

    def queries(self) -> list[tuple[Int32, Int32, Boolean]]:
        """If rows are queries, for each of the thread's two: its head, its packed row, and if it exists."""

    def first_query(self) -> tuple[Int32, Int32]:
        """The step's head, and the packed row of its sequence's first query."""

    def first_key(self) -> Int32:
        """The packed row of the warp's first key."""

    def keys(self) -> tuple[Int32, Int32]:
        """If rows are queries, packed rows of keys that cover all that the tile sees."""

    def row_stats(self, index: int, which: int, group: int) -> tuple[Float32, ...]:
        """If columns are queries: the first or second statistic of the thread's four in a group of 16."""

    def spread_row_stats(self, index: int, which: int) -> tuple[Int32, ...]:
        """The bits of the same statistics, with each of the tile's columns in one lane of the warp."""


class HopperPlace(Place, Protocol):
    def item(self) -> Any:
        """The step's `Item`."""

    def bias_words(self) -> list[Int32]:
        """With `bias_stages`, exactly once in each step: the bias of each two of the thread's scores."""
