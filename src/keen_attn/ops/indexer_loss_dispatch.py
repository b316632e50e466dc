"""Running a validated call of the indexer's loss: on a backend, through autograd, or as an operator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from keen_attn.eager import indexer_loss as eager
from keen_attn.errors import UnsupportedError
from keen_attn.kernels.launch import indexer_loss as kernels
from keen_attn.ops.backends import choose
from keen_attn.ops.derivatives import first_order
from keen_attn.ops.modes import has_tangent, needs_operator

Call = tuple[float, float, bool, str]  # index_scale, attn_scale, deterministic, backend


def loss(
    index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, kv: Tensor, ids: Tensor, call: Call
) -> Tensor:
    """The forward pass, with autograd. `q` and `kv` are detached."""
    if has_tangent(index_q, index_k, weights):
        raise UnsupportedError("the indexer's loss has no forward-mode derivative")
    wanted = index_q.requires_grad or index_k.requires_grad or weights.requires_grad
    training = wanted and torch.is_grad_enabled()
    operands = index_q, index_k, weights, q, kv, ids
    if needs_operator(*operands):
        return _forward_op(*operands, *call, training)[0]
    if training:
        return _Loss.apply(*operands, *call, True)
    return _run_forward(*operands, *call, False)[0]


def _run_forward(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    index_scale: float,
    attn_scale: float,
    deterministic: bool,
    backend: str,
    training: bool,
) -> tuple[Tensor, Tensor]:
    device = choose(backend, q, kernels.unsupported, q.dtype, index_q.shape[2], q.shape[2])
    losses, slopes = _empty_results(q, ids, training)
    results = losses, slopes if training else None
    run = eager.forward if device is None else partial(kernels.forward, device)
    run(index_q, index_k, weights, q, kv, ids, *results, index_scale, attn_scale)
    return losses, slopes


def _run_backward(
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
) -> tuple[Tensor, Tensor, Tensor]:
    """`head_dim` is the attention's, so that both passes choose a backend from the same facts."""
    device = choose(backend, index_q, kernels.unsupported, index_q.dtype, index_q.shape[2], head_dim)
    gradients = _empty_gradients(index_q, index_k, weights)
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    run = eager.backward if device is None else partial(kernels.backward, device)
    run(dloss, index_q, index_k, weights, ids, slopes, *gradients, index_scale, deterministic)
    return gradients


def _empty_results(q: Tensor, ids: Tensor, training: bool) -> tuple[Tensor, Tensor]:
    """The loss and its slopes. An operator cannot return None, so without `training` there are 0 slopes."""
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return q.new_empty(q.shape[0], dtype=dtype), q.new_empty(ids.shape if training else (0,), dtype=dtype)


def _empty_gradients(index_q: Tensor, index_k: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dindex_q, dindex_k, dweights = (x.new_empty(x.shape) for x in (index_q, index_k, weights))
    return dindex_q, dindex_k, dweights


# Compiled graphs are cached on disk by operator name. Raise the version with any change to a schema, to an
# output's layout or to what the forward saves.
_NAME = "keen_attn::dsa_indexer_loss_{}_v1"
_INDEXER = "Tensor index_q, Tensor index_k, Tensor weights"

_forward_op = torch.library.custom_op(
    _NAME.format("forward"),
    _run_forward,
    mutates_args=(),
    schema=f"({_INDEXER}, Tensor q, Tensor kv, Tensor ids, float index_scale, float attn_scale, "
    "bool deterministic, str backend, bool training) -> (Tensor, Tensor)",
)
_backward_op = torch.library.custom_op(
    _NAME.format("backward"),
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor dloss, {_INDEXER}, Tensor ids, Tensor slopes, SymInt head_dim, float index_scale, "
    "bool deterministic, str backend) -> (Tensor, Tensor, Tensor)",
)
_forward_op.register_fake(
    lambda index_q, index_k, weights, q, kv, ids, *others: _empty_results(q, ids, others[-1])
)
_backward_op.register_fake(lambda dloss, *others: _empty_gradients(*others[:3]))


def _save(ctx: Any, inputs: tuple[Any, ...], slopes: Tensor) -> None:
    index_q, index_k, weights, q, kv, ids, *ctx.call, ctx.training = inputs
    ctx.head_dim = q.shape[2]
    ctx.save_for_backward(index_q, index_k, weights, ids, *((slopes,) if ctx.training else (q, kv)))


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient as large as the slopes
    _save(ctx, inputs, output[1])


@first_order
def _differentiate(
    ctx: Any, saved: Any, dloss: Tensor | None, dslopes: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    if dloss is None:
        return (None,) * len(ctx.needs_input_grad)
    index_q, index_k, weights, ids, *others = saved
    indexer = index_q, index_k, weights
    # Traced without gradients and run with them, as an exported program may be, the forward kept no slopes.
    slopes = others[0] if ctx.training else _forward_op(*indexer, *others, ids, *ctx.call, True)[1]
    index_scale, _, deterministic, backend = ctx.call
    run = _backward_op if needs_operator(dloss, *saved) else _run_backward
    gradients = run(dloss, *indexer, ids, slopes, ctx.head_dim, index_scale, deterministic, backend)
    return gradients + (None,) * (len(ctx.needs_input_grad) - 3)


_forward_op.register_autograd(_differentiate, setup_context=_save_for_operator)


class _Loss(torch.autograd.Function):
    """The operator's autograd without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        losses, slopes = _run_forward(*inputs)
        _save(ctx, inputs, slopes)
        return losses

    backward = staticmethod(_differentiate)  # type: ignore[assignment]
