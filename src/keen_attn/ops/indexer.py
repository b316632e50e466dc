"""The DSA indexer: the public function and its validation."""

import torch
from torch import Tensor

from keen_attn.ops import indexer_dispatch as dispatch
from keen_attn.ops import sharded
from keen_attn.ops.arguments import FLOATS, INTEGERS, check_int, check_shaped, check_tensor
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.operands import check_heads
from keen_attn.ops.repeats import repeatable
from keen_attn.runtime.streams import run_on

_OPERANDS = (*FLOATS, torch.float8_e4m3fn)


@repeatable
def dsa_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    topk: int,
    *,
    k_scale: Tensor | None = None,
    out: Tensor | None = None,
    stream: torch.cuda.Stream | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The `topk` best keys of each query, by the score `sum_h weights[t, h] * relu(q[t, h] . k[s])`.

    The set is exact for the scores as computed. Ties go to the lowest id, -0 equals 0, and NaN ranks last.

    Args:
        q: `[Q, Hi, D]`.
        k: `[K, D]`, of `q`'s dtype.
        weights: `[Q, Hi]`, of any sign. With e4m3 inputs, fold the scale of `q` into them.
        starts: `[Q]`; query `t` sees keys `starts[t] <= s < ends[t]`. Ranges are clipped to `[0, K)`.
        ends: `[Q]`.
        topk: how many keys to keep, at least 1.
        k_scale: `[K]`, for e4m3 inputs only. It multiplies each key's scores.
        out: overwritten and returned. It may have any strides, but share no element with another argument.
        stream: allocate and launch on this stream. It waits for nothing: order it after the producers.
        backend: `"cute"` for a GPU kernel, `"torch"` for plain PyTorch, `"auto"` for a kernel if one exists.

    Returns:
        int32 `[Q, topk]`: rows of `k` in ascending order, then -1 where a range has fewer than `topk` keys.
    """
    if stream is not None:
        return run_on(dsa_topk, locals())
    if any_autocast():
        q, k = autocast(q), autocast(k)
    rows, heads, head_dim = check_tensor("q", q, ("Q", "Hi", "D"), _OPERANDS)
    keys, key_dim = check_tensor("k", k, ("K", "D"), (q.dtype,), q.device)
    check_heads("k", heads, head_dim, 1, key_dim)
    check_shaped("weights", weights, ("Q", "Hi"), (rows, heads), q, FLOATS)
    check_shaped("starts", starts, ("Q",), (rows,), q, INTEGERS)
    check_shaped("ends", ends, ("Q",), (rows,), q, INTEGERS)
    topk = check_int("topk", topk, 1, cap=None)
    if k_scale is not None:
        if q.dtype != torch.float8_e4m3fn:
            raise ValueError(f"k_scale needs q and k of dtype torch.float8_e4m3fn, got {q.dtype}")
        check_shaped("k_scale", k_scale, ("K",), (keys,), q, FLOATS)
    if out is not None:
        check_shaped("out", out, ("Q", "topk"), (rows, topk), q, (torch.int32,))
    check_backend(backend)
    arguments = q, k, weights, k_scale, starts, ends, topk, backend
    if sharded.is_sharded(q, k, weights):
        if out is not None:
            raise ValueError("out must be None when the operands are DTensors, got a tensor")
        return dispatch.select.on_shards(dispatch.select, arguments)
    return dispatch.select(*arguments, out=out)
