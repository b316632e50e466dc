"""Refusing second derivatives, which autograd would otherwise take to be zero.

PyTorch's `once_differentiable` cuts the gradients off from the operands. A Hessian or a gradient penalty then
never meets its error, and silently lacks the term.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from keen_attn.errors import UnsupportedError
from keen_attn.ops.modes import has_tangent

_Backward = Callable[..., tuple[Tensor | None, ...]]

_TWICE = (
    "keen_attn cannot differentiate twice: its operators have first derivatives only. For softmax attention, "
    "call PyTorch's scaled_dot_product_attention under sdpa_kernel(SDPBackend.MATH)"
)


def first_order(differentiate: _Backward) -> _Backward:
    """Autograd's backward, out of `differentiate(ctx, saved_tensors, *gradients_of_outputs)`.

    The forward must save every operand that has a gradient.
    """

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # activation checkpointing allows only one look
        if has_tangent(*grads):
            raise UnsupportedError(_TWICE)
        if not torch.is_grad_enabled():
            return differentiate(ctx, saved, *grads)
        return _Final.apply(lambda: differentiate(ctx, saved, *grads), *saved, *grads)

    return backward


class _Final(torch.autograd.Function):
    """A node between gradients and all that they depend on, so that no second derivative gets round it."""

    @staticmethod
    def forward(ctx: Any, run: _Backward, *sources: Tensor | None) -> tuple[Tensor | None, ...]:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> NoReturn:
        raise UnsupportedError(_TWICE)


def guarded(function: Callable[..., Any], operands: list[Any]) -> Any:
    """`function(*operands)`, where steps of its backward cut `first_order`'s node off from the graph."""
    learning = [i for i, x in enumerate(operands) if isinstance(x, Tensor) and x.requires_grad]
    if not learning or not torch.is_grad_enabled():
        return function(*operands)
    incoming: list[Tensor] = []
    aliases = dict(zip(learning, _Entry.apply(incoming, *[operands[i] for i in learning]), strict=True))
    results = function(*[aliases.get(i, x) for i, x in enumerate(operands)])
    for result in results if isinstance(results, tuple) else (results,):
        if result.requires_grad:
            result.register_hook(lambda grad: incoming.append(grad) if torch.is_grad_enabled() else None)
    return results


class _Entry(torch.autograd.Function):
    """The identity. Its backward ties the gradients to the operands and to those in `incoming` once more."""

    @staticmethod
    def forward(ctx: Any, incoming: list[Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.incoming = incoming
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            values = tuple(x if x is None else x.detach() for x in grads)
            grads = _Final.apply(lambda: values, *ctx.saved_tensors, *ctx.incoming)
        return None, *grads
