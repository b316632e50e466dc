"""The frozen description of the indexer's kernels, and the sizes that host and device must agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

HEAD_DIM, MAX_HEADS, MAX_TOPK = 128, 64, 4096
KEY_TILE, CANDIDATE_BYTES = 128, 8
WEIGHT_KINDS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class IndexerSpec:
    dtype: Literal["float16", "bfloat16", "float8_e4m3fn"]
    heads: int
    scaled: bool = False  # whether each key has a scale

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

    def build(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        from keen_attn.kernels.sm90.indexer import build

        return build(self)

    def __str__(self) -> str:
        return f"DSA indexer ({self.dtype}, {self.heads} heads{', scaled keys' if self.scaled else ''})"


class IndexerNumbers(NamedTuple):
    """The integers that a call takes at run time. For `starts` and `ends`, see `Ints`."""

    rows: Any
    keys: Any
    topk: Any
    blocks: Any
    split_groups: Any  # the leading groups of queries, each of which has its keys split
    parts: Any  # among this many blocks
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
