"""Softmax attention in plain PyTorch, a strip of whole rows at a time, so memory stays linear in length.

Operands are `[T, H, D]` with offsets, or `[B, H, S, D]` without. Within a group they are laid out as in
`eager.hstu`. With whole rows at hand, the backward needs neither `out` nor `stats`, and is always centered.
"""

import math
from typing import Any

import torch
from torch import Tensor

from keen_attn.eager.packing import cut
from keen_attn.eager.precision import accumulating
from keen_attn.eager.strips import Strip, plan
from keen_attn.options import SoftmaxOptions, Tensors, pick


def forward(tensors: Tensors, options: SoftmaxOptions) -> None:
    (q, k, v, out), stats = rows_first(tensors, "q k v out"), tensors.get("stats")
    with accumulating(q) as dtype:
        score_dtype, kv_heads = dtype_of_scores(q, dtype), k.shape[-2]
        out.zero_()
        if stats is not None:
            stats.zero_()  # an operator's outputs must not vary between runs
        for (_, queries, keys), strips in _plan(q, k, options):
            group_q = queries.gather_heads(q, kv_heads, dtype)
            group_k, group_v = (keys.gather_heads(x, kv_heads, dtype) for x in (k, v))
            group_out = group_q.new_zeros(*group_q.shape[:4], v.shape[-1])
            for strip in strips:
                weights, total = _weights(group_q, strip.take(group_k), strip, options, score_dtype)
                cut(group_out, strip.queries).copy_((weights @ strip.take(group_v)).div_(total))
            queries.scatter_heads(group_out, out)


def backward(tensors: Tensors, options: SoftmaxOptions) -> None:
    dout, q, k, v, dq, dk, dv = rows_first(tensors, "dout q k v dq dk dv")
    scale = options.scale_for(q.shape[-1])
    with accumulating(q) as dtype:
        score_dtype, kv_heads = dtype_of_scores(q, dtype), k.shape[-2]
        for grad in (dq, dk, dv):
            grad.zero_()
        for (_, queries, keys), strips in _plan(q, k, options):
            group_q, group_dout = (queries.gather_heads(x, kv_heads, dtype) for x in (q, dout))
            group_k, group_v = (keys.gather_heads(x, kv_heads, dtype) for x in (k, v))
            group_dq, group_dk, group_dv = map(torch.zeros_like, (group_q, group_k, group_v))
            for strip in strips:
                strip_k, strip_dout = strip.take(group_k), cut(group_dout, strip.queries)
                weights, total = _weights(group_q, strip_k, strip, options, score_dtype)
                weights.div_(total)
                dscores = _dscores(weights, strip_dout, strip.take(group_v))
                strip.add(group_dv, weights.mT @ strip_dout)
                strip.add(group_dk, dscores.mT @ cut(group_q, strip.queries))
                cut(group_dq, strip.queries).copy_(dscores @ strip_k)
            queries.scatter_heads(group_dq.mul_(scale), dq)
            keys.scatter_heads(group_dk.mul_(scale), dk)
            keys.scatter_heads(group_dv, dv)


def rows_first(tensors: Tensors, names: str) -> Any:
    return (x if x.ndim == 3 else x.transpose(1, 2) for x in pick(tensors, names))


def _plan(q: Tensor, k: Tensor, options: SoftmaxOptions) -> Any:
    return plan(q, k, options.cu_seqlens_q, options.cu_seqlens_k, options.mask, options.allowed)


def dtype_of_scores(q: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What scores have in place of `dtype` until they lose their maximum."""
    # Summed in fp32, logits of 10,000 put more error in a gradient than rounding it to fp16 does.
    return torch.float64 if q.dtype == torch.float16 and not q.is_mps else dtype


def _weights(
    group_q: Tensor, k: Tensor, strip: Strip, options: SoftmaxOptions, score_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A strip's weights, 1 at each row's top key, and their sums.

    A row that sees no key has zeros and a sum of 1.
    """
    # Scaling rounds, so large scores lose their maximum first. Only the sign, which is exact, comes before.
    q, scale = cut(group_q, strip.queries).to(score_dtype), options.scale_for(k.shape[-1])
    scores = (-q if scale < 0 else q) @ k.to(score_dtype).mT
    for columns, hidden in strip.hidden:
        scores.unflatten(2, (-1, group_q.shape[3]))[..., columns].masked_fill_(hidden, -math.inf)
    limits = torch.finfo(k.dtype)
    scores = scores.sub_(scores.amax(3, keepdim=True).clamp_(min=limits.min)).to(k.dtype)
    # A factor of 0 or infinity would make NaN of a hidden score or of the top one.
    weights = scores.mul_(min(max(abs(scale), limits.tiny), limits.max)).exp_()
    return weights, weights.sum(3, keepdim=True).clamp_(min=1)


def _dscores(weights: Tensor, dout: Tensor, v: Tensor) -> Tensor:
    """`P * (dP - sum(P * dP))`, with `dP` measured from its value at each row's top key.

    That key then adds exactly nothing to the sum, so what the other keys add survives, however small.
    """
    rise = dout @ v.mT
    rise.sub_(rise.gather(3, weights.max(3, keepdim=True).indices)).mul_(weights)
    return rise.addcmul_(weights, rise.sum(3, keepdim=True), value=-1)
