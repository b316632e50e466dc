"""Frozen descriptions of the warm-up loss's kernels, and the sizes that host and device must agree on."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from keen_attn.kernels.specs.wide import FamilyName

TILE = 128  # the rows of a block, and the queries that share a span
SPLIT_TILES = 4  # of queries, in one block of the walk for `dk`
SLOPE_LIFT = 2.0**14  # slopes lie between -1 and 1, and fp16 would lose the small ones
WHOLE_WALK = 2**30  # a `reuse` for rows that never change

Job = Literal["norms", "scores", "targets", "dq", "dk"]


@dataclass(frozen=True)
class WalkTiling:
    """A block of eight warps that multiplies a tile of rows by a tile of columns in each step."""

    columns: int
    panel: int  # the features that are loaded at once
    stages: int  # panels of columns in shared memory
    row_stages: int = 0  # the same of rows, or 0 if those stay in registers
    reuse: int = 1  # how many steps in a row have the same rows
    keeps_columns: bool = False  # whether later rows meet the columns of the first, which the stages all hold
    turns: bool = False  # whether two warpgroups take turns, for which the stages must hold a whole step

    @property
    def row_bytes(self) -> int:
        return TILE * self.panel * 2

    @property
    def column_bytes(self) -> int:
        return self.columns * self.panel * 2


@dataclass(frozen=True)
class WarmupSpec:
    job: Job
    dtype: Literal["float16", "bfloat16"]
    width: int  # the head size, padded to whole panels
    family: FamilyName
    tiling: WalkTiling

    @property
    def panels(self) -> int:
        return self.width // self.tiling.panel

    def __str__(self) -> str:
        return f"warm-up loss {self.job} ({self.dtype}, {self.width})"


@dataclass(frozen=True)
class WarmupDivergenceSpec:
    def __str__(self) -> str:
        return "warm-up loss divergence"


class SlabNumbers(NamedTuple):
    """The integers that describe a `Slab` at run time."""

    ranges: Any
    spans: Any
    table: Any
    norms: Any
    softmaxes: Any
    queries: Any
    first_key: Any
    keys: Any
    pitch: Any
