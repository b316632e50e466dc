"""Running a validated softmax attention call on a backend. `attention` does that.

Padded operands stay `[B, H, S, D]`, and masks stay unexpanded, until they are real tensors. A compiler thus
sees no view that it might choose to copy.
"""

import functools
from typing import Annotated

import torch
from torch import Tensor

from keen_attn.eager import softmax as eager
from keen_attn.kernels.launch import softmax as kernels
from keen_attn.kernels.launch.arguments import Launch
from keen_attn.kernels.launch.families import family_of
from keen_attn.ops.backends import choose, may_run_kernel
from keen_attn.ops.metadata import check_packed, check_padded, checks_requested
from keen_attn.ops.outputs import empty_in_order
from keen_attn.ops.registrar import Differentiable, Operator
from keen_attn.options import Operand, SoftmaxOptions, Tensors, pick
from keen_attn.runtime.devices import describe

_AXES = "bh.. .h."

Learned = Annotated[Tensor, Operand(_AXES, learns=True)]


def _run(tensors: Tensors, options: SoftmaxOptions, training: bool = True) -> Launch | None:
    """Both passes choose a backend alike, so `stats` returns to its maker."""
    (q, k, cu_q, cu_k), mask = pick(tensors, "q k cu_seqlens_q cu_seqlens_k"), options.mask
    if (backward := "dout" in tensors) and torch.are_deterministic_algorithms_enabled():
        options = options._replace(centered=True)
    facts, changes = (q.dtype, q.shape[-1], tensors["v"].shape[-1]), tuple(options.modifications())
    variant = functools.partial(kernels.variant_of, *facts, kernels.mask_of(options), modifications=changes)
    device = choose(
        options.backend, q, kernels.unsupported, *facts, *changes * training, variant=variant(training)
    )
    checks = device is None or checks_requested(q)
    if cu_q is None:
        if checks:
            check_padded(mask, len(q), k.shape[2])
        if mask.bounds is not None:
            options = options._replace(mask=mask._replace(bounds=mask.bounds.expand(len(q), -1, -1, -1)))
        if options.allowed is not None:
            options = options._replace(allowed=options.allowed.expand(*q.shape[:3], k.shape[2]))
    elif checks:
        check_packed(cu_q, cu_k, mask, len(q), len(k))
    if device is None:
        return (eager.backward if backward else eager.forward)(tensors, options)
    return kernels.prepare(device, variant(backward), tensors, options)


def _empty(x: Tensor, width: int) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1], width) if x.ndim == 3 else empty_in_order(x, width)


def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, options: SoftmaxOptions
) -> tuple[Tensor, ...]:
    return _empty(q, q.shape[-1]), _empty(k, k.shape[-1]), _empty(v, v.shape[-1])


@functools.cache
def _may_anchor(index: int) -> bool:
    """A fake tensor's GPU may be absent. KEEN_ATTN_ARCH has no say, since compiled graphs outlive it."""
    return index >= torch.cuda.device_count() or family_of(describe(index).target).anchors


def _forward(
    q: Learned, k: Learned, v: Learned, options: SoftmaxOptions, training: bool
) -> tuple[Tensor, Tensor | None]:
    """The output, and what the forward saves."""
    out, shape = _empty(q, v.shape[-1]), q.shape
    if not training:
        return out, None
    rows = (shape[0], shape[1]) if len(shape) == 3 else (shape[0], shape[2], shape[1])
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    may_anchor = may_run_kernel(options.backend, q) and (not q.is_cuda or _may_anchor(q.get_device()))
    width = kernels.stats_width(shape[-1], v.shape[-1], options.centered) if may_anchor else 2
    return out, q.new_empty(*rows, width, dtype=dtype)


attention = Differentiable(
    "softmax attention",
    Operator("softmax_forward_v3", _run, _forward, out=_AXES, stats=None),
    Operator("softmax_backward_v3", _run, _backward, dq=None, dk=None, dv=None),
)
