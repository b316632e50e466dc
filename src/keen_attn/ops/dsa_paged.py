"""The DSA indexer and sparse MLA over FP8 caches: the public functions and their validation."""

import torch
from torch import Tensor

from keen_attn.ops import dsa_paged_dispatch as dispatch
from keen_attn.ops.arguments import (
    FLOATS,
    INTEGERS,
    check_flag,
    check_int,
    check_real,
    check_shaped,
    check_tensor,
)
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.fp8_cache import check_cache
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.operands import check_heads
from keen_attn.ops.paged import check_table
from keen_attn.ops.repeats import repeatable
from keen_attn.options import SparseOptions

VALUE_DIM = 512  # of both formats of sparse MLA's cache


@repeatable
def dsa_topk_paged(
    q: Tensor,
    k_cache: Tensor,
    weights: Tensor,
    seqlens_k: Tensor,
    block_table: Tensor,
    topk: int,
    *,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The slots of the keys that `dsa_topk` would choose from a paged FP8 cache.

    Args:
        q: e4m3 `[B, N, Hi, 128]`, for `N` queries of each request. Fold its scale into `weights`.
        k_cache: uint8 `[pages, P, 1, 132]`, where `P` is a power of two.
        weights: `[B, N, Hi]`, of any sign.
        seqlens_k: `[B, N]`; each query sees that many of its request's first keys.
        block_table: `[B, n]`, as in `attention_paged`.
        topk: how many keys to keep, at least 1.
        out: overwritten and returned. It may have any strides, but share no element with another argument.

    Returns:
        int32 `[B, N, topk]`: each key's `page * P + offset`, in ascending position, and then -1.
    """
    batch, rows, heads, head_dim = check_tensor("q", q, ("B", "N", "Hi", "D"), (torch.float8_e4m3fn,))
    _check_width(heads, head_dim, "k_cache", check_cache("k_cache", k_cache, (132,), q.device))
    check_shaped("weights", weights, ("B", "N", "Hi"), (batch, rows, heads), q, FLOATS)
    check_shaped("seqlens_k", seqlens_k, ("B", "N"), (batch, rows), q, INTEGERS)
    check_table("k_cache", k_cache, block_table, batch)
    topk = check_int("topk", topk, 1, cap=None)
    if out is not None:
        check_shaped("out", out, ("B", "N", "topk"), (batch, rows, topk), q, (torch.int32,))
    check_backend(backend)
    return dispatch.select(q, k_cache, weights, seqlens_k, block_table, topk, backend, out=out)


@repeatable
def sparse_mla_paged(
    q: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    *,
    scale: float,
    sink: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """`sparse_mla` without autograd, over a paged FP8 cache. Values are the keys' first 512 columns.

    Args:
        q: `[Q, H, D]`.
        kv_cache: uint8 `[pages, P, 1, bytes]`, with 656 bytes for a `D` of 576, or 584 for 512.
        slots: `[Q, topk]`, each `page * P + offset`. One outside the cache, such as -1, is skipped.
        extra_cache: another cache of that format, with its own `P`. One softmax covers both.
        extra_slots: `[Q, extra_topk]`, into `extra_cache`.
        deterministic: give a row the same bits on each run, whatever else is in its batch.

    Returns:
        `out`, `[Q, H, 512]` of `q`'s dtype, and `lse`, fp32 `[Q, H]`, as `sparse_mla` gives them.
    """
    if any_autocast():
        q = autocast(q)
    _, heads, head_dim = check_tensor("q", q, ("Q", "H", "D"), FLOATS)
    _check_width(heads, head_dim, "kv_cache", check_cache("kv_cache", kv_cache, (656, 584), q.device))
    _check_slots("slots", slots, q)
    if extra_cache is not None and extra_slots is not None:
        check_cache("extra_cache", extra_cache, (656 if head_dim == 576 else 584,), q.device)
        _check_slots("extra_slots", extra_slots, q)
    elif extra_cache is not None or extra_slots is not None:
        raise ValueError("extra_cache and extra_slots must come together, got only one of them")
    if sink is not None:
        check_shaped("sink", sink, ("H",), (heads,), q, FLOATS)
    check_flag("deterministic", deterministic)
    check_backend(backend)
    options = SparseOptions(float(check_real("scale", scale)), VALUE_DIM, deterministic, backend)
    # Naming an output tells the operator that it has no autograd.
    return dispatch.attention(q, kv_cache, slots, sink, extra_cache, extra_slots, options, out=None)


def _check_width(heads: int, head_dim: int, name: str, width: int) -> None:
    if head_dim != width:
        raise ValueError(f"q must have a head size of {width}, as the keys in {name} have, got {head_dim}")
    check_heads(name, heads, head_dim, 1, width)


def _check_slots(name: str, slots: Tensor, q: Tensor) -> None:
    if check_tensor(name, slots, ("Q", "topk"), INTEGERS, q.device)[0] != q.shape[0]:
        raise ValueError(
            f"{name} must have shape [Q, topk] with q's Q = {q.shape[0]}, got {list(slots.shape)}"
        )
