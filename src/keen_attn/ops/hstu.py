"""HSTU attention: the public functions and their validation."""

import torch
from torch import Tensor

from keen_attn.masks import Intervals, Targets
from keen_attn.ops import hstu_dispatch as dispatch
from keen_attn.ops.arguments import (
    FLOATS,
    INTEGERS,
    check_flag,
    check_offset_pair,
    check_offsets,
    check_real,
    check_shaped,
    check_tensor,
)
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.flat_mask import Window, flatten_mask
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.operands import K_AXES, Q_AXES, V_AXES, check_heads, check_qkv
from keen_attn.ops.repeats import repeatable
from keen_attn.ops.scored_dispatch import must_repeat, to_learn
from keen_attn.ops.scoring import ScoreMod, compose
from keen_attn.options import HstuOptions
from keen_attn.runtime.streams import run_on

_OUT = ("Tq", "H", "Dv")
_CACHE, _BESIDE = ("pages", "2", "page_size", "Hk", "D"), ("Tq", "Hk", "D")
_PAGE_SIZES = (16, 32, 64, 128, 256)


@repeatable
def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    scaling_seqlen: float,
    alpha: float = 1,  # a float would turn symbolic, and checkpointed layers cannot share one
    causal: bool = False,
    window: Window | None = None,
    mask: Intervals | Targets | None = None,
    bias: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`(seen * silu(alpha * q k^T) / scaling_seqlen) v` over packed sequences, with autograd.

    Args:
        q: `[Tq, H, D]`.
        k: `[Tk, Hk, D]`, where `Hk` divides `H`.
        v: `[Tk, Hk, Dv]`.
        cu_seqlens_q: `[B + 1]` offsets; sequence `b` owns rows `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
            Rows outside every sequence get zeros.
        cu_seqlens_k: the same for `k` and `v`. Defaults to `cu_seqlens_q`.
        scaling_seqlen: the divisor. Use a constant, so that no user's result depends on the batch.
        alpha: multiplies the scores.
        causal: query `i` stands at key position `p = i + Lk - Lq`, and sees keys up to `p`.
        window: `(left, right)` keeps keys `p - left` to `p + right`. `None` or -1 is unbounded.
        mask: `Intervals`, which `causal` and `window` restrict further, or `Targets`, which goes alone.
        bias: is added to `alpha * q k^T`, as in `attention_packed`. -inf hides a key.
        score_mod: then changes each score before the SiLU, as in `attention`.
        deterministic: give the same bits of gradient on each run. No kernel does so for a bias or a captured
            tensor that needs a gradient.
        backend: `"cute"` for a GPU kernel, `"torch"` for plain PyTorch, `"auto"` for a kernel if one exists.

    Returns:
        `[Tq, H, Dv]`, of `q`'s dtype.
    """
    if any_autocast():
        q, k, v = autocast(q), autocast(k), autocast(v)
    check_qkv(q, k, v)
    options = _check_options(
        q, cu_seqlens_q, cu_seqlens_k, scaling_seqlen, alpha, causal, window, mask, deterministic, backend
    )
    if bias is None and score_mod is None:
        return dispatch.attention(q, k, v, options)
    tables, scoring = compose(q, k, cu_seqlens_q.shape[0] - 1, None, bias, score_mod)
    repeats = must_repeat(deterministic, to_learn(tables) != 0)
    return dispatch.scored(q, k, v, tables, options, scoring, repeats)


@repeatable
def hstu_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    scaling_seqlen: float,
    alpha: float = 1.0,
    causal: bool = False,
    window: Window | None = None,
    mask: Intervals | Targets | None = None,
    deterministic: bool = False,
    backend: Backend = "auto",
    out: Tensor | None = None,
    stream: torch.cuda.Stream | None = None,
) -> Tensor:
    """`hstu_attention` without autograd, `bias` or `score_mod`.

    Args:
        out: overwritten and returned. It may have any strides, but share no element with another argument.
        stream: allocate and launch on this stream. It waits for nothing: order it after the producers.
    """
    if stream is not None:
        return run_on(hstu_attention_forward, locals())
    if any_autocast() and out is None:
        q, k, v = autocast(q), autocast(k), autocast(v)
    out_shape = check_qkv(q, k, v)
    if out is not None:
        check_shaped("out", out, _OUT, out_shape, q)
    options = _check_options(
        q, cu_seqlens_q, cu_seqlens_k, scaling_seqlen, alpha, causal, window, mask, deterministic, backend
    )
    return dispatch.forward(q, k, v, options, out=out)


@repeatable
def hstu_attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    scaling_seqlen: float,
    alpha: float = 1.0,
    causal: bool = False,
    window: Window | None = None,
    mask: Intervals | Targets | None = None,
    deterministic: bool = False,
    backend: Backend = "auto",
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    stream: torch.cuda.Stream | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients `(dq, dk, dv)` of `hstu_attention`, given the gradient `dout` of its output.

    `dq`, `dk`, `dv` and `stream` work as `out` and `stream` do in `hstu_attention_forward`.
    """
    if stream is not None:
        return run_on(hstu_attention_backward, locals())
    if any_autocast() and dq is None and dk is None and dv is None:
        dout, q, k, v = autocast(dout), autocast(q), autocast(k), autocast(v)
    check_shaped("dout", dout, _OUT, check_qkv(q, k, v), q)
    for name, given, axes, like in (("dq", dq, Q_AXES, q), ("dk", dk, K_AXES, k), ("dv", dv, V_AXES, v)):
        if given is not None:
            check_shaped(name, given, axes, like.shape, like)
    options = _check_options(
        q, cu_seqlens_q, cu_seqlens_k, scaling_seqlen, alpha, causal, window, mask, deterministic, backend
    )
    return dispatch.backward(dout, q, k, v, options, dq=dq, dk=dk, dv=dv)


@repeatable
def hstu_attention_paged(
    q: Tensor,
    kv_cache: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    page_ids: Tensor,
    page_indptr: Tensor,
    *,
    scaling_seqlen: float,
    alpha: float = 1.0,
    causal: bool = False,
    window: Window | None = None,
    mask: Intervals | Targets | None = None,
    deterministic: bool = False,
    backend: Backend = "auto",
    k: Tensor | None = None,
    v: Tensor | None = None,
    out: Tensor | None = None,
    stream: torch.cuda.Stream | None = None,
) -> Tensor:
    """`hstu_attention_forward` with keys and values in a paged cache.

    Args:
        kv_cache: `[pages, 2, page_size, Hk, D]`, keys then values. `page_size` is 16, 32, 64, 128 or 256.
        cu_seqlens_k: `[B + 1]` offsets whose differences count each sequence's keys, cached or not.
        page_ids: key `j` of sequence `b` is in page `page_ids[page_indptr[b] + j // page_size]`.
        page_indptr: `[B + 1]` offsets into `page_ids`.
        k: `[Tq, Hk, D]`, packed like `q`. With it, `v` and a `Targets` mask, each sequence's last
            `num_targets` keys come from its last rows here, not from the cache.
        v: the values that go with `k`.
    """
    if stream is not None:
        return run_on(hstu_attention_paged, locals())
    if any_autocast() and out is None:
        q, kv_cache, k, v = autocast(q), autocast(kv_cache), autocast(k), autocast(v)
    rows, heads, head_dim = check_tensor("q", q, Q_AXES, FLOATS)
    device = q.device
    shape = check_tensor("kv_cache", kv_cache, _CACHE, (q.dtype,), device)
    _, halves, page_size, kv_heads, key_dim = shape
    if halves != 2 or page_size not in _PAGE_SIZES:
        raise ValueError(
            "kv_cache must have shape [pages, 2, page_size, Hk, D] with a page_size of 16, 32, 64, 128 or "
            f"256, got {list(shape)}"
        )
    check_heads("kv_cache", heads, head_dim, kv_heads, key_dim)
    if k is not None or v is not None:
        check_shaped("k", k, _BESIDE, (rows, kv_heads, head_dim), q)
        check_shaped("v", v, _BESIDE, (rows, kv_heads, head_dim), q)
        if not isinstance(mask, Targets):
            raise ValueError(f"k and v hold targets, so mask must be Targets, got {type(mask).__name__}")
    if out is not None:
        check_shaped("out", out, Q_AXES, (rows, heads, head_dim), q)
    options = _check_options(
        q, cu_seqlens_q, cu_seqlens_k, scaling_seqlen, alpha, causal, window, mask, deterministic, backend
    )
    check_tensor("page_ids", page_ids, ("entries",), INTEGERS, device)
    check_offsets("page_indptr", page_indptr, device, cu_seqlens_q.shape[0] - 1)
    return dispatch.paged(q, kv_cache, k, v, page_ids, page_indptr, options, out=out)


def _check_options(
    q: Tensor,
    cu_q: Tensor,
    cu_k: Tensor | None,
    scaling_seqlen: float,
    alpha: float,
    causal: bool,
    window: Window | None,
    mask: Intervals | Targets | None,
    deterministic: bool,
    backend: Backend,
) -> HstuOptions:
    """Check the arguments that all four functions share."""
    batch, cu_k = check_offset_pair(cu_q, cu_k, q.device)
    check_flag("deterministic", deterministic)
    check_backend(backend)
    flat = flatten_mask(causal, window, mask, q, batch)
    divisor = check_real("scaling_seqlen", scaling_seqlen, True)
    return HstuOptions(cu_q, cu_k, flat, float(check_real("alpha", alpha)), divisor, deterministic, backend)
