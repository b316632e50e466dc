"""Running a validated sparse MLA call: on a backend, through autograd, or as a PyTorch operator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from keen_attn.eager import sparse as eager
from keen_attn.errors import UnsupportedError
from keen_attn.kernels import sparse as kernels
from keen_attn.ops.backends import choose
from keen_attn.ops.derivatives import first_order
from keen_attn.ops.modes import has_tangent, needs_operator


def attention(q: Tensor, kv: Tensor, ids: Tensor, sink: Tensor | None, *call: Any) -> tuple[Tensor, Tensor]:
    """The forward pass, with autograd. `call` holds scale, value_dim, deterministic and backend."""
    leaves = (q, kv) if sink is None else (q, kv, sink)
    if has_tangent(*leaves):
        raise UnsupportedError("sparse MLA has no forward-mode derivative")
    if needs_operator(q, kv, ids, sink):
        return _forward_op(q, kv, ids, sink, *call)
    if torch.is_grad_enabled() and any(x.requires_grad for x in leaves):
        return _Attention.apply(q, kv, ids, sink, *call)
    return _run_forward(q, kv, ids, sink, *call)


def _run_forward(
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    sink: Tensor | None,
    scale: float,
    value_dim: int,
    deterministic: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    device = choose(backend, q, kernels.unsupported, q.dtype, q.shape[2], value_dim)
    out, lse = _empty_results(q, value_dim)
    run = eager.forward if device is None else partial(kernels.forward, device)
    run(q, kv, ids, _widened(sink, q), out, lse, scale)
    return out, lse


def _run_backward(
    dout: Tensor,
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    sink: Tensor | None,
    out: Tensor,
    lse: Tensor,
    scale: float,
    deterministic: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    device = choose(backend, q, kernels.unsupported, q.dtype, q.shape[2], out.shape[2])
    dq, dkv, dsink = _empty_gradients(q, kv, sink)
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    gradients = dq, dkv, None if sink is None else dsink
    run = eager.backward if device is None else partial(kernels.backward, device)
    run(dout, q, kv, ids, _widened(sink, q), out, lse, *gradients, scale, deterministic)
    return dq, dkv, dsink


def _sink_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _widened(sink: Tensor | None, q: Tensor) -> Tensor | None:
    return None if sink is None else sink.to(_sink_dtype(q)).contiguous()


def _empty_results(q: Tensor, value_dim: int) -> tuple[Tensor, Tensor]:
    rows, heads, _ = q.shape
    return q.new_empty(rows, heads, value_dim), q.new_empty(rows, heads, dtype=torch.float32)


def _empty_gradients(q: Tensor, kv: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return None, so without a sink its gradient has no elements."""
    dsink = q.new_empty(0 if sink is None else q.shape[1], dtype=_sink_dtype(q))
    return q.new_empty(q.shape), kv.new_empty(kv.shape), dsink


# Compiled graphs are cached on disk by operator name. Raise the version with any change to a schema, to an
# output's layout or to what the forward saves.
_NAME = "keen_attn::sparse_mla_{}_v1"
_OPERANDS = "Tensor q, Tensor kv, Tensor ids, Tensor? sink"

_forward_op = torch.library.custom_op(
    _NAME.format("forward"),
    _run_forward,
    mutates_args=(),
    schema=f"({_OPERANDS}, float scale, SymInt value_dim, bool deterministic, str backend) "
    "-> (Tensor, Tensor)",
)
_backward_op = torch.library.custom_op(
    _NAME.format("backward"),
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor dout, {_OPERANDS}, Tensor out, Tensor lse, float scale, bool deterministic, "
    "str backend) -> (Tensor, Tensor, Tensor)",
)
_forward_op.register_fake(lambda q, kv, ids, sink, scale, value_dim, *_: _empty_results(q, value_dim))
_backward_op.register_fake(lambda dout, q, kv, ids, sink, *_: _empty_gradients(q, kv, sink))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, scale, _, deterministic, backend = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*operands, *output)
    ctx.constants = scale, deterministic, backend


@first_order
def _differentiate(ctx: Any, saved: Any, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, kv, ids, sink, out, lse = saved
    run = _backward_op if needs_operator(dout, *saved) else _run_backward
    dq, dkv, dsink = run(dout, q, kv, ids, sink, out, lse, *ctx.constants)
    return dq, dkv, None, None if sink is None else dsink.to(sink.dtype), None, None, None, None


_forward_op.register_autograd(_differentiate, setup_context=_save)


class _Attention(torch.autograd.Function):
    """The operator's autograd without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _run_forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_differentiate)  # type: ignore[assignment]
