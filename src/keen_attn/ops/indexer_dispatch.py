"""Running a validated indexer call: on a backend, or as a PyTorch operator."""

from typing import Any

import torch
from torch import Tensor

from keen_attn.eager import indexer as eager
from keen_attn.kernels.launch import indexer as kernels
from keen_attn.ops.arguments import MOST_KEYS
from keen_attn.ops.backends import choose
from keen_attn.ops.modes import needs_operator
from keen_attn.ops.outputs import claim, deliver


def select(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    k_scale: Tensor | None,
    starts: Tensor,
    ends: Tensor,
    topk: int,
    backend: str,
    out: Tensor | None,
) -> Tensor:
    if needs_operator(q, k, weights, k_scale, starts, ends, out):
        with torch.no_grad():
            return deliver(_operator(q, k, weights, k_scale, starts, ends, topk, backend), out)
    if out is not None:
        inputs = {"q": q, "k": k, "weights": weights, "k_scale": k_scale, "starts": starts, "ends": ends}
        claim({"out": out}, inputs)
    return _run(q, k, weights, k_scale, starts, ends, topk, backend, out)


def _run(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    k_scale: Tensor | None,
    starts: Tensor,
    ends: Tensor,
    topk: int,
    backend: str,
    out: Tensor | None = None,
) -> Tensor:
    rows, heads, head_dim = q.shape
    # Checked on real tensors, where it puts no bound on a traced length.
    if k.shape[0] > MOST_KEYS:
        raise ValueError(f"k must have at most {MOST_KEYS} rows, since ids are int32, got {k.shape[0]}")
    device = choose(backend, q, kernels.unsupported, q.dtype, head_dim, heads, topk)
    if out is None:
        out = q.new_empty(rows, topk, dtype=torch.int32)
    if k_scale is not None and k_scale.dtype != torch.float32:
        k_scale = k_scale.float()
    if device is None:
        eager.select(q, k, weights, k_scale, starts, ends, out)
    else:
        if weights.dtype == torch.float64:
            weights = weights.float()
        kernels.select(device, q, k, weights, k_scale, starts, ends, out)
    return out


# Compiled graphs are cached on disk by operator name. Raise the version with any change to the schema or to
# the output's layout.
_operator = torch.library.custom_op(
    "keen_attn::dsa_topk_v1",
    _run,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor weights, Tensor? k_scale, Tensor starts, Tensor ends, SymInt topk, "
    "str backend) -> Tensor",
)


@_operator.register_fake
def _fake(q: Tensor, *others: Any) -> Tensor:
    *_, topk, _ = others
    return q.new_empty((q.shape[0], topk), dtype=torch.int32)
