"""The attention functions of FlashAttention-2 (`flash_attn` 2.8), on any device.

`max_seqlen_q` and its kin only size the original's launch, so they are read only for a matrix of weights.
"""

from typing import Any

import torch
from torch import Tensor

from keen_attn.compat import _flash, _flash_cached, _flash_weights
from keen_attn.compat._flash import PADDED_Q, Results, Scores, flag, number
from keen_attn.compat._flash_pages import check_cache
from keen_attn.compat._flash_rotary import check_rotary
from keen_attn.compat._shared import learns, plus_where_empty, refuse, unstack
from keen_attn.errors import UnsupportedError
from keen_attn.ops.arguments import FLOATS, check_offsets, check_tensor
from keen_attn.ops.dropout import check_dropout
from keen_attn.ops.operands import Q_AXES

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Softmax attention of `q [B, Sq, H, D]` over `k` and `v [B, Sk, Hk, D]`, with autograd.

    Query `i` stands at key `p = i + Sk - Sq`. `alibi_slopes`, `[H]` or `[B, H]`, add `-slope * |p - j|` after
    the soft cap. With `return_attn_probs` the result is `out`, an `lse` of `[B, H, Sq]`, and a tensor
    that is empty without dropout. With dropout it is `[B, H, Sq, Sk]`, with both lengths padded to a multiple
    of 128, and holds each weight over its row's greatest, with a minus sign if it was dropped.
    """
    return_attn_probs = flag("return_attn_probs", return_attn_probs)
    scores = Scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    seed = _seed_to_show(return_attn_probs, dropout_p, q, PADDED_Q)
    results = _flash.padded(q, k, v, scores, dropout_p, deterministic, return_attn_probs)
    if seed is None:
        return _with_probs(results)
    q, k = q.to(results[0].dtype), k.to(results[0].dtype)  # as autocast did
    return _with_probs(results, _flash_weights.padded(q, k, scores, _rate(dropout_p), seed))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `kv [B, Sk, 2, Hk, D]`."""
    k, v = unstack("kv", kv, ("B", "Sk", "2", "Hk", "D"))
    rest = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, dropout_p, *rest)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `qkv [B, S, 3, H, D]`."""
    q, k, v = unstack("qkv", qkv, ("B", "S", "3", "H", "D"))
    rest = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, dropout_p, *rest)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for packed `[T, H, D]` operands. Its `lse` is `[H, Tq]`.

    With `block_table`, `k` and `v` are paged caches, and there is no backward.
    """
    return_attn_probs = flag("return_attn_probs", return_attn_probs)
    scores = Scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is None:
        offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
        seed = _seed_to_show(return_attn_probs, dropout_p, q, Q_AXES)
        results = _flash.packed(q, k, v, *offsets, scores, dropout_p, deterministic, return_attn_probs)
        if seed is None:
            return _with_probs(results)
        q, k = q.to(results[0].dtype), k.to(results[0].dtype)  # as autocast did
        weights = _flash_weights.packed(q, k, offsets, longest, scores, _rate(dropout_p), seed)
        return _with_probs(results, weights)
    refuse({"dropout over a paged cache (dropout_p with block_table)": _rate(dropout_p) > 0})
    queries = _flash_cached.queries_of(q, cu_seqlens_q)
    check_offsets("cu_seqlens_k", cu_seqlens_k, q.device, queries.batch)
    cache = check_cache(k, v, "block_table", block_table, None, q, queries.batch)
    out, lse = _flash_cached.step(
        queries,
        cache,
        None,
        cu_seqlens_k.diff(),
        None,
        None,
        scores,
        1 if deterministic else 0,
        return_attn_probs,
    )
    return _with_probs((_ForwardOnly.apply(out, q, k, v) if learns(q, k, v) else out, lse))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for `kv [Tk, 2, Hk, D]`."""
    k, v = unstack("kv", kv, ("Tk", "2", "Hk", "D"))
    rest = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, *rest
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for `qkv [T, 3, H, D]`."""
    q, k, v = unstack("qkv", qkv, ("T", "3", "H", "D"))
    rest = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, *rest)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Store `k` and `v` in the caches from `cache_seqlens` on, and attend over those. There is no autograd.

    The rotary embedding turns `q` and `k` from that position on. `num_splits=1` makes a sequence's bits
    independent of its batch.
    """
    queries = _flash_cached.queries_of(q, None)
    cache = check_cache(k_cache, v_cache, "block_table", block_table, cache_batch_idx, q, queries.batch)
    new = _flash_cached.new_tokens(k, v, None, cache, queries.batch)
    rotary = check_rotary(rotary_cos, rotary_sin, rotary_interleaved, None, k)
    scores = Scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return_softmax_lse = flag("return_softmax_lse", return_softmax_lse)
    out, lse = _flash_cached.step(
        queries, cache, new, cache_seqlens, cache_leftpad, rotary, scores, num_splits, return_softmax_lse
    )
    return out if lse is None else (out, plus_where_empty(lse))


def _seed_to_show(
    return_attn_probs: bool, dropout_p: float, q: Tensor, axes: tuple[str, ...]
) -> Tensor | None:
    """The seed of the call that follows, if its matrix of weights is asked for."""
    if not return_attn_probs or _rate(dropout_p) == 0:
        return None
    check_tensor("q", q, axes, FLOATS)
    return _flash_weights.next_seed(q)


def _rate(dropout_p: float) -> int:
    return check_dropout(number(dropout_p or 0))


def _with_probs(results: Results, weights: Tensor | None = None) -> Any:
    """Without dropout, the original's matrix of weights is empty too."""
    out, lse = results
    if lse is None:
        return out
    return out, plus_where_empty(lse), out.new_empty(0) if weights is None else weights


class _ForwardOnly(torch.autograd.Function):
    """Lets inference run with autograd on, as the original does, and no gradient go missing unseen."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *operands: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise UnsupportedError("keen_attn has no gradients through a paged cache (block_table)")
