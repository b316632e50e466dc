"""PyTorch's `scaled_dot_product_attention`: its arguments as a call of `attention`, or of PyTorch's own."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.errors import UnsupportedError, warn_once
from keen_attn.kernels.launch import softmax as kernels
from keen_attn.ops import context_parallel
from keen_attn.ops.backends import Backend, choose
from keen_attn.ops.causal_bias import aligns_last, is_causal_bias, pytorch_attention
from keen_attn.ops.modes import any_autocast, any_mode, autocast, is_exporting, transformed
from keen_attn.ops.repeats import repeatable
from keen_attn.ops.sdpa_arguments import as_number, check_operands, check_types
from keen_attn.ops.sdpa_order import enabled_kernels, in_pytorchs_order
from keen_attn.ops.sharded import is_sharded
from keen_attn.ops.softmax import Precision, attention, check_options


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: Precision = "high",
    backend: Backend = "auto",
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the gradients of `attention`.

    Under `backend="auto"`, PyTorch's own function takes nested tensors, fp32 on a GPU, DTensors with dropout
    or a float mask, and calls under `torch.func` transforms or `torch.jit.trace`. Inside PyTorch's
    `context_parallel`, it attends over the tokens of all ranks.

    Args:
        query: `[..., L, E]`. The leading dimensions of all three operands broadcast.
        key: `[..., S, E]`.
        value: `[..., S, Ev]`.
        attn_mask: broadcasts to `[..., L, S]`. A bool mask is True where a key is seen. One of any float
            dtype is added to the scores, and gets a gradient if it requires one. It may be a `CausalBias`.
        dropout_p: the share of weights to drop, as in `attention`. A seed drops other weights than PyTorch's.
        is_causal: query `i` sees keys up to `i`, whatever the lengths. A mask restricts that further.
        scale: multiplies the scores. Defaults to `E ** -0.5`.
        enable_gqa: dimension -3 holds heads, and those of `key` and `value` need only divide `query`'s.
        precision: as in `attention`.
        backend: as in `attention`.

    Returns:
        `[..., L, Ev]`.
    """
    if type(dropout_p) not in (float, int):
        dropout_p = as_number(dropout_p)
    check_types(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if context_parallel.active():
        local = partial(local_attention, precision=precision, backend=backend)
        return context_parallel.attention(local, precision, backend, *arguments)
    return local_attention(*arguments, precision, backend)


def local_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: Precision,
    backend: Backend,
) -> Tensor:
    """`scaled_dot_product_attention` of whole sequences, after `check_types`."""
    return _local_attention(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
        precision,
        backend,
        enabled_kernels(),
    )


@repeatable
def _local_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: Precision,
    backend: Backend,
    enabled: int,
) -> Tensor:
    scale = as_number(scale)
    if any_autocast():
        query, key, value = autocast(query), autocast(key), autocast(value)

    mask, lower_right = attn_mask, False
    if is_causal_bias(attn_mask):
        mask, lower_right = None, aligns_last(attn_mask, query, key, is_causal)
        if not lower_right:
            attn_mask, is_causal = None, True

    reasons = _left_to_pytorch(query, key, value, mask, dropout_p, backend)
    if reasons:
        check_options(scale, precision, False, backend)
        _permit_handover(reasons, query, value, backend)
    else:
        leading = check_operands(query, key, value, mask, enable_gqa)
        if query.shape[-1] != 0 and value.shape[-1] != 0 and (not leading or leading[-1] != 0):
            if query.is_cuda or not query.is_contiguous():
                query = in_pytorchs_order(query, key, value, mask, dropout_p, is_causal, enable_gqa, enabled)
            options = {"dropout_p": dropout_p, "scale": scale, "precision": precision, "backend": backend}
            return _attend(query, key, value, mask, is_causal, lower_right, leading, options)
        check_options(scale, precision, False, backend)  # no heads, or empty ones: nothing for a backend
    return pytorch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _left_to_pytorch(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float, backend: str
) -> list[str]:
    reasons = []
    additive = attn_mask is not None and attn_mask.dtype != torch.bool
    if query.is_nested or key.is_nested or value.is_nested:
        reasons.append("softmax attention takes no nested tensors")
    if backend == "auto" and query.is_cuda and query.dtype == torch.float32:
        reasons.append("softmax attention has no kernel for float32")
    if backend == "auto" and (dropout_p != 0 or additive) and is_sharded(query):
        reasons.append("softmax attention cannot shard dropout or an additive mask with DTensors")
    if backend == "auto" and transformed(query, key, value, query if attn_mask is None else attn_mask):
        reasons.append("softmax attention has no rules for torch.func or forward-mode differentiation")
    if backend == "auto" and torch.jit.is_tracing():
        reasons.append("torch.jit.trace cannot record softmax attention")
    return reasons


