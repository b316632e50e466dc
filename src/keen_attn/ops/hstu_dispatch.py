"""Running a validated HSTU call on a backend. `attention`, `forward`, `backward` and `paged` do that."""

from typing import Annotated, Any

import torch
from torch import Tensor

from keen_attn.eager import hstu as eager
from keen_attn.kernels.launch import hstu as kernels
from keen_attn.kernels.launch.arguments import Launch, Tensors
from keen_attn.kernels.launch.attention import mask_kind
from keen_attn.ops.backends import choose
from keen_attn.ops.metadata import check_packed, check_paged, checks_requested
from keen_attn.ops.registrar import Differentiable, Operator
from keen_attn.options import HstuOptions, Operand

Packed = Annotated[Tensor, Operand(".h.", learns=True)]


def _prepare(tensors: Tensors, value_dim: int, options: HstuOptions, *variant: Any) -> Launch | None:
    """None for the torch backend. `variant` has the last arguments of `variant_of`."""
    q = tensors["q"]
    facts = q.dtype, q.shape[2], value_dim
    kernel = kernels.variant_of(*facts, mask_kind(options.mask), *variant)
    device = choose(options.backend, q, kernels.unsupported, *facts, variant=kernel)
    if device is None or checks_requested(q):
        offsets = options.cu_seqlens_q, options.cu_seqlens_k
        if kernel.page_size:
            pages = tensors["page_ids"], tensors["page_indptr"]
            check_paged(*offsets, *pages, options.mask, len(q), tensors["kv_cache"], kernel.beside)
        else:
            check_packed(*offsets, options.mask, len(q), len(tensors["k"]))
    return None if device is None else kernels.prepare(device, kernel, tensors, options)


def _forward(q: Packed, k: Packed, v: Packed, options: HstuOptions, *, tensors: Tensors) -> Launch | None:
    if (launch := _prepare(tensors, v.shape[2], options)) is None:
        eager.forward(q, k, v, tensors["out"], options)
    return launch


def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, options: HstuOptions, *, tensors: Tensors
) -> Launch | None:
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    if (launch := _prepare(tensors, v.shape[2], options, True)) is None:
        eager.backward(dout, q, k, v, tensors["dq"], tensors["dk"], tensors["dv"], options)
    return launch


def _paged(
    q: Tensor,
    kv_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    page_ids: Tensor,
    page_indptr: Tensor,
    options: HstuOptions,
    *,
    tensors: Tensors,
) -> Launch | None:
    if (launch := _prepare(tensors, q.shape[2], options, False, kv_cache.shape[2], k is not None)) is None:
        eager.paged(q, kv_cache, k, v, tensors["out"], page_ids, page_indptr, options)
    return launch


def _empty_out(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    rows, heads, _width = q.shape
    return q.new_empty(rows, heads, v.shape[2])


def _empty_gradients(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


forward = Operator("hstu_forward_v1", _forward, _empty_out, out=".h.")
backward = Operator("hstu_backward_v1", _backward, _empty_gradients, dq=None, dk=None, dv=None)
paged = Operator("hstu_paged_v1", _paged, lambda q, *_: q.new_empty(q.shape), out=None)
attention = Differentiable("HSTU attention", forward, backward)
