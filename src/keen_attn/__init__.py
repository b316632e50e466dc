"""Attention kernels for PyTorch, written in CuTe DSL."""

from importlib import import_module
from typing import TYPE_CHECKING

from keen_attn.errors import FallbackWarning, MetadataWarning, UnsupportedError

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "Intervals",
    "MetadataWarning",
    "Targets",
    "UnsupportedError",
    "attention",
    "attention_packed",
    "attention_paged",
    "causal_ranges",
    "dsa_indexer_loss",
    "dsa_topk",
    "dsa_topk_paged",
    "dsa_warmup_loss",
    "hstu_attention",
    "hstu_attention_backward",
    "hstu_attention_forward",
    "hstu_attention_paged",
    "merge_attention",
    "override_sdpa",
    "pooled_ranges",
    "range_ids",
    "scaled_dot_product_attention",
    "sparse_mla",
    "sparse_mla_paged",
    "write_cache",
]

# These names need torch, which takes seconds to import, so they load on first use.
_HOMES = {
    "Intervals": "masks",
    "Targets": "masks",
    "attention": "ops.softmax",
    "attention_packed": "ops.softmax",
    "attention_paged": "ops.paged",
    "causal_ranges": "ops.ranges",
    "dsa_indexer_loss": "ops.indexer_loss",
    "dsa_topk": "ops.indexer",
    "dsa_topk_paged": "ops.dsa_paged",
    "dsa_warmup_loss": "ops.indexer_loss",
    "hstu_attention": "ops.hstu",
    "hstu_attention_backward": "ops.hstu",
    "hstu_attention_forward": "ops.hstu",
    "hstu_attention_paged": "ops.hstu",
    "merge_attention": "ops.merge",
    "override_sdpa": "integrations.sdpa",
    "pooled_ranges": "ops.pooled",
    "range_ids": "ops.pooled",
    "scaled_dot_product_attention": "ops.sdpa",
    "sparse_mla": "ops.sparse",
    "sparse_mla_paged": "ops.dsa_paged",
    "write_cache": "ops.fp8_cache",
}

if TYPE_CHECKING:
    from keen_attn.integrations.sdpa import override_sdpa
    from keen_attn.masks import Intervals, Targets
    from keen_attn.ops.dsa_paged import dsa_topk_paged, sparse_mla_paged
    from keen_attn.ops.fp8_cache import write_cache
    from keen_attn.ops.hstu import (
        hstu_attention,
        hstu_attention_backward,
        hstu_attention_forward,
        hstu_attention_paged,
    )
    from keen_attn.ops.indexer import dsa_topk
    from keen_attn.ops.indexer_loss import dsa_indexer_loss, dsa_warmup_loss
    from keen_attn.ops.merge import merge_attention
    from keen_attn.ops.paged import attention_paged
    from keen_attn.ops.pooled import pooled_ranges, range_ids
    from keen_attn.ops.ranges import causal_ranges
    from keen_attn.ops.sdpa import scaled_dot_product_attention
    from keen_attn.ops.softmax import attention, attention_packed
    from keen_attn.ops.sparse import sparse_mla
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
