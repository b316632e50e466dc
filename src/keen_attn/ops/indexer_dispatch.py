"""Running a validated indexer call on a backend. `select` does that."""

from typing import Annotated

import torch
from torch import Tensor

from keen_attn.eager import indexer as eager
from keen_attn.kernels.launch import indexer as kernels
from keen_attn.ops.arguments import MOST_KEYS
from keen_attn.ops.backends import choose
from keen_attn.ops.registrar import Operator
from keen_attn.options import Operand, Tensors, pick


def _select(
    q: Annotated[Tensor, Operand("t..")],
    k: Annotated[Tensor, Operand("..")],
    weights: Annotated[Tensor, Operand("t.")],
    k_scale: Annotated[Tensor | None, Operand(".")],
    starts: Annotated[Tensor, Operand("t")],
    ends: Annotated[Tensor, Operand("t")],
    topk: int,
    backend: str,
) -> Tensor:
    return q.new_empty((q.shape[0], topk), dtype=torch.int32)


def _run(tensors: Tensors, topk: int, backend: str) -> None:
    q, k, weights, k_scale, starts, ends, out = pick(tensors, "q k weights k_scale starts ends out")
    # Checked on real tensors, where it puts no bound on a traced length.
    if k.shape[0] > MOST_KEYS:
        raise ValueError(f"k must have at most {MOST_KEYS} rows, since ids are int32, got {k.shape[0]}")
    device = choose(backend, q, kernels.unsupported, q.dtype, q.shape[2], q.shape[1], topk)
    if k_scale is not None and k_scale.dtype != torch.float32:
        k_scale = k_scale.float()
    if device is None:
        eager.select(q, k, weights, k_scale, starts, ends, out)
    else:
        if weights.dtype == torch.float64:
            weights = weights.float()
        kernels.select(device, q, k, weights, k_scale, starts, ends, out)


select = Operator("dsa_topk_v1", _run, _select, out="t.")
