"""Continuous batching, as in `generate_batch`, under `attn_implementation="keen"`.

transformers hands a layer its requests in one of two ways. A step in which all of them decode comes with a
block table, and `ka.attention_paged` reads the cache in place. For any other, the cache gathers their keys.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache, continuous_api, initialization

from keen_attn.eager.kept_rows import repeat_kept
from keen_attn.errors import UnsupportedError
from keen_attn.integrations.transformers.options import refuse_others
from keen_attn.integrations.transformers.packing import NAME
from keen_attn.ops.paged import attention_paged
from keen_attn.ops.softmax import attention_packed

_FULL, _SLIDING = "full_attention", "sliding_attention"
_TABLE_CHECKS = "ensure_block_table_is_available", "ensure_decode_fast_path_is_available"  # new and old names
_BYSTANDERS = "logits_indices", "logits_processor_args", "max_seqlen_q", "max_seqlen_k"
# These change their keys or values on the way from the cache to attention, so the cache must gather for them.
_CHANGES_CACHED = "diffllama", "idefics", "jetmoe"


@functools.cache
def admit() -> None:
    """From now on, continuous batching keeps our implementation, and gives it block tables.

    It has no hook for either, so this wraps its two checks, and the cache's update. Others see no change.
    """
    manager = continuous_api.ContinuousBatchingManager
    switch = getattr(manager, "switch_to_cb_friendly_attn", None)
    name = next((name for name in _TABLE_CHECKS if hasattr(initialization, name)), None)
    if switch is None or name is None:  # an unknown release, which will refuse the name by itself
        return
    check, stock_update = getattr(initialization, name), PagedAttentionCache.update

    def switch_others(self: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(self, model, *arguments, **keywords)

    def check_others(config: Any, settings: Any, *arguments: Any, **keywords: Any) -> None:
        if config._attn_implementation != NAME or not _takes_tables(config, settings):
            check(config, settings, *arguments, **keywords)

    @functools.wraps(stock_update)
    def update(self: Any, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        cached = stock_update(self, *arguments, **keywords)
        for_attention = keywords.get("kwargs", arguments[-1] if arguments else None)
        if self.config._attn_implementation == NAME and isinstance(for_attention, dict):
            for_attention["cached"] = cached
        return cached

    PagedAttentionCache.update = update
    manager.switch_to_cb_friendly_attn = switch_others
    setattr(initialization, name, check_others)


def _takes_tables(config: Any, settings: Any) -> bool:
    """transformers has no table for a sliding window's ring of keys, or for MLA's latents."""
    size = settings.page_size if hasattr(settings, "page_size") else settings.block_size
    is_full = all(_kind(config, layer) == _FULL for layer in range(config.num_hidden_layers))
    is_direct = getattr(config, "kv_lora_rank", None) is None and config.model_type not in _CHANGES_CACHED
    return is_full and is_direct and size & (size - 1) == 0


def _kind(config: Any, layer: int) -> str:
    """Of a layer, as the cache finds it. Not every model tells its attention of the window."""
    if getattr(config, "layer_types", None) is not None:
        return config.layer_types[layer]
    return _FULL if getattr(config, "sliding_window", None) is None else _SLIDING


def attend(
    options: dict[str, Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_q: Any,
    cu_k: Any,
    /,
    read_index: list[Tensor],
    write_index: list[Tensor],
    block_table: Tensor | None = None,
    k_cache: Any = None,
    v_cache: Any = None,
    cache: Any = None,
    cached: tuple[Tensor, Tensor] | None = None,
    **others: Any,
) -> Tensor:
    """`[1, H, T, D]` operands give `[1, T, H, Dv]`. `options` suit both of our functions.

    A model of transformers 5.27 has called the cache by now. One of 5.17 leaves that to us.
    """
    refuse_others({name: x for name, x in others.items() if name not in _BYSTANDERS})
    layer = module.layer_idx
    kind = _kind(module.config, layer)
    cu_k = cu_k[kind] if isinstance(cu_k, dict) else cu_k
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    if cache is not None:
        if not hasattr(cache, "layer_index_to_group_indices"):
            raise UnsupportedError(
                "keen_attn does not know how this model updates continuous batching's cache"
            )
        if module.config.model_type in _CHANGES_CACHED:
            raise UnsupportedError(
                f"continuous batching of {module.config.model_type} needs transformers 5.27"
            )
        if block_table is None:
            k, v = cache.update(key, value, layer, read_index, write_index)
        else:
            group, member = cache.layer_index_to_group_indices[layer]
            block_table, pages = block_table[group], (-1, cache.block_size)
            k_cache, v_cache = (x[member].unflatten(0, pages) for x in (cache.key_cache, cache.value_cache))
    if block_table is not None:
        if cached is not None and (key is not cached[0] or value is not cached[1]):
            raise UnsupportedError(
                "this model changes its keys or values after caching them, so attention cannot read the "
                "cache in place. Give its ContinuousBatchingConfig max_blocks_per_request=0"
            )
        return _decode(q, k, v, k_cache, v_cache, cu_q, cu_k.diff(), block_table, options)[None]
    window = (module.config.sliding_window - 1, 0) if kind == _SLIDING else None
    return attention_packed(q, k, v, cu_q, cu_k, causal=True, window=window, **options)[None]


@torch.compiler.disable  # the layers' caches are overlapping views of one tensor, which a graph would copy
def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_q: Tensor,
    lengths: Tensor,
    table: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """Row `b` is request `b`'s new token. A row of padding has no page, so repeats the first write."""
    rows = repeat_kept(lengths > 0)
    last, page_size = lengths[rows] - 1, k_cache.shape[1]
    place = table[rows, last // page_size], last % page_size
    k_cache[place], v_cache[place] = k[rows].to(k_cache.dtype), v[rows].to(v_cache.dtype)
    return attention_paged(q, k_cache, v_cache, cu_q, lengths, table, causal=True, **options)
