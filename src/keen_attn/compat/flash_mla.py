"""The decoding and sparse prefill functions of `flash_mla`. Their `lse` is +inf for a row with no key."""

from typing import Any

import torch
from torch import Tensor

from keen_attn.compat._shared import plus_where_empty, refuse
from keen_attn.ops.arguments import (
    FLOATS,
    INTEGERS,
    check_flag,
    check_int,
    check_real,
    check_shaped,
    check_tensor,
)
from keen_attn.ops.dsa_paged import VALUE_DIM, sparse_mla_paged
from keen_attn.ops.paged import attention_paged
from keen_attn.ops.sparse import sparse_mla

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_BYTES = torch.uint8, torch.int8, torch.float8_e4m3fn
_CACHE = "pages", "P", "Hk", "D"
# Times this, a row's other logits add at most `log(topk) / _SHARPNESS` to the top one in a log-sum-exp.
_SHARPNESS = 2.0**24


class FlashMLASchedMeta:
    """It holds nothing, since nothing is planned ahead of a call."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Values for `tile_scheduler_metadata` and `num_splits`. They suit any call."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`out [B, Sq, H, head_dim_v]` and `lse [B, H, Sq]` of `q [B, Sq, H, D]`.

    With `indices [B, Sq, topk]` it is `sparse_mla_paged`, and without them `attention_paged`.
    """
    batch, rows, _, head_dim = check_tensor("q", q, ("B", "Sq", "H", "D"), FLOATS)
    value_dim = check_int("head_dim_v", head_dim_v, 1)
    scale = head_dim**-0.5 if softmax_scale is None else check_real("softmax_scale", softmax_scale)
    check_flag("causal", causal)
    check_flag("is_fp8_kvcache", is_fp8_kvcache)
    if indices is None:
        sparse = extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length
        if any(x is not None for x in sparse):
            raise ValueError("an extra cache, topk_length and extra_topk_length need indices, got None")
        if block_table is None or cache_seqlens is None:
            raise ValueError("a call without indices needs block_table and cache_seqlens, got None")
        refuse({"dense attention over FlashMLA's FP8 cache (is_fp8_kvcache without indices)": is_fp8_kvcache})
        if value_dim > check_tensor("k_cache", k_cache, _CACHE, FLOATS)[3]:
            raise ValueError(
                f"head_dim_v must be at most k_cache's {k_cache.shape[3]} columns, got {value_dim}"
            )
        check_shaped("cache_seqlens", cache_seqlens, ("B",), (batch,), q, INTEGERS)
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * rows
        operands = q.flatten(0, 1), k_cache, k_cache[..., :value_dim], offsets, cache_seqlens, block_table
        out, lse = attention_paged(*operands, causal=causal, scale=scale, sink=attn_sink, return_lse=True)
    else:
        if causal or not is_fp8_kvcache or value_dim != VALUE_DIM:
            raise ValueError(
                f"indices need causal=False, is_fp8_kvcache=True and head_dim_v={VALUE_DIM}, "
                f"got {causal}, {is_fp8_kvcache} and {value_dim}"
            )
        extra = extra_indices_in_kvcache
        if (extra is None) != (extra_k_cache is None) or (extra is None and extra_topk_length is not None):
            raise ValueError(
                "extra_k_cache and extra_indices_in_kvcache go together, and extra_topk_length needs both"
            )
        if extra is not None:
            extra = _slots("extra_indices_in_kvcache", extra, "extra_topk_length", extra_topk_length, q, rows)
        out, lse = sparse_mla_paged(
            q.flatten(0, 1),
            _as_bytes("k_cache", k_cache),
            _slots("indices", indices, "topk_length", topk_length, q, rows),
            scale=scale,
            sink=attn_sink,
            extra_cache=None if extra_k_cache is None else _as_bytes("extra_k_cache", extra_k_cache),
            extra_slots=extra,
        )
    return out.unflatten(0, (batch, rows)), plus_where_empty(lse).unflatten(0, (batch, rows)).mT


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    return_max_logits: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`out [Q, H, d_v]`, `max_logits [Q, H]` and `lse [Q, H]` of `q [Q, H, D]` over `kv [K, 1, D]`.

    `indices` is `[Q, 1, topk]`. `max_logits` takes a second pass, and is None without `return_max_logits`.
    """
    check_tensor("q", q, ("Q", "H", "D"), FLOATS)
    groups = check_tensor("kv", kv, ("K", "1", "D"), FLOATS)[1]
    refuse({"sparse MLA over several groups of keys (kv.shape[1] other than 1)": groups != 1})
    check_flag("return_max_logits", return_max_logits)
    scale = check_real("sm_scale", sm_scale)
    operands = q.detach(), kv.detach()[:, 0], _slots("indices", indices, "topk_length", topk_length, q, 1)
    with torch.no_grad():
        out, lse = sparse_mla(*operands, scale=scale, value_dim=d_v, sink=attn_sink)
    if not return_max_logits:
        return out, None, plus_where_empty(lse)
    _, sharp = sparse_mla(*operands, scale=scale * _SHARPNESS, value_dim=d_v)
    return out, sharp / _SHARPNESS, plus_where_empty(lse)


def _as_bytes(name: str, cache: Tensor) -> Tensor:
    check_tensor(name, cache, _CACHE, _BYTES)
    return cache.view(torch.uint8)


def _slots(
    name: str, indices: Tensor, length_name: str, lengths: Tensor | None, q: Tensor, rows: int
) -> Tensor:
    """`[len(q), rows, topk]` indices as a matrix, with -1 from each of `lengths` on."""
    shape = check_tensor(name, indices, ("B or Q", "Sq or 1", "topk"), INTEGERS, q.device)
    if shape[0] != q.shape[0] or shape[1] != rows:
        raise ValueError(f"{name} must have shape [{q.shape[0]}, {rows}, topk], got {list(shape)}")
    if lengths is not None:
        check_shaped(length_name, lengths, ("len(q)",), (shape[0],), q, INTEGERS)
        indices = indices.where(torch.arange(shape[2], device=q.device) < lengths[:, None, None], -1)
    return indices.flatten(0, 1)
