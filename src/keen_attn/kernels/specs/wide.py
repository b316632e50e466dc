"""Frozen descriptions of the kernels for wide heads, and the sizes that host and device must agree on."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

ROWS = 64  # of a block's tile
PANEL = 64  # features
VALUE_DIM, INDEX_DIM = 512, 128
HALF = VALUE_DIM // 2
MOST_LIFT = 14  # how often the sparse backward doubles a weight of 1

FamilyName = Literal["sm80", "sm90"]


@dataclass(frozen=True)
class SparseTiling:
    """A block that has some heads of one query, and takes its keys a tile at a time."""

    rows: int  # heads
    columns: int  # keys in a step
    stages: int = 2  # tiles of keys in shared memory
    crew: int = 1  # warps for each 16 rows
    residents: int = 1  # blocks that are to share an SM, which limits their registers
    holds: bool = False  # whether a warp of the sparse backward also keeps its left operand in registers

    @property
    def threads(self) -> int:
        return self.rows * self.crew * 2

    @property
    def score_parts(self) -> int:
        """Over how many slices sparse MLA sums a score. Large logits need the same bits in both passes."""
        return 4 if self.rows == 16 else 2

    def key_bytes(self, width: int) -> int:
        return self.stages * self.columns * width * 2


@dataclass(frozen=True)
class WideSweep:
    """How a block of `sm90/wide_sweep.py` spends its shared memory and registers.

    The column operand that is summed is *kept* in shared memory, in two halves of its features. Any other
    one only *passes* the scorer, a panel at a time.
    """

    width: int  # of the first row operand and the kept one
    differentiates: bool
    registers: tuple[int, int, int, int]  # of the loaders, the scorer and the two accumulating warpgroups
    tile_columns: int = 64
    kept_stages: int = 1
    passing_stages: int = 0
    handoff_stages: int = 1
    step_stages: int = 2
    step_bytes: int = 0  # what the loaders tell the scorer about a step's columns
    holds: bool = False  # whether the scorer keeps the second half of its rows in registers
    # The scorer hands a tile over once it has started this many of the next step's panels, or else halves.
    lead: int = 0
    # A backward sweep takes the passing panels in bursts that end here, and the last after the kept columns.
    bursts: tuple[int, ...] = ()
    scatters: bool = False  # whether the scorer also finds the gradients of the columns

    def __post_init__(self) -> None:
        assert sum(self.registers) <= 512
        assert self.differentiates or self.step_stages > 1, "a forward's scorer looks one step ahead"
        assert not (self.lead and self.scatters), "the scorer waits for its own tile"

    @property
    def halves(self) -> tuple[tuple[int, int], ...]:
        """The first feature of each, and how many it has."""
        return (0, HALF), (HALF, self.width - HALF)

    @property
    def row_widths(self) -> tuple[int, ...]:
        """Of the row operands in shared memory."""
        return (HALF if self.holds else self.width, VALUE_DIM)[: 1 + self.differentiates]


@dataclass(frozen=True)
class SparseSpec:
    """One pass of sparse MLA on Hopper."""

    dtype: Literal["float16", "bfloat16"]
    sweep: WideSweep
    exact: bool = False  # whether the backward adds whole numbers in fp64, so that their order cannot matter
    saves: bool = False  # whether the forward saves what the backward needs

    family: ClassVar[FamilyName] = "sm90"
    vector_adds: ClassVar[bool] = True

    @property
    def width(self) -> int:
        return self.sweep.width

    @property
    def backward(self) -> bool:
        return self.sweep.differentiates

    @functools.cached_property
    def _tiling(self) -> SparseTiling:
        return SparseTiling(ROWS, self.sweep.tile_columns)

    def tiling(self, heads: int) -> SparseTiling:
        return self._tiling

    def __str__(self) -> str:
        return _sparse_name(self)


@dataclass(frozen=True)
class WarpSparseSpec:
    """The same in the warp-level family."""

    dtype: Literal["float16", "bfloat16"]
    width: int
    backward: bool
    tilings: tuple[SparseTiling, ...]  # with ever more rows
    exact: bool = False
    vector_adds: bool = False  # whether the backward adds four fp32 values with one instruction
    saves: bool = False

    family: ClassVar[FamilyName] = "sm80"

    def tiling(self, heads: int) -> SparseTiling:
        return next((tiling for tiling in self.tilings if heads <= tiling.rows), self.tilings[-1])

    def __str__(self) -> str:
        return _sparse_name(self)


def _sparse_name(spec: SparseSpec | WarpSparseSpec) -> str:
    name = "backward" if spec.backward else "forward for training" if spec.saves else "forward"
    return f"sparse MLA {'deterministic ' * spec.exact}{name} ({spec.dtype}, {spec.width})"


@dataclass(frozen=True)
class HeadSumsSpec:
    """For each id, the sum over the heads of attention's weights, or else of the indexer's scores."""

    dtype: Literal["float16", "bfloat16"]
    width: int
    softmax: bool
    family: FamilyName
    tiling: SparseTiling

    def __str__(self) -> str:
        return f"indexer loss {'targets' if self.softmax else 'scores'} ({self.dtype}, {self.width})"


@dataclass(frozen=True)
class DivergenceSpec:
    def __str__(self) -> str:
        return "indexer loss divergence"


@dataclass(frozen=True)
class IndexGradientsSpec:
    dtype: Literal["float16", "bfloat16"]
    exact: bool  # as in `WarpSparseSpec`
    vector_adds: bool  # likewise
    family: FamilyName
    tiling: SparseTiling

    def __str__(self) -> str:
        return f"indexer loss {'deterministic ' * self.exact}backward ({self.dtype})"


class SelectionNumbers(NamedTuple):
    """The integers that describe a `Selection` at run time."""

    ids: Any
    row_bytes: Any
    count: Any
    keys: Any
    queries: Any
    heads: Any
    splits: Any
    split_ids: Any
    blocks: Any
