"""Running a validated sparse MLA call: on a backend, through autograd, or as a PyTorch operator."""

from typing import Any

import torch
from torch import Tensor

from keen_attn.eager import sparse as eager
from keen_attn.errors import UnsupportedError
from keen_attn.kernels.launch import sparse as kernels
from keen_attn.ops.backends import choose, may_run_kernel
from keen_attn.ops.derivatives import first_order
from keen_attn.ops.modes import has_tangent, needs_operator
from keen_attn.runtime.devices import Device


def attention(
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    sink: Tensor | None,
    scale: float,
    value_dim: int,
    deterministic: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The forward pass, with autograd."""
    leaves = (q, kv) if sink is None else (q, kv, sink)
    if has_tangent(*leaves):
        raise UnsupportedError("sparse MLA has no forward-mode derivative")
    training = torch.is_grad_enabled() and any(x.requires_grad for x in leaves)
    inputs = q, kv, ids, sink, scale, value_dim, deterministic, backend, training
    if needs_operator(q, kv, ids, sink):
        return _forward_op(*inputs)[:2]
    if training:
        return _Attention.apply(*inputs)
    return _run_forward(*inputs)[:2]


def _choose(backend: str, q: Tensor, ids: Tensor, value_dim: int, training: bool) -> Device | None:
    too_many_ids = training and kernels.has_too_many_ids(q.dtype, ids.shape[1])
    return choose(backend, q, kernels.unsupported, q.dtype, q.shape[2], value_dim, too_many_ids)


def _run_forward(
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    sink: Tensor | None,
    scale: float,
    value_dim: int,
    deterministic: bool,
    backend: str,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    device = _choose(backend, q, ids, value_dim, training)
    out, lse, saved = _empty_results(q, value_dim, backend, training)
    if device is None:
        eager.forward(q, kv, ids, _widened(sink, q), out, lse, scale)
    else:
        kernels.forward(device, q, kv, ids, _widened(sink, q), out, lse, saved if training else None, scale)
    return out, lse, saved


def _run_backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    sink: Tensor | None,
    out: Tensor,
    saved: Tensor,
    scale: float,
    deterministic: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    device = _choose(backend, q, ids, out.shape[2], True)
    dq, dkv, dsink = _empty_gradients(q, kv, sink)
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    inputs = dout, dlse, q, kv, ids, _widened(sink, q)
    others = dq, dkv, None if sink is None else dsink, scale, deterministic
    if device is None:
        eager.backward(*inputs, *others)
    else:
        kernels.backward(device, *inputs, out, saved, *others)
    return dq, dkv, dsink


def _sink_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _widened(sink: Tensor | None, q: Tensor) -> Tensor | None:
    return None if sink is None else sink.to(_sink_dtype(q)).contiguous()


def _empty_results(q: Tensor, value_dim: int, backend: str, training: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`out`, `lse`, and what a kernel saves for its backward."""
    rows, heads, _ = q.shape
    words = kernels.SAVED_WORDS if training and may_run_kernel(backend, q) else 0
    lse = q.new_empty(rows, heads, dtype=torch.float32)
    return q.new_empty(rows, heads, value_dim), lse, lse.new_empty(rows, heads, words)


def _empty_gradients(q: Tensor, kv: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return None, so without a sink its gradient has no elements."""
    dsink = q.new_empty(0 if sink is None else q.shape[1], dtype=_sink_dtype(q))
    return q.new_empty(q.shape), kv.new_empty(kv.shape), dsink


# Compiled graphs are cached on disk by operator name. Raise the version with any change to a schema, to an
# output's layout or to what the forward saves.
_NAME = "keen_attn::sparse_mla_{}_v2"
_OPERANDS = "Tensor q, Tensor kv, Tensor ids, Tensor? sink"

_forward_op = torch.library.custom_op(
    _NAME.format("forward"),
    _run_forward,
    mutates_args=(),
    schema=f"({_OPERANDS}, float scale, SymInt value_dim, bool deterministic, str backend, "
    "bool training) -> (Tensor, Tensor, Tensor)",
)
_backward_op = torch.library.custom_op(
    _NAME.format("backward"),
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor dout, Tensor? dlse, {_OPERANDS}, Tensor out, Tensor saved, float scale, "
    "bool deterministic, str backend) -> (Tensor, Tensor, Tensor)",
)
_forward_op.register_fake(
    lambda q, kv, ids, sink, scale, value_dim, _, *rest: _empty_results(q, value_dim, *rest)
)
_backward_op.register_fake(lambda dout, dlse, q, kv, ids, sink, *_: _empty_gradients(q, kv, sink))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *operands, scale, _, deterministic, backend, ctx.training = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*operands, output[0], output[2])
    ctx.constants = scale, deterministic, backend


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[2])
    _save(ctx, inputs, output)


@first_order
def _differentiate(
    ctx: Any, tensors: Any, dout: Tensor | None, dlse: Tensor | None, dsaved: None = None
) -> tuple[Tensor | None, ...]:
    (q, kv, ids, sink, out, saved), (scale, deterministic, backend) = tensors, ctx.constants
    if not ctx.training:  # traced without gradients and run with them, as an exported program may be
        out, _, saved = _forward_op(q, kv, ids, sink, scale, out.shape[2], deterministic, backend, True)
    dout = torch.zeros_like(out) if dout is None else dout
    run = _backward_op if needs_operator(dout, dlse, *tensors) else _run_backward
    dq, dkv, dsink = run(dout, dlse, q, kv, ids, sink, out, saved, scale, deterministic, backend)
    return dq, dkv, None, None if sink is None else dsink.to(sink.dtype), None, None, None, None, None


_forward_op.register_autograd(_differentiate, setup_context=_save_for_operator)


class _Attention(torch.autograd.Function):
    """The operator's autograd without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _run_forward(*inputs)
        _save(ctx, inputs, output)
        return output[:2]

    backward = staticmethod(_differentiate)  # type: ignore[assignment]
