"""Softmax attention over a paged cache: the public function and its validation."""

from typing import Any

import torch
from torch import Tensor

from keen_attn.ops import paged_dispatch as dispatch
from keen_attn.ops.arguments import (
    FLOATS,
    INTEGERS,
    check_flag,
    check_offsets,
    check_real,
    check_shaped,
    check_tensor,
)
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.flat_mask import Window, flatten_mask
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.operands import Q_AXES, check_heads
from keen_attn.ops.repeats import repeatable
from keen_attn.ops.scoring import ScoreMod, compose
from keen_attn.options import PagedOptions, Scoring, Tables

_E4M3 = torch.float8_e4m3fn
_AUTOCAST = torch.bfloat16, torch.float16, torch.float32


@repeatable
def attention_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    block_table: Tensor | None,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_mod: ScoreMod | None = None,
    sink: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> Any:
    """`attention_packed` without autograd, over a paged cache. One call may mix decoding and prefill.

    Args:
        q: `[Tq, H, D]`.
        k_cache: `[pages, P, Hk, D]`, of `q`'s dtype or e4m3. `P` is a power of two, and `Hk` divides `H`.
        v_cache: `[pages, P, Hk, Dv]`, of `k_cache`'s dtype. For dense MLA it is a view of `k_cache`.
        cu_seqlens_q: `[B + 1]` offsets of each request's queries. Rows outside every request get zeros.
        seqlens_k: `[B]` counts of keys, the new tokens included. The last query stands at the last key.
        block_table: `[B, n]`; key `j` of request `b` is in page `block_table[b, j // P]`. Unused entries may
            hold anything. With `None`, request `b` has page `b`, and `P` may be any size.
        score_mod: as in `attention_packed`, so `q_idx` counts from the request's first query in this call.
        k_scale: for an e4m3 cache, a positive number or fp32 `[Hk]`. A key is its code times its scale.
        v_scale: the same for values.
        deterministic: give a request the same bits on each run, whatever else is in its batch.
        out: overwritten and returned. It may have any strides, but share no element with another argument.

    Returns:
        `[Tq, H, Dv]`, of `q`'s dtype. With `return_lse`, also fp32 `[Tq, H]`, which does not count the sink.
    """
    if any_autocast() and out is None:
        q = _autocast_query(q, k_cache)
    rows, heads, value_dim = _check_operands(q, k_cache, v_cache)
    batch = check_offsets("cu_seqlens_q", cu_seqlens_q, q.device)
    check_shaped("seqlens_k", seqlens_k, ("B",), (batch,), q, INTEGERS)
    if block_table is not None:
        check_table("k_cache", k_cache, block_table, batch)
    elif k_cache.shape[0] < batch:
        raise ValueError(
            f"k_cache must have a page for each of the {batch} sequences when block_table is None, "
            f"got {k_cache.shape[0]}"
        )
    k_scales, k_factor = _split_scale("k_scale", k_scale, k_cache)
    v_scales, v_factor = _split_scale("v_scale", v_scale, k_cache)
    if sink is not None:
        check_shaped("sink", sink, ("H",), (heads,), q, FLOATS)
    if out is not None:
        check_shaped("out", out, ("Tq", "H", "Dv"), (rows, heads, value_dim), q)
    check_flag("return_lse", return_lse)
    check_flag("deterministic", deterministic)
    check_backend(backend)
    mask = flatten_mask(causal, window, None, q, batch)
    scale = None if scale is None else float(check_real("scale", scale))
    if softcap is None and score_mod is None:
        tables, scoring = Tables(), Scoring("", [], [], 0, [0, 0], [-1, -1])
    else:
        tables, scoring = compose(q, k_cache, batch, softcap, None, score_mod)
    operands = dispatch.Operands(
        q, k_cache, v_cache, cu_seqlens_q, seqlens_k, block_table, k_scales, v_scales, sink
    )
    options = PagedOptions(mask.left, mask.right, scale, k_factor, v_factor, deterministic, backend)
    operator = dispatch.attention_with_lse if return_lse else dispatch.attention
    return operator(operands, tables, options, scoring, out=out)


def check_table(name: str, cache: Tensor, block_table: Tensor, batch: int) -> None:
    """Check the shape of a table of that cache's pages."""
    shape, page_size = (
        check_tensor("block_table", block_table, ("B", "n"), INTEGERS, cache.device),
        cache.shape[1],
    )
    if shape[0] != batch:
        raise ValueError(f"block_table must have shape [B, n] with B = {batch}, got {list(shape)}")
    if page_size < 1 or page_size & (page_size - 1) != 0:
        raise ValueError(f"{name} must have a page size that is a power of two, got {page_size}")


def _autocast_query(q: Tensor, cache: Tensor) -> Tensor:
    """Casting a cache would copy all of it, so the queries take its dtype instead."""
    if isinstance(q, Tensor) and isinstance(cache, Tensor) and q.dtype in _AUTOCAST and not q.is_meta:
        if cache.dtype in _AUTOCAST and torch.is_autocast_enabled(q.device.type):
            return q.to(cache.dtype)
    return autocast(q)


def _check_operands(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> tuple[int, int, int]:
    """Return the output's shape."""
    rows, heads, head_dim = check_tensor("q", q, Q_AXES, FLOATS)
    keys = check_tensor("k_cache", k_cache, ("pages", "P", "Hk", "D"), (q.dtype, _E4M3), q.device)
    values = check_tensor("v_cache", v_cache, ("pages", "P", "Hk", "Dv"), (k_cache.dtype,), q.device)
    check_heads("k_cache", heads, head_dim, keys[2], keys[3])
    if values[:3] != keys[:3] or values[3] < 1:
        raise ValueError(
            f"v_cache must have shape [pages, P, Hk, Dv] with k_cache's first three sizes {list(keys[:3])}, "
            f"and Dv >= 1, got {list(values)}"
        )
    return rows, heads, values[3]


def _split_scale(name: str, scale: Tensor | float | None, cache: Tensor) -> tuple[Tensor | None, float]:
    """A scale as a tensor or None, and as a number or 1."""
    if scale is None:
        return None, 1.0
    if cache.dtype != _E4M3:
        raise ValueError(f"{name} needs caches of dtype {_E4M3}, got {cache.dtype}")
    if not isinstance(scale, Tensor):
        return None, float(check_real(name, scale, True))
    check_shaped(name, scale, ("Hk",), (cache.shape[2],), cache, (torch.float32,))
    return scale, 1.0
