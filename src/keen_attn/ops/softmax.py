"""Softmax attention: the public functions and their validation."""

from typing import Literal

from torch import Tensor

from keen_attn.masks import FlatMask, Intervals, Targets
from keen_attn.ops import softmax_dispatch as dispatch
from keen_attn.ops.arguments import check_flag, check_offset_pair, check_real
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.flat_mask import NO_MASK, Window, flatten_mask, flatten_padded_mask
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.operands import check_padded_qkv, check_qkv
from keen_attn.ops.repeats import repeatable
from keen_attn.options import SoftmaxOptions

Precision = Literal["high", "highest"]


@repeatable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: Tensor | Intervals | Targets | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    precision: Precision = "high",
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`softmax(scale * q k^T) v` over the keys that each query sees, with autograd.

    Args:
        q: `[B, H, Sq, D]`.
        k: `[B, Hk, Sk, D]`, where `Hk` divides `H`.
        v: `[B, Hk, Sk, Dv]`.
        causal: query `i` stands at key position `p = i + Sk - Sq`, and sees keys up to `p`.
        window: `(left, right)` keeps keys `p - left` to `p + right`. `None` or -1 is unbounded.
        mask: a bool tensor that broadcasts to `[B, H, Sq, Sk]`, True where a key is seen, or `Intervals`.
            `causal` and `window` restrict either further. `Targets` goes alone.
        scale: multiplies the scores, and may have any sign. Defaults to `D ** -0.5`.
        softcap: replaces each scaled score by `softcap * tanh(score / softcap)`. It has no backward kernel.
        precision: of the gradients. The torch backend always gives `"highest"`.
        deterministic: give the same bits of gradient on each run.
        backend: `"cute"` for a GPU kernel, `"torch"` for plain PyTorch, `"auto"` for a kernel if one exists.

    Returns:
        `[B, H, Sq, Dv]`, with `q`'s dtype and order of dimensions in memory. A row that sees no key is zero.
    """
    if any_autocast():
        q, k, v = autocast(q), autocast(k), autocast(v)
    check_padded_qkv(q, k, v)
    flat, allowed = flatten_padded_mask(causal, window, mask, q, k)
    options = check_options(scale, precision, deterministic, backend, softcap, flat, allowed)
    return dispatch.attention(q, k, v, options)


@repeatable
def attention_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: Intervals | Targets | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    precision: Precision = "high",
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`attention` over packed sequences. It takes no boolean mask.

    Args:
        q: `[Tq, H, D]`.
        k: `[Tk, Hk, D]`, where `Hk` divides `H`.
        v: `[Tk, Hk, Dv]`.
        cu_seqlens_q: `[B + 1]` offsets; sequence `b` owns rows `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
            Rows outside every sequence get zeros.
        cu_seqlens_k: the same for `k` and `v`. Defaults to `cu_seqlens_q`.

    Returns:
        `[Tq, H, Dv]`, of `q`'s dtype.
    """
    if any_autocast():
        q, k, v = autocast(q), autocast(k), autocast(v)
    check_qkv(q, k, v)
    batch, cu_seqlens_k = check_offset_pair(cu_seqlens_q, cu_seqlens_k, q.device)
    flat = flatten_mask(causal, window, mask, q, batch)
    options = check_options(
        scale, precision, deterministic, backend, softcap, flat, None, cu_seqlens_q, cu_seqlens_k
    )
    return dispatch.attention(q, k, v, options)


def check_options(
    scale: float | None,
    precision: Precision,
    deterministic: bool,
    backend: Backend,
    softcap: float | None = None,
    mask: FlatMask = NO_MASK,
    allowed: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> SoftmaxOptions:
    """Check the options that are no tensors and no masks."""
    if precision not in ("high", "highest"):
        raise ValueError(f"precision must be 'high' or 'highest', got {precision!r}")
    check_flag("deterministic", deterministic)
    check_backend(backend)
    if scale is not None:
        scale = float(check_real("scale", scale))
    if softcap is not None:
        softcap = float(check_real("softcap", softcap, True))
        if not 2.0**-20 <= softcap <= 2.0**60:  # so that its ratio to a scale fits in fp32
            raise ValueError(f"softcap must be from 2 ** -20 to 2 ** 60, got {softcap}")
    centered = deterministic or precision == "highest"
    return SoftmaxOptions(cu_seqlens_q, cu_seqlens_k, allowed, mask, scale, centered, backend, softcap)