def _permit_handover(reasons: list[str], query: Tensor, value: Tensor, backend: str) -> None:
    if backend == "auto":
        if query.is_cuda and not is_compiling():  # a warning would break the graph
            warn_once("PyTorch's scaled_dot_product_attention", reasons)
        return
    if backend == "cute":  # raises, with the kernels' own reasons after these
        choose(backend, query, _unsupported, tuple(reasons), query.dtype, query.size(-1), value.size(-1))
    raise UnsupportedError(f"backend={backend!r} cannot run this call: " + "; ".join(reasons))


def _unsupported(target: str, reasons: tuple[str, ...], *facts: Any) -> list[str]:
    return [*reasons, *kernels.unsupported(target, *facts)]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    lower_right: bool,
    leading: list[int],
    options: dict[str, Any],
) -> Tensor:
    window, hidden = None, None
    if is_causal:  # `attention` aligns the last query with the last key, and PyTorch the first with the first
        rows, keys = q.shape[-2], k.shape[-2]
        if rows < keys:
            k, v, hidden = k[..., :rows, :], v[..., :rows, :], keys - rows
            mask = mask if mask is None or mask.ndim == 0 else mask[..., :rows]
        elif rows > keys:
            window, is_causal = (None, rows - keys), False

    *batch, heads = leading or [1]
    kv_heads = _heads(k) if _heads(k) == _heads(v) else heads
    q, k, v = _fold(q, batch, heads), _fold(k, batch, kv_heads), _fold(v, batch, kv_heads)
    bias = None
    if mask is not None:
        if len(batch) > 1 and mask.ndim > 3:
            mask = _fold_mask(unexpanded(mask), batch)
        if mask.dtype != torch.bool:
            bias, mask = unexpanded(mask), None
    out = attention(q, k, v, causal=is_causal or lower_right, window=window, mask=mask, bias=bias, **options)
    if hidden is not None and not is_compiling() and any_mode():
        _count_hidden(out, hidden, q.shape[3])
    return out if len(leading) == 2 else out.view(*leading, *out.shape[2:])


def _count_hidden(out: Tensor, keys: int, head_dim: int) -> None:
    """Have a `FlopCounterMode` count the keys that never reach the operator, since a mask changes no count.

    It counts a product on the meta device as any other.
    """
    rows, value_dim = math.prod(out.shape[:3]), out.shape[3]

    def multiply(width: int) -> None:
        torch.bmm(torch.empty(1, rows, width, device="meta"), torch.empty(1, width, keys, device="meta"))

    multiply(head_dim + value_dim)
    if out.requires_grad:
        out.register_hook(lambda _: multiply(3 * head_dim + 2 * value_dim))


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _fold(x: Tensor, batch: list[int], heads: int) -> Tensor:
    """`x` as `[B, heads, rows, size]`, where `B` counts the elements of `batch`."""
    own = _heads(x)
    if x.ndim == 4 and len(batch) == 1 and x.shape[0] == batch[0] and own == heads:
        return x
    if own != heads and own != 1:
        x = x.repeat_interleave(heads // own, -3)
    shape = heads, *x.shape[-2:]
    return x.expand(*batch, *shape).reshape(math.prod(batch), *shape)


def _fold_mask(mask: Tensor, batch: list[int]) -> Tensor:
    """One that the whole batch shares stays one, and so does its gradient."""
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(mask.shape[-3:])
    return _fold(mask, batch, mask.shape[-3])


def unexpanded(mask: Tensor) -> Tensor:
    """`mask` with size 1 where the caller expanded it, unless each of those elements needs its own gradient.

    An exported program would not notice a mask with other strides.
    """
    if (mask.requires_grad and torch.is_grad_enabled()) or is_exporting():
        return mask
    for axis in range(mask.ndim):
        if mask.stride(axis) == 0 and mask.shape[axis] > 1:
            mask = mask.narrow(axis, 0, 1)
    return mask
