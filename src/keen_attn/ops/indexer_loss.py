"""The losses that train the DSA indexer: the public functions and their validation."""

from torch import Tensor

from keen_attn.ops import indexer_loss_dispatch, warmup_loss_dispatch
from keen_attn.ops.arguments import FLOATS, INTEGERS, check_flag, check_real, check_shaped, check_tensor
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.modes import any_autocast, autocast, has_tangent
from keen_attn.ops.operands import check_heads, check_sparse
from keen_attn.ops.repeats import repeatable
from keen_attn.options import LossOptions


@repeatable
def dsa_indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    *,
    index_scale: float,
    attn_scale: float,
    extra_lse: Tensor | None = None,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """The KL divergence from the head-averaged attention to the softmax of the index scores, over `ids`.

    Gradients reach the first three arguments only.

    Args:
        index_q: `[Q, Hi, Di]`, of `q`'s dtype.
        index_k: `[K, Di]`, of `q`'s dtype.
        weights: `[Q, Hi]`. The score is `sum_h weights[t, h] * relu(index_q[t, h] . index_k[s])`.
        q: `[Q, H, D]`, as given to `sparse_mla`.
        kv: `[K, D]`.
        ids: `[Q, topk]`, in any order. One outside `[0, K)` is skipped, and a repeated one counts twice.
        index_scale: multiplies the index scores.
        attn_scale: multiplies the attention scores, as `scale` does in `sparse_mla`.
        extra_lse: `[Q, H]`, the log of the mass that each head gives to other keys or to a sink. It joins
            that head's denominator. The heads' weights on the ids are then summed, and normalised.
        deterministic: give the same bits of gradient on each run.
        backend: `"cute"` for a GPU kernel, `"torch"` for plain PyTorch, `"auto"` for a kernel if one exists.

    Returns:
        `[Q]` in nats, fp32, or fp64 for fp64 inputs. A row with no key has 0.
    """
    if any_autocast():
        index_q, index_k, q, kv = autocast(index_q), autocast(index_k), autocast(q), autocast(kv)
    check_sparse(q, kv, ids)
    _check_others(index_q, index_k, weights, q, kv, extra_lse)
    options = _options(index_scale, attn_scale, deterministic, backend)
    q, kv, extra = _constant(q), _constant(kv), None if extra_lse is None else _constant(extra_lse)
    return indexer_loss_dispatch.loss(index_q, index_k, weights, q, kv, ids, extra, options)


@repeatable
def dsa_warmup_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    k: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    index_scale: float,
    attn_scale: float,
    extra_lse: Tensor | None = None,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`dsa_indexer_loss` over every key in each query's range, with memory linear in length.

    Gradients reach the first three arguments only. Those not listed here are as in `dsa_indexer_loss`.

    Args:
        q: `[Q, H, D]`, the queries of dense attention.
        k: `[K, D]`, shared by all heads, or `[K, Hk, D]`, where each serves `H / Hk` heads in a row.
        starts: `[Q]`; query `t` sees keys `starts[t] <= s < ends[t]`. Ranges are clipped to `[0, K)`.
        ends: `[Q]`.

    Returns:
        `[Q]` in nats, fp32, or fp64 for fp64 inputs. A row with no key has 0.
    """
    if any_autocast():
        index_q, index_k, q, k = autocast(index_q), autocast(index_k), autocast(q), autocast(k)
    rows, heads, head_dim = check_tensor("q", q, ("Q", "H", "D"), FLOATS)
    if isinstance(k, Tensor) and k.ndim not in (2, 3):
        raise ValueError(f"k must have shape [K, D] or [K, Hk, D], got {list(k.shape)}")
    shared = getattr(k, "ndim", None) == 2
    shape = check_tensor("k", k, ("K", "D") if shared else ("K", "Hk", "D"), (q.dtype,), q.device)
    check_heads("k", heads, head_dim, 1 if shared else shape[1], shape[-1])
    check_shaped("starts", starts, ("Q",), (rows,), q, INTEGERS)
    check_shaped("ends", ends, ("Q",), (rows,), q, INTEGERS)
    _check_others(index_q, index_k, weights, q, k, extra_lse)
    options = _options(index_scale, attn_scale, deterministic, backend)
    q, k, extra = _constant(q), _constant(k), None if extra_lse is None else _constant(extra_lse)
    return warmup_loss_dispatch.loss(index_q, index_k, weights, q, k, starts, ends, extra, options)


def _check_others(
    index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, k: Tensor, extra_lse: Tensor | None
) -> None:
    """Against a `q` and a `k` that have been checked."""
    rows = q.shape[0]
    index_rows, heads, dim = check_tensor("index_q", index_q, ("Q", "Hi", "Di"), (q.dtype,), q.device)
    if index_rows != rows or heads < 1 or dim < 1:
        raise ValueError(
            f"index_q must have shape [Q, Hi, Di] with q's Q = {rows}, Hi >= 1 and Di >= 1, "
            f"got {list(index_q.shape)}"
        )
    check_shaped("index_k", index_k, ("K", "Di"), (k.shape[0], dim), q)
    check_shaped("weights", weights, ("Q", "Hi"), (rows, heads), q, FLOATS)
    if extra_lse is not None:
        check_shaped("extra_lse", extra_lse, ("Q", "H"), (rows, q.shape[1]), q, FLOATS)


def _options(index_scale: float, attn_scale: float, deterministic: bool, backend: Backend) -> LossOptions:
    scales = float(check_real("index_scale", index_scale)), float(check_real("attn_scale", attn_scale))
    check_flag("deterministic", deterministic)
    check_backend(backend)
    return LossOptions(*scales, deterministic, backend)


def _constant(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad or has_tangent(x) else x
