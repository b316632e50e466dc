"""Where a thread's scores are in the problem.

A thread has scores in two rows of a tile. Score `i` is in row `i // 2 % 2` of those, and in column `i % 2` of
the two that the thread has in group `i // 4` of eight columns.
"""

from typing import NamedTuple, Protocol

from cutlass import Boolean, Float32, Int32


class Coordinates(NamedTuple):
    """Of one score. Queries and keys count from their sequence's start, and pass its end in a ragged tile."""

    batch: Int32
    head: Int32  # of the queries
    query: Int32
    key: Int32


class Place(Protocol):
    """A thread's share of one step, as a weighting sees it. Every GPU family gives the same answers."""

    @property
    def first(self) -> Boolean:
        """Whether this is the first step of its tile of rows."""

    def coordinates(self, count: int) -> list[Coordinates]:
        """Those of the thread's scores."""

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
