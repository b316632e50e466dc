"""Frozen descriptions of DSA's kernels over FP8 caches, and the numbers that their calls take."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from keen_attn.kernels.specs.indexer import HEAD_DIM
from keen_attn.kernels.specs.wide import VALUE_DIM, SparseTiling, WideSweep

LONG_SPLIT = (
    8192  # keys, of the indexer. Its lists have room for at least this many, if a split may have them
)


@dataclass(frozen=True)
class PagedSparseSpec:
    """`sparse_mla_paged`. A `width` of 576 means the 656-byte cache, and 512 the 584-byte one."""

    dtype: Literal["float16", "bfloat16"]
    width: int
    tiling: SparseTiling
    converts: bool  # whether the GPU has an instruction that widens e4m3
    sweep: WideSweep | None = None  # on Hopper's tensor cores. Otherwise the kernel is warp-level
    half_band: bool = False  # whether that has at most eight heads
    carveout: int = 100  # if it `keeps_codes`, the percentage of an SM's shared memory that L1 is not to have

    saves: ClassVar[bool] = False

    @property
    def has_mantissas(self) -> bool:
        """Whether the scales are fp32 numbers, and not just exponents."""
        return self.width > VALUE_DIM

    @property
    def keeps_codes(self) -> bool:
        """Whether shared memory has the keys as they are stored, and each warp widens its own operands."""
        return self.has_mantissas and self.tiling.rows == 16

    def __str__(self) -> str:
        heads = 8 if self.half_band else self.tiling.rows
        return f"paged sparse MLA ({self.dtype}, {self.width}, up to {heads} heads in a block)"


class CacheNumbers(NamedTuple):
    """The integers that describe a cache at run time. A slot's page is `slot * reciprocal >> shift`."""

    address: Any
    page_bytes: Any
    slots: Any
    page_size: Any
    reciprocal: Any
    shift: Any


@dataclass(frozen=True)
class PagedIndexerSpec:
    """`dsa_topk_paged`. Every GPU finds its scores with warp-level products."""

    heads: int
    group: int  # the queries of a block, which are of one request: 1, 2 or 4, with up to 64 heads in all
    stages: int  # tiles of keys in each warp's ring
    converts: bool  # as in `PagedSparseSpec`
    clusters: bool  # whether it has Hopper's merge, and lets its later kernels start early

    warps: ClassVar[int] = 4
    key_tile: ClassVar[int] = 32  # of a warp
    residents: ClassVar[int] = 2
    words: ClassVar[int] = HEAD_DIM // 2  # as in `IndexerSpec`

    @property
    def query_lanes(self) -> int:
        """Of each four lanes, this many share the heads of a query."""
        return 4 // self.group

    @property
    def lane_heads(self) -> int:
        return -(-self.heads // self.query_lanes)

    def __str__(self) -> str:
        return f"paged DSA indexer ({self.heads} heads, queries in groups of {self.group})"


class PagedIndexerNumbers(NamedTuple):
    """The integers that a call takes besides its `IndexerNumbers`. Its `ends` are the requests' lengths."""

    first_row: Any  # of the launch, among the call's
    request_rows: Any
    least_splits: Any  # that a row with enough keys has
    sm_count: Any
    cache: Any
    page_bytes: Any
    pages: Any
    page_size_log2: Any
    table: Any  # as `Ints`
    table_step: Any
    table_row_bytes: Any
    mailbox: Any
