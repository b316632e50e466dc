"""Running a validated call of the indexer's loss on a backend. `loss` does that."""

from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor

from keen_attn.eager import indexer_loss as eager
from keen_attn.kernels.launch import indexer_loss as kernels
from keen_attn.kernels.launch.arguments import Tensors
from keen_attn.ops.backends import choose
from keen_attn.ops.registrar import Differentiable, Operator
from keen_attn.options import LossOptions, Operand


def _forward(
    index_q: Annotated[Tensor, Operand("t..", learns=True)],
    index_k: Annotated[Tensor, Operand("..", learns=True)],
    weights: Annotated[Tensor, Operand("t.", learns=True)],
    q: Annotated[Tensor, Operand("t..")],
    kv: Annotated[Tensor, Operand("..")],
    ids: Annotated[Tensor, Operand("t.")],
    options: LossOptions,
    training: bool,
    *,
    tensors: Tensors,
) -> None:
    device = choose(options.backend, q, kernels.unsupported, q.dtype, index_q.shape[2], q.shape[2])
    operands = index_q, index_k, weights, q, kv, ids
    results = tensors["losses"], tensors.get("slopes")
    run = eager.forward if device is None else partial(kernels.forward, device)
    run(*operands, *results, options.index_scale, options.attn_scale)


def _backward(
    dloss: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    ids: Tensor,
    slopes: Tensor,
    head_dim: int,
    index_scale: float,
    deterministic: bool,
    backend: str,
    *,
    tensors: Tensors,
) -> None:
    """`head_dim` is the attention's, so that both passes choose a backend from the same facts."""
    device = choose(backend, index_q, kernels.unsupported, index_q.dtype, index_q.shape[2], head_dim)
    gradients = tensors["dq"], tensors["dk"], tensors["dweights"]
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    run = eager.backward if device is None else partial(kernels.backward, device)
    run(dloss, index_q, index_k, weights, ids, slopes, *gradients, index_scale, deterministic)


def _empty_results(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    _: Any,
    training: bool,
) -> tuple[Tensor, Tensor | None]:
    """The loss and its slopes."""
    losses = q.new_empty(q.shape[0], dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)
    return losses, losses.new_empty(ids.shape) if training else None


def _empty_gradients(
    dloss: Tensor, index_q: Tensor, index_k: Tensor, weights: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dindex_q, dindex_k, dweights = (x.new_empty(x.shape) for x in (index_q, index_k, weights))
    return dindex_q, dindex_k, dweights


loss = Differentiable(
    "the indexer's loss",
    Operator("dsa_indexer_loss_forward_v1", _forward, _empty_results, losses="t", slopes=None),
    Operator("dsa_indexer_loss_backward_v1", _backward, _empty_gradients, dq=None, dk=None, dweights=None),
    head_dim=lambda q, **_: q.shape[2],
)
