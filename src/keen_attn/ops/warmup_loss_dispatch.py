"""Running a validated call of the indexer's warm-up loss on a backend. `loss` does that."""

from typing import Annotated

import torch
from torch import Tensor

from keen_attn.eager import warmup_loss as eager
from keen_attn.kernels.launch import warmup_loss as kernels
from keen_attn.ops.backends import choose
from keen_attn.ops.differentiable import Differentiable
from keen_attn.ops.registrar import Operator
from keen_attn.options import LossOptions, Operand, Tensors, pick


def _run(tensors: Tensors, options: LossOptions, training: bool = True) -> None:
    q, index_q = pick(tensors, "q index_q")
    device = choose(options.backend, q, kernels.unsupported, q.dtype, index_q.shape[2], q.shape[2])
    if device is None:
        return (eager.backward if "dq" in tensors else eager.forward)(tensors, options)
    return (kernels.backward if "dq" in tensors else kernels.forward)(device, tensors, options)


def _forward(
    index_q: Annotated[Tensor, Operand("t..", learns=True)],
    index_k: Annotated[Tensor, Operand("..", learns=True)],
    weights: Annotated[Tensor, Operand("t.", learns=True)],
    q: Annotated[Tensor, Operand("t..")],
    k: Annotated[Tensor, Operand("..")],
    starts: Annotated[Tensor, Operand("t")],
    ends: Annotated[Tensor, Operand("t")],
    extra_lse: Annotated[Tensor | None, Operand("t.")],
    options: LossOptions,
    training: bool,
) -> tuple[Tensor, Tensor | None]:
    """The loss, and what normalises each softmax, in the backend's own units."""
    rows, heads, _ = q.shape
    losses = q.new_empty(rows, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)
    return losses, losses.new_empty(rows, 2, heads + 1) if training else None


def _backward(
    dloss: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    k: Tensor,
    starts: Tensor,
    ends: Tensor,
    norms: Tensor,
    options: LossOptions,
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (index_q, index_k, weights))


loss = Differentiable(
    "the indexer's warm-up loss",
    Operator("dsa_warmup_loss_forward_v1", _run, _forward, losses="t", norms=None),
    Operator("dsa_warmup_loss_backward_v1", _run, _backward, dq=None, dk=None, dweights=None),
)
