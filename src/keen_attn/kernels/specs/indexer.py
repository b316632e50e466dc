"""The frozen description of the indexer's kernels, and the sizes that host and device must agree on."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

HEAD_DIM, MAX_HEADS, MAX_TOPK = 128, 64, 4096
MAX_SPLITS = 255  # times a row's tiles, this fits in 32 bits
SPLIT_KEYS = 1024  # a split gets at least this many keys, so that merging stays short
KEY_TILE, CANDIDATE_BYTES = 128, 8
WEIGHT_KINDS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class _Operands:
    dtype: Literal["float16", "bfloat16", "float8_e4m3fn"]
    heads: int
    scaled: bool = False  # whether each key has a scale

    @property
    def words(self) -> int:
        """The width of a query or a key in global memory, in 16-bit words."""
        return HEAD_DIM // 2 if self.dtype == "float8_e4m3fn" else HEAD_DIM

    def __str__(self) -> str:
        return f"DSA indexer ({self.dtype}, {self.heads} heads{', scaled keys' if self.scaled else ''})"


@dataclass(frozen=True)
class IndexerSpec(_Operands):
    """Hopper's kernels."""

    key_tile: ClassVar[int] = KEY_TILE
    residents: ClassVar[int] = 1

    @property
    def even_heads(self) -> int:
        return self.heads + self.heads % 2

    @property
    def lane_queries(self) -> int:
        """A thread holds up to 64 columns of a product, which are all the heads of this many queries."""
        return min(64 // self.even_heads, 4)

    @property
    def group(self) -> int:
        """How many queries a block scores at once."""
        return 4 * self.lane_queries


@dataclass(frozen=True)
class WarpIndexerSpec(_Operands):
    """The warp-level family's kernels. These tiles take 66 KiB of an SM, so they serve every GPU."""

    warps: int = 4  # 2, 4 or 8
    key_tile: int = 64  # or a larger power of 2
    residents: int = 2  # blocks on an SM, whose registers hold 8 warps with full heads

    @property
    def threads(self) -> int:
        return self.warps * 32

    @property
    def tile_bytes(self) -> int:
        return self.key_tile * HEAD_DIM * 2

    @property
    def query_lanes(self) -> int:
        """A thread holds up to 16 columns of a product, so this many share the heads of a query."""
        return 1 if self.heads <= 16 else 2 if self.heads <= 32 else 4

    @property
    def lane_heads(self) -> int:
        return -(-self.heads // self.query_lanes)

    @property
    def key_run(self) -> int:
        """How many keys a warp scores before it appends. Runs of 64 spill in some of the rarer kernels."""
        usual = self.heads in (32, 64) and self.scaled == (self.dtype == "float8_e4m3fn")
        return 64 if usual else 32

    @property
    def warp_queries(self) -> int:
        return 4 // self.query_lanes

    @property
    def group(self) -> int:
        """How many queries a block scores at once."""
        return self.warps * self.warp_queries

    def __str__(self) -> str:
        return f"warp-level {super().__str__()}"


AnyIndexerSpec = IndexerSpec | WarpIndexerSpec


class IndexerNumbers(NamedTuple):
    """The integers that a call takes at run time. For `starts` and `ends`, see `Ints`."""

    rows: Any
    keys: Any
    topk: Any
    blocks: Any
    split_groups: Any  # the leading groups of queries, each of which has its keys split
    splits: Any  # among this many blocks
    capacity: Any  # of a list of candidates; a multiple of 2
    lists: Any  # the address of `[blocks, group, capacity]` candidates, then `[blocks, group]` counts
    starts: Any
    starts_step: Any
    ends: Any
    ends_step: Any
    q: Any
    q_row_bytes: Any
    q_head_bytes: Any
    weights: Any
    weights_row_bytes: Any
    weights_head_bytes: Any
    weights_kind: Any  # an index of `WEIGHT_KINDS`
    k_scale: Any
    k_scale_bytes: Any
    out: Any
    out_row_bytes: Any
    out_id_bytes: Any


@dataclass(frozen=True)
class RangesSpec:
    def __str__(self) -> str:
        return "causal ranges"
