"""Running a validated sparse MLA call on a backend. `attention` does that."""

from typing import Annotated

import torch
from torch import Tensor

from keen_attn.eager import sparse as eager
from keen_attn.kernels.launch import sparse as kernels
from keen_attn.ops.backends import choose, may_run_kernel
from keen_attn.ops.differentiable import Differentiable
from keen_attn.ops.registrar import Operator
from keen_attn.options import Operand, SparseOptions, Tensors, pick


def _run(tensors: Tensors, options: SparseOptions, training: bool = True) -> None:
    q, ids = pick(tensors, "q ids")
    too_many_ids = training and kernels.has_too_many_ids(q.dtype, ids.shape[1])
    device = choose(
        options.backend, q, kernels.unsupported, q.dtype, q.shape[2], options.value_dim, too_many_ids
    )
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    if "dq" not in tensors:
        return (
            eager.forward(tensors, options) if device is None else kernels.forward(device, tensors, options)
        )
    if "dout" not in tensors:
        tensors = tensors | {"dout": torch.zeros_like(tensors["out"])}
    return eager.backward(tensors, options) if device is None else kernels.backward(device, tensors, options)


def _forward(
    q: Annotated[Tensor, Operand("th.", learns=True)],
    kv: Annotated[Tensor, Operand("..", learns=True)],
    ids: Annotated[Tensor, Operand("t.")],
    sink: Annotated[Tensor | None, Operand("h", learns=True)],
    options: SparseOptions,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`out`, `lse`, and what a kernel saves for its backward."""
    rows, heads, _ = q.shape
    out, lse = q.new_empty(rows, heads, options.value_dim), q.new_empty(rows, heads, dtype=torch.float32)
    saves = training and may_run_kernel(options.backend, q)
    return out, lse, lse.new_empty(rows, heads, kernels.SAVED_WORDS) if saves else None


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
) -> tuple[Tensor, Tensor, Tensor | None]:
    return q.new_empty(q.shape), kv.new_empty(kv.shape), None if sink is None else sink.new_empty(sink.shape)


attention = Differentiable(
    "sparse MLA",
    Operator("sparse_mla_forward_v2", _run, _forward, out="th.", lse="th", saved=None),
    Operator("sparse_mla_backward_v2", _run, _backward, dq=None, dkv=None, dsink=None),
)
