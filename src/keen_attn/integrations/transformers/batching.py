"""Continuous batching, as in `generate_batch`, under `attn_implementation="keen"`.

transformers hands a layer its requests in one of two ways. A step in which all of them decode comes with a
block table, and `ka.attention_paged` reads the cache in place. For any other, the cache gathers their keys.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import continuous_api, initialization

from keen_attn.eager.kept_rows import repeat_kept
from keen_attn.errors import UnsupportedError
from keen_attn.integrations.transformers.options import refuse_others
from keen_attn.integrations.transformers.packing import NAME
from keen_attn.ops.paged import attention_paged
from keen_attn.ops.softmax import attention_packed

_FULL, _SLIDING = "full_attention", "sliding_attention"
_TABLE_CHECKS = "ensure_block_table_is_available", "ensure_decode_fast_path_is_available"  # new and old names
_BYSTANDERS = "logits_indices", "logits_processor_args", "max_seqlen_q", "max_seqlen_k"


@functools.cache
def admit() -> None:
    """From now on, continuous batching keeps our implementation, and gives it block tables.

    It has no hook for either, so this wraps its two checks. Other implementations see no change.
    """
    manager = continuous_api.ContinuousBatchingManager
    switch = getattr(manager, "switch_to_cb_friendly_attn", None)
    name = next((name for name in _TABLE_CHECKS if hasattr(initialization, name)), None)
    if switch is None or name is None:  # an unknown release, which will refuse the name by itself
        return
    check = getattr(initialization, name)

    def switch_others(self: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(self, model, *arguments, **keywords)

    def check_others(config: Any, settings: Any, *arguments: Any, **keywords: Any) -> None:
        if config._attn_implementation != NAME or not _takes_tables(config, settings):
            check(config, settings, *arguments, **keywords)

    manager.switch_to_cb_friendly_attn = switch_others
    setattr(initialization, name, check_others)


def _takes_tables(config: Any, settings: Any) -> bool:
    """transformers has no table for a sliding window's ring of keys, or for MLA's latents."""
    size = settings.page_size if hasattr(settings, "page_size") else settings.block_size
    is_full = all(_kind(config, layer) == _FULL for layer in range(config.num_hidden_layers))
    return is_full and getattr(config, "kv_lora_rank", None) is None and size & (size - 1) == 0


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
        if block_table is None:
            k, v = cache.update(key, value, layer, read_index, write_index)
        else:
            group, member = cache.layer_index_to_group_indices[layer]
            block_table, pages = block_table[group], (-1, cache.block_size)
            k_cache, v_cache = (x[member].unflatten(0, pages) for x in (cache.key_cache, cache.value_cache))
    if block_table is not None:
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
