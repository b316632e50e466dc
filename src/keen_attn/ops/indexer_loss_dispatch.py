"""Running a validated call of the indexer's loss on a backend. `loss` does that."""

from typing import Annotated

import torch
from torch import Tensor

from keen_attn.eager import indexer_loss as eager
from keen_attn.kernels.launch import indexer_loss as kernels
from keen_attn.ops.backends import choose
from keen_attn.ops.differentiable import Differentiable
from keen_attn.ops.registrar import Operator
from keen_attn.options import LossOptions, Operand, Tensors, pick


def _forward(
    index_q: Annotated[Tensor, Operand("t..", learns=True)],
    index_k: Annotated[Tensor, Operand("..", learns=True)],
    weights: Annotated[Tensor, Operand("t.", learns=True)],
    q: Annotated[Tensor, Operand("t..")],
    kv: Annotated[Tensor, Operand("..")],
    ids: Annotated[Tensor, Operand("t.")],
    extra_lse: Annotated[Tensor | None, Operand("t.")],
    options: LossOptions,
    training: bool,
) -> tuple[Tensor, Tensor | None]:
    """The loss and its slopes."""
    losses = q.new_empty(q.shape[0], dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)
    return losses, losses.new_empty(ids.shape) if training else None


def _run_forward(tensors: Tensors, options: LossOptions, training: bool) -> None:
    q, index_q = pick(tensors, "q index_q")
    device = choose(options.backend, q, kernels.unsupported, q.dtype, index_q.shape[2], q.shape[2])
    return eager.forward(tensors, options) if device is None else kernels.forward(device, tensors, options)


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
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (index_q, index_k, weights))


def _run_backward(
    tensors: Tensors, head_dim: int, index_scale: float, deterministic: bool, backend: str
) -> None:
    """`head_dim` comes from the forward, so that both passes choose the same backend."""
    q = tensors["index_q"]
    device = choose(backend, q, kernels.unsupported, q.dtype, q.shape[2], head_dim)
    arguments = tensors, index_scale, deterministic or torch.are_deterministic_algorithms_enabled()
    return eager.backward(*arguments) if device is None else kernels.backward(device, *arguments)


loss = Differentiable(
    "the indexer's loss",
    Operator("dsa_indexer_loss_forward_v3", _run_forward, _forward, losses="t", slopes=None),
    Operator("dsa_indexer_loss_backward_v3", _run_backward, _backward, dq=None, dk=None, dweights=None),
    head_dim=lambda q, **_: q.shape[2],
)
