"""Running a validated HSTU call on a backend. `attention`, `forward`, `backward` and `paged` do that."""

from typing import Annotated, Any

import torch
from torch import Tensor

from keen_attn.eager import hstu as eager
from keen_attn.first_use.gate import admit
from keen_attn.kernels.launch import hstu as kernels
from keen_attn.kernels.launch.attention import mask_kind
from keen_attn.ops.backends import choose
from keen_attn.ops.metadata import check_packed, check_paged, checks_requested
from keen_attn.ops.registrar import Differentiable, Operator
from keen_attn.ops.repeats import Slot
from keen_attn.options import HstuOptions, Operand
from keen_attn.runtime.devices import Device
from keen_attn.runtime.targets import BLACKWELL

Packed = Annotated[Tensor, Operand(".h.", learns=True)]


def _choose(q: Tensor, value_dim: int, options: HstuOptions, **variant: Any) -> Device | None:
    """`variant` has the keywords of `make_spec`."""
    facts = q.dtype, q.shape[2], value_dim
    device = choose(options.backend, q, kernels.unsupported, *facts)
    if device is not None and device.target in BLACKWELL:
        spec = kernels.make_spec(*facts, mask_kind(options.mask), **variant, arch=device.arch)
        return admit(device, options.backend, q, spec)
    return device


def _check(device: Device | None, q: Tensor, k: Tensor, options: HstuOptions) -> None:
    if device is None or checks_requested(q):
        check_packed(options.cu_seqlens_q, options.cu_seqlens_k, options.mask, len(q), len(k))


def _forward(q: Packed, k: Packed, v: Packed, options: HstuOptions, *, out: Tensor | None = None) -> Tensor:
    _check(device := _choose(q, v.shape[2], options), q, k, options)
    if out is None:
        out = _empty_out(q, k, v)
    if device is None:
        eager.forward(q, k, v, out, options)
    else:
        kernels.forward(device, q, k, v, out, options)
    return out


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: HstuOptions,
    *,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    _check(device := _choose(q, v.shape[2], options, backward=True), q, k, options)
    dq = q.new_empty(*q.shape) if dq is None else dq
    dk = k.new_empty(*k.shape) if dk is None else dk
    dv = v.new_empty(*v.shape) if dv is None else dv
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    if device is None:
        eager.backward(dout, q, k, v, dq, dk, dv, options)
    else:
        kernels.backward(device, dout, q, k, v, dq, dk, dv, options)
    return dq, dk, dv


def _paged(
    q: Tensor,
    kv_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    page_ids: Tensor,
    page_indptr: Tensor,
    options: HstuOptions,
    *,
    out: Tensor | None = None,
) -> Tensor:
    beside = k is not None
    device = _choose(q, q.shape[2], options, page_size=kv_cache.shape[2], beside=beside)
    if device is None or checks_requested(q):
        offsets = options.cu_seqlens_q, options.cu_seqlens_k
        check_paged(*offsets, page_ids, page_indptr, options.mask, len(q), kv_cache, beside)
    if out is None:
        out = q.new_empty(*q.shape)
    if device is None:
        eager.paged(q, kv_cache, k, v, out, page_ids, page_indptr, options)
    else:
        kernels.paged(device, q, kv_cache, k, v, out, page_ids, page_indptr, options)
    return out


def _empty_out(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    rows, heads, _width = q.shape
    return q.new_empty(rows, heads, v.shape[2])


def _empty_gradients(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


forward = Operator("hstu_forward_v1", _forward, _empty_out, out=".h.")
backward = Operator("hstu_backward_v1", _backward, _empty_gradients, dq=None, dk=None, dv=None)
paged = Operator("hstu_paged_v1", _paged, lambda q, *_: q.new_empty(q.shape), out=None)
attention = Differentiable("HSTU attention", forward, backward)


def remember(q: Tensor, k: Tensor, v: Tensor, options: HstuOptions, slot: Slot) -> Tensor:
    """An eager forward pass with a band mask. If one launch is all that it takes, that goes in `slot`."""
    device = _choose(q, v.shape[2], options)
    repeat = device and kernels.repeatable_forward(device, q, k, v, options)
    if repeat is None:
        return _forward(q, k, v, options)
    slot.append(repeat)
    return repeat(q, k, v, options.cu_seqlens_q, options.cu_seqlens_k)
