"""Running a validated sparse MLA call on a backend. `attention` does that."""

from typing import Annotated, Any

import torch
from torch import Tensor

from keen_attn.eager import sparse as eager
from keen_attn.kernels.launch import sparse as kernels
from keen_attn.kernels.launch.arguments import Tensors
from keen_attn.ops.backends import choose, may_run_kernel
from keen_attn.ops.registrar import Differentiable, Operator
from keen_attn.options import Operand, SparseOptions
from keen_attn.runtime.devices import Device


def _choose(q: Tensor, ids: Tensor, options: SparseOptions, training: bool) -> Device | None:
    too_many_ids = training and kernels.has_too_many_ids(q.dtype, ids.shape[1])
    return choose(
        options.backend, q, kernels.unsupported, q.dtype, q.shape[2], options.value_dim, too_many_ids
    )


def _forward(
    q: Annotated[Tensor, Operand("th.", learns=True)],
    kv: Annotated[Tensor, Operand("..", learns=True)],
    ids: Annotated[Tensor, Operand("t.")],
    sink: Annotated[Tensor | None, Operand("h", learns=True)],
    options: SparseOptions,
    training: bool,
    *,
    tensors: Tensors,
) -> None:
    device = _choose(q, ids, options, training)
    out, lse, saved = tensors["out"], tensors["lse"], tensors.get("saved")
    if device is None:
        eager.forward(q, kv, ids, _widened(sink, q), out, lse, options.scale)
    else:
        kernels.forward(device, q, kv, ids, _widened(sink, q), out, lse, saved, options.scale)


def _backward(
    dout: Tensor | None,
    dlse: Tensor | None,
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    sink: Tensor | None,
    out: Tensor,
    saved: Tensor | None,
    options: SparseOptions,
    *,
    tensors: Tensors,
) -> None:
    device, wide_sink = _choose(q, ids, options, True), _widened(sink, q)
    dsink = None if wide_sink is None else torch.empty_like(wide_sink)
    deterministic = options.deterministic or torch.are_deterministic_algorithms_enabled()
    inputs = torch.zeros_like(out) if dout is None else dout, dlse, q, kv, ids, wide_sink
    others = tensors["dq"], tensors["dkv"], dsink, options.scale, deterministic
    if device is None:
        eager.backward(*inputs, *others)
    else:
        assert saved is not None
        kernels.backward(device, *inputs, out, saved, *others)
    if dsink is not None:
        tensors["dsink"].copy_(dsink)


def _widened(sink: Tensor | None, q: Tensor) -> Tensor | None:
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return None if sink is None else sink.to(dtype).contiguous()


def _empty_results(
    q: Tensor, kv: Tensor, ids: Tensor, sink: Tensor | None, options: SparseOptions, training: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`out`, `lse`, and what a kernel saves for its backward."""
    rows, heads, _ = q.shape
    out, lse = q.new_empty(rows, heads, options.value_dim), q.new_empty(rows, heads, dtype=torch.float32)
    saves = training and may_run_kernel(options.backend, q)
    return out, lse, lse.new_empty(rows, heads, kernels.SAVED_WORDS) if saves else None


def _empty_gradients(
    dout: Any, dlse: Any, q: Tensor, kv: Tensor, ids: Tensor, sink: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    return q.new_empty(q.shape), kv.new_empty(kv.shape), None if sink is None else sink.new_empty(sink.shape)


attention = Differentiable(
    "sparse MLA",
    Operator("sparse_mla_forward_v2", _forward, _empty_results, out="th.", lse="th", saved=None),
    Operator("sparse_mla_backward_v2", _backward, _empty_gradients, dq=None, dkv=None, dsink=None),
)
