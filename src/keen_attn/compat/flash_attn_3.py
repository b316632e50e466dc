"""The attention functions of FlashAttention-3 (`flash_attn_interface`), on any device.

`pack_gqa`, `sm_margin`, `scheduler_metadata`, and `max_seqlen_q` and its kin only tune or size the original's
launch, so they are not read.
"""

from typing import Any

import torch
from torch import Tensor

from keen_attn.compat import _flash, _flash_cached
from keen_attn.compat._flash import PADDED_Q, Scores, flag
from keen_attn.compat._flash_pages import check_cache
from keen_attn.compat._flash_rotary import check_rotary
from keen_attn.compat._shared import refuse, unstack
from keen_attn.compat._used_rows import split_offsets
from keen_attn.ops.arguments import FLOATS, INTEGERS, check_int, check_shaped, check_tensor
from keen_attn.ops.merge import merge_attention
from keen_attn.ops.operands import Q_AXES, check_qkv

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Softmax attention of `q [B, Sq, H, D]` over `k [B, Sk, Hk, D]` and `v [B, Sk, Hk, Dv]`, with autograd.

    Query `i` stands at key `i + Sk - Sq`, and with `attention_chunk` sees only that key's chunk. With `qv`, a
    score is `q . k + qv . v`. With `return_attn_probs` the result is `out` and an `lse` of `[B, H, Sq]`.
    """
    _refuse_fp8(q, q_descale, k_descale, v_descale)
    return_attn_probs = flag("return_attn_probs", return_attn_probs)
    if qv is not None:
        q, k = _widened(q, k, v, qv, PADDED_Q)
    scores = Scores(softmax_scale, causal, window_size, softcap, None, attention_chunk)
    out, lse = _flash.padded(q, k, v, scores, 0, deterministic, return_attn_probs)
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `qkv [B, S, 3, H, D]`, or `[B, S, H + 2 Hk, D]` with `H` as `num_heads_q`."""
    _refuse_fp8(qkv, q_descale, k_descale, v_descale)
    if isinstance(qkv, Tensor) and qkv.ndim == 4:
        heads = check_int("num_heads_q", num_heads_q, 1)
        if (others := qkv.shape[2] - heads) < 2 or others % 2 != 0:
            raise ValueError(
                f"num_heads_q must leave keys and values equal shares of qkv's {qkv.shape[2]} heads, "
                f"got {heads}"
            )
        q, k, v = qkv.split([heads, others // 2, others // 2], 2)
    else:
        q, k, v = unstack("qkv", qkv, ("B", "S", "3", "H", "D"))
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale,
        causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for packed `[T, H, D]` operands. Its `lse` is `[H, Tq]`.

    `seqused_q` and `seqused_k` count the rows that each sequence uses, from its start. The others get zeros.
    """
    _refuse_fp8(q, q_descale, k_descale, v_descale)
    return_attn_probs = flag("return_attn_probs", return_attn_probs)
    if qv is not None:
        q, k = _widened(q, k, v, qv, Q_AXES)
    offsets = cu_seqlens_q, cu_seqlens_k
    if seqused_q is not None or seqused_k is not None:
        check_qkv(q, k, v)
        offsets = split_offsets(*offsets, seqused_q, seqused_k, q.device)
    scores = Scores(softmax_scale, causal, window_size, softcap, None, attention_chunk)
    out, lse = _flash.packed(q, k, v, *offsets, scores, 0, deterministic, return_attn_probs)
    return out if lse is None else (out, lse)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Store `k` and `v` in the caches from `cache_seqlens` on, and attend over those. There is no autograd.

    `q` is packed if it has `cu_seqlens_q`, and `k` and `v` are if they have `cu_seqlens_k_new`. The rotary
    embedding starts at `rotary_seqlens`, or else at `cache_seqlens`. `num_splits=1` makes a sequence's bits
    independent of its batch. With `return_softmax_lse`, `out` and `lse` are followed by None twice, where
    the original may give its partial results.
    """
    _refuse_fp8(q, q_descale, k_descale, v_descale)
    return_softmax_lse = flag("return_softmax_lse", return_softmax_lse)
    queries = _flash_cached.queries_of(q, cu_seqlens_q)
    cache = check_cache(k_cache, v_cache, "page_table", page_table, cache_batch_idx, q, queries.batch)
    new = _flash_cached.new_tokens(k, v, cu_seqlens_k_new, cache, queries.batch)
    rotary = check_rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, k)
    if qv is not None:
        _check_qv(qv, q, v_cache, PADDED_Q if cu_seqlens_q is None else Q_AXES)
        qv = qv.flatten(0, -3)
    scores = Scores(softmax_scale, causal, window_size, softcap, None, attention_chunk)
    rest = scores, num_splits, return_softmax_lse, qv
    out, lse = _flash_cached.step(queries, cache, new, cache_seqlens, cache_leftpad, rotary, *rest)
    return out if lse is None else (out, lse, None, None)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Join `out_partial [N, B, Sq, H, Dv]` and `lse_partial [N, B, Sq, H]`, from `N` disjoint sets of keys.

    It returns the output, in `out` if that is given, and an `lse` of `[B, Sq, H]`.
    """
    axes = "N", "B", "Sq", "H", "Dv"
    shape = check_tensor("out_partial", out_partial, axes, (torch.float32,))
    check_shaped("lse_partial", lse_partial, axes[:-1], shape[:-1], out_partial)
    if shape[0] == 0:
        raise ValueError("out_partial must have at least one part, got none")
    dtype = out_partial.dtype if out_dtype is None else out_dtype
    if dtype not in FLOATS:
        raise TypeError(f"out_dtype must be one of {', '.join(map(str, FLOATS))}, got {dtype}")
    if out is not None:
        check_shaped("out", out, axes[1:], shape[1:], out_partial, (dtype,))
    merged, lse = merge_attention(out_partial.unbind(), lse_partial.unbind())
    return merged.to(dtype).contiguous() if out is None else out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor to pass as `scheduler_metadata`, since each call here makes its own plan."""
    check_tensor("cache_seqlens", cache_seqlens, ("B",), INTEGERS)
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _refuse_fp8(q: object, *descales: Tensor | None) -> None:
    is_fp8 = isinstance(q, Tensor) and q.dtype == torch.float8_e4m3fn
    scaled = {
        f"scaling of FP8 operands ({name})": x is not None
        for name, x in zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)
    }
    refuse({"FP8 products (q of dtype torch.float8_e4m3fn)": is_fp8, **scaled})


def _check_qv(qv: Tensor, q: Tensor, v: Tensor, axes: tuple[str, ...]) -> None:
    check_shaped("qv", qv, (*axes[:-1], "Dv"), (*q.shape[:-1], v.shape[-1]), q)


def _widened(q: Tensor, k: Tensor, v: Tensor, qv: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    """Queries and keys whose product is `q . k + qv . v`."""
    check_tensor("q", q, axes, FLOATS)
    check_tensor("k", k, axes, FLOATS, q.device)
    check_tensor("v", v, axes, FLOATS)
    check_shaped("v", v, axes, (*k.shape[:-1], v.shape[-1]), k)
    _check_qv(qv, q, v, axes)
    return torch.cat([qv, q], -1), torch.cat([v, k], -1)
