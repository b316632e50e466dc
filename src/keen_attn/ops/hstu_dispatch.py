"""Running a validated HSTU call on a backend. `attention`, `forward`, `backward` and `paged` do that."""

from typing import Annotated

import torch
from torch import Tensor

from keen_attn.eager import hstu as eager
from keen_attn.kernels.launch import hstu as kernels
from keen_attn.kernels.launch.arguments import Launch
from keen_attn.kernels.launch.attention import mask_kind
from keen_attn.ops.backends import choose
from keen_attn.ops.metadata import check_packed, check_paged, checks_requested
from keen_attn.ops.registrar import Differentiable, Operator
from keen_attn.options import HstuOptions, Operand, Tensors, pick

Packed = Annotated[Tensor, Operand(".h.", learns=True)]


def _run(tensors: Tensors, options: HstuOptions) -> Launch | None:
    (q, k, v, cache, *pages), backward = (
        pick(tensors, "q k v kv_cache page_ids page_indptr"),
        "dout" in tensors,
    )
    if backward and torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    facts = q.dtype, q.shape[2], (q if v is None else v).shape[2]
    paging = (0, False) if cache is None else (cache.shape[2], k is not None)
    variant = kernels.variant_of(*facts, mask_kind(options.mask), backward, *paging)
    device = choose(options.backend, q, kernels.unsupported, *facts, variant=variant)
    if device is None or checks_requested(q):
        offsets = options.cu_seqlens_q, options.cu_seqlens_k
        if cache is None:
            check_packed(*offsets, options.mask, len(q), len(k))
        else:
            check_paged(*offsets, pages[0], pages[1], options.mask, len(q), cache, variant.beside)
    if device is None:
        return (eager.backward if backward else eager.forward)(tensors, options)
    return kernels.prepare(device, variant, tensors, options)


def _forward(q: Packed, k: Packed, v: Packed, options: HstuOptions) -> Tensor:
    rows, heads, _ = q.shape
    return q.new_empty(rows, heads, v.shape[2])


def _backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, options: HstuOptions) -> tuple[Tensor, ...]:
    return q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape)


def _paged(
    q: Tensor,
    kv_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    page_ids: Tensor,
    page_indptr: Tensor,
    options: HstuOptions,
) -> Tensor:
    return q.new_empty(*q.shape)


forward = Operator("hstu_forward_v1", _run, _forward, out=".h.")
backward = Operator("hstu_backward_v1", _run, _backward, dq=None, dk=None, dv=None)
paged = Operator("hstu_paged_v1", _run, _paged, out=None)
attention = Differentiable("HSTU attention", forward, backward)
