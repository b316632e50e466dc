"""The sweeps of attention in the warp-level family, and their shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

from keen_attn.kernels.specs.attention import ITEM_BYTES, MAX_RESIDENTS, ROW_STATS_BYTES, Output, Tiling


@dataclass(frozen=True)
class WarpSweep(Tiling):
    family, chains = "sm80", False

    outputs: tuple[Output, ...]
    crews: int  # of warps that have the same rows
    bands: int  # of 16 rows, in each crew
    tile_columns: int
    column_stages: tuple[int, int]
    held: tuple[int, int] = (0, 0)  # how many leading features of its row operands a warp keeps in registers
    crew_size: int = 1
    own_parts: int = 1  # its share of the `score_parts`
    residents: int = 1
    vector_adds: bool = False
    paired: bool = False  # whether each crew is a pair of warps, with an accumulator each

    def __post_init__(self) -> None:
        assert self.column_stages in ((2, 2), (2, 1) if self.differentiates else (1, 1))
        assert self.tile_columns in (16, 32, 64) and self.residents <= MAX_RESIDENTS
        if self.adds_dq and self.held[0]:
            assert self.crew_size == 1 and self.held[0] % 64 == 0, "the keys must be one tile"
        assert not self.paired or (self.crew_size == 1 and self.held[0] == self.held[1])

    @property
    def tile_rows(self) -> int:
        return 16 * self.bands * self.crews

    @property
    def page_rows(self) -> int:
        return 1

    @property
    def score_parts(self) -> int:
        return self.crew_size * self.own_parts

    @property
    def finds_mean_key(self) -> bool:
        return self.outputs == ("dq",)

    @property
    def threads(self) -> int:
        return self.copiers * (1 + self.paired)

    @property
    def copiers(self) -> int:
        """How many of the first threads copy the columns."""
        return 32 * self.crew_size * self.crews

    def layout(self, widths: tuple[int, int], row_stats_count: int) -> "WarpLayout":
        """Features that go to registers arrive where the columns will be, unless `dq` needs them too."""
        ends = [0, 0]

        def take(size: int, area: int = 0) -> int:
            ends[area] += size
            return ends[area] - size

        held = [count * self.crew_size for count in self.held[: 1 + self.differentiates]]
        keys = take(self.adds_dq * self.tile_rows * held[0] * 2)
        kept = [
            take(self.tile_rows * (width - count) * 2) for count, width in zip(held, widths, strict=False)
        ]
        ends[1] = ends[0]
        rows = [
            (keys if self.adds_dq and not i else take(self.tile_rows * held[i] * 2, 1), rest)
            for i, rest in enumerate(kept)
        ]
        columns = [
            take(n * self.tile_columns * w * 2) for n, w in zip(self.column_stages, widths, strict=True)
        ]
        scores = self.tile_rows * self.tile_columns
        shared_parts = len(rows) * self.crew_size * (self.crew_size > 1)
        partials = take(scores * (2 if self.paired else 4 * shared_parts))
        exchange = take((self.adds_dq or self.paired) * scores * 2)
        row_stats = take(2 * row_stats_count * self.tile_columns * ROW_STATS_BYTES)
        return WarpLayout(
            rows, columns, partials, exchange, row_stats, max(ends), max(ends) + ITEM_BYTES + 16
        )


class WarpLayout(NamedTuple):
    """Offsets in a `WarpSweep`'s shared memory."""

    rows: list[tuple[int, int]]  # of the held features, and of the rest. Each has a tile for each crew member
    columns: list[int]
    partials: int  # of the crews, or half of the pairs' slopes
    exchange: int  # a tile of the scores' gradients, keys by queries
    row_stats: int  # two stages
    item: int  # and four more words: see `Steps`
    end: int
