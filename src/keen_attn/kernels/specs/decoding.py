"""The sweep for a few queries over many keys, which every GPU shares."""

from dataclasses import dataclass

from keen_attn.kernels.specs.attention import (
    ITEM_BYTES,
    SPLIT_STATS_BYTES,
    AttentionSpec,
    Output,
    Tiling,
    padded_size,
)
from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime.targets import Limits

WARPS = 4
THREADS = WARPS * 32
WIDEST_KEYS = 576  # of dense MLA
_SLICE = 128  # the most features of the values that a warp sums


@dataclass(frozen=True)
class DecodingSweep(Tiling):
    """Its items have a token for each crew, so that even 16 heads of each fit in the crews' bands."""

    family, packed_heads, splits_per_block = "decoding", 16, 2

    crew_size: int
    tile_columns: int
    residents: int
    recent: bool  # whether it has Hopper's instructions, with which to widen e4m3 and to start early
    outputs: tuple[Output, ...] = ("out",)

    @property
    def chains(self) -> bool:  # type: ignore[override]
        return self.recent

    @property
    def tile_rows(self) -> int:
        return WARPS // self.crew_size

    @property
    def page_rows(self) -> int:
        return 1

    def shared_offsets(self, value_dim: int) -> tuple[int, int, int]:
        """After each crew's 16 rows of results: two stages of partial scores, the `Line`, and the end."""
        partials = self.split_rows * (value_dim * 4 + SPLIT_STATS_BYTES)
        line = partials + 2 * WARPS * 16 * self.tile_columns * 4 * (self.crew_size > 1)
        return partials, line, line + (THREADS + 6 * WARPS + 8) * 4 + ITEM_BYTES


def attention(variant: Variant, limits: Limits) -> AttentionSpec:
    """A warp keeps up to 8 KiB of loads in flight, in 64 registers."""
    head_dim = padded_size(variant.head_dim, (64, 128, 256, 512, WIDEST_KEYS))
    crew_size = min(max(padded_size(min(max(variant.widths), 512)) // _SLICE, 1), WARPS)
    widths = max(head_dim, 64 * crew_size), max(padded_size(variant.value_dim), 64 * crew_size)
    key_bytes = sum(widths) * (1 if variant.quantised else 2) // crew_size
    sweep = DecodingSweep(crew_size, 32 if key_bytes <= 256 else 16, 2, limits.vector_adds)
    return AttentionSpec.tuned(variant, (sweep,), widths=widths)
