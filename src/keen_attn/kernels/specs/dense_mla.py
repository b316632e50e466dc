"""The frozen description of dense MLA's kernels, and the numbers that their calls take."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from keen_attn.kernels.specs.wide import SparseTiling, WideSweep

MOST_QUERIES = 512  # of one launch
MOST_IDS = 2**31 - 1
RECORD_BYTES = 16  # of a plan


@dataclass(frozen=True)
class DenseMlaSpec:
    """`attention_paged` with one key head, whose first 512 features are the values."""

    dtype: Literal["float16", "bfloat16"]
    width: int
    tiling: SparseTiling
    chains: bool  # whether a kernel may start before the one that it follows has ended
    sweep: WideSweep | None = None  # on Hopper's tensor cores. Otherwise the kernel is warp-level

    saves: ClassVar[bool] = False

    @property
    def overhead(self) -> int:
        """About how many steps it costs to start and to end a query."""
        return 96 // self.tiling.columns

    def __str__(self) -> str:
        return f"paged dense MLA ({self.dtype}, {self.width}, up to {self.tiling.rows} heads in a block)"


class DenseMlaNumbers(NamedTuple):
    """Steps are those of `Ints`, and ids those of a `BlockTable`."""

    first_query: Any  # of the launch
    queries: Any
    shares: Any
    most_steps: Any  # of a piece
    deterministic: Any
    left: Any
    right: Any
    batch: Any
    cu_q_step: Any
    seqlens_k_step: Any
    table_step: Any
    width: Any  # of the table
    room: Any  # for keys, in a row of it
    pages: Any
    page_size_log2: Any
    id_bytes: Any
    page_ids: Any
    key_ids: Any


class DenseMlaAddresses(NamedTuple):
    cache: Any
    cu_seqlens_q: Any
    seqlens_k: Any
    block_table: Any
    sinks: Any
    lse: Any
    plan: Any
    stats: Any  # of the pieces
    mailbox: Any
