"""Running a validated softmax attention call: on a backend, through autograd, or as a PyTorch operator.

`attention` is the entry point. Padded operands stay `[B, H, S, D]`, and masks stay unexpanded, up to the
`_run_*` functions, which need real tensors. A compiler thus sees no view that it might choose to copy.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from keen_attn.eager import softmax as eager
from keen_attn.errors import UnsupportedError
from keen_attn.first_use.gate import admit_softmax
from keen_attn.kernels.launch import softmax as kernels
from keen_attn.masks import FlatMask
from keen_attn.ops.backends import choose, may_run_kernel
from keen_attn.ops.derivatives import first_order
from keen_attn.ops.flat_mask import MASK_SCHEMA, join_mask, split_mask
from keen_attn.ops.metadata import check_packed, check_padded, checks_requested
from keen_attn.ops.modes import has_tangent, needs_operator
from keen_attn.ops.outputs import empty_in_order
from keen_attn.runtime.devices import Device, describe
from keen_attn.runtime.targets import BLACKWELL, HOPPER

Gradients = tuple[Tensor, Tensor, Tensor]

# cu_seqlens_q, cu_seqlens_k (None when padded), boolean mask, flat mask, scale, centered, backend. The
# default scale stays None, so that a symbolic head size stays symbolic.
Call = tuple[Tensor | None, Tensor | None, Tensor | None, FlatMask, float | None, bool, str]

# What a backend takes after its tensors: cu_q, cu_k, mask, allowed, scale.
_Problem = tuple[Tensor | None, Tensor | None, FlatMask, Tensor | None, float]


def attention(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    """The forward pass, with autograd."""
    if has_tangent(q, k, v):
        raise UnsupportedError("softmax attention has no forward-mode derivative")
    training = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
    mask = call[3]
    if needs_operator(q, k, v, call[0], call[1], call[2], mask.bounds, mask.num_targets, mask.num_contexts):
        return _forward_op(q, k, v, *_split(call), training)[0]
    if training:
        return _Attention.apply(q, k, v, call)
    return _run_forward(q, k, v, None, call)


def _run_forward(q: Tensor, k: Tensor, v: Tensor, stats: Tensor | None, call: Call) -> Tensor:
    device, problem = _prepare(q, k, v, call, stats is not None)
    out = _empty(q, v.shape[-1])
    arguments: Any = *_rows_first(q, k, v, out), stats, *problem
    if device is None:
        eager.forward(*arguments)
    else:
        kernels.forward(device, *arguments)
    return out


def _run_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, call: Call
) -> Gradients:
    device, problem = _prepare(q, k, v, call, True)
    grads = _empty_gradients(q, k, v)
    centered = call[5] or torch.are_deterministic_algorithms_enabled()
    arguments: Any = *_rows_first(dout, q, k, v, out), stats, *_rows_first(*grads), *problem, centered
    if device is None:
        eager.backward(*arguments)
    else:
        kernels.backward(device, *arguments)
    return grads


def _prepare(q: Tensor, k: Tensor, v: Tensor, call: Call, training: bool) -> tuple[Device | None, _Problem]:
    """Choose the backend. Both passes choose from the same facts, so `stats` returns to its writer."""
    cu_q, cu_k, allowed, mask, scale, _, backend = call
    head_dim = q.shape[-1]
    device = choose(backend, q, kernels.unsupported, q.dtype, head_dim, v.shape[-1])
    checks = device is None or checks_requested(q)
    if cu_q is None or cu_k is None:
        if checks:
            check_padded(mask, len(q), k.shape[2])
        if mask.bounds is not None:
            mask = mask._replace(bounds=mask.bounds.expand(len(q), -1, -1, -1))
        if allowed is not None:
            allowed = allowed.expand(*q.shape[:3], k.shape[2])
    elif checks:
        check_packed(cu_q, cu_k, mask, len(q), len(k))
    if device is not None and device.target in BLACKWELL:
        device = admit_softmax(device, backend, q, v.shape[-1], mask, allowed is not None, training)
    return device, (cu_q, cu_k, mask, allowed, head_dim**-0.5 if scale is None else scale)


def _rows_first(*tensors: Tensor) -> Any:
    """`[B, H, S, D]` tensors as `[B, S, H, D]` views. Packed ones have their rows first already."""
    return tensors if tensors[0].ndim == 3 else [x.transpose(1, 2) for x in tensors]


def _empty(x: Tensor, width: int) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1], width) if x.ndim == 3 else empty_in_order(x, width)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor) -> Gradients:
    return _empty(q, q.shape[-1]), _empty(k, k.shape[-1]), _empty(v, v.shape[-1])


@functools.cache
def _may_be_hopper(index: int) -> bool:
    """A fake tensor's GPU may be absent. KEEN_ATTN_ARCH has no say, since compiled graphs outlive it."""
    return index >= torch.cuda.device_count() or describe(index).target == HOPPER


def _empty_stats(q: Tensor, v: Tensor, centered: bool, backend: str, training: bool = True) -> Tensor:
    """What the forward saves. An operator cannot return None, so without `training` it has no elements."""
    shape = q.shape
    rows = (shape[0], shape[1]) if len(shape) == 3 else (shape[0], shape[2], shape[1])
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    may_anchor = may_run_kernel(backend, q) and (not q.is_cuda or _may_be_hopper(q.get_device()))
    width = kernels.stats_width(shape[-1], v.shape[-1], centered) if may_anchor else 2
    return q.new_empty((*rows, width) if training else (0,), dtype=dtype)


# Compiled graphs are cached on disk by operator name. Raise the version with any change to a schema, to an
# output's layout or to what the forward saves.
_NAME = "keen_attn::softmax_{}_v3"
_CALL_SCHEMA = (
    f"Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? allowed, {MASK_SCHEMA}, "
    "float? scale, bool centered, str backend"
)


def _split(call: Call) -> tuple[Any, ...]:
    """The call as the arguments of `_CALL_SCHEMA`: six tensors, then the rest."""
    return (*call[:3], *split_mask(call[3]), *call[4:])


def _join(arguments: tuple[Any, ...]) -> Call:
    cu_q, cu_k, allowed, *mask, scale, centered, backend = arguments
    return cu_q, cu_k, allowed, join_mask(*mask), scale, centered, backend


@torch.library.custom_op(
    _NAME.format("forward"),
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_CALL_SCHEMA}, bool training) -> (Tensor, Tensor)",
)
def _forward_op(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    training, stats = others[-1], _empty_stats(q, v, *others[-3:])
    return _run_forward(q, k, v, stats if training else None, _join(others[:-1])), stats


@torch.library.custom_op(
    _NAME.format("backward"),
    mutates_args=(),
    schema=f"(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor stats, {_CALL_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor)",
)
def _backward_op(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, *others: Any
) -> Gradients:
    return _run_backward(dout, q, k, v, out, stats, _join(others))


_forward_op.register_fake(lambda q, k, v, *others: (_empty(q, v.shape[-1]), _empty_stats(q, v, *others[-3:])))
_backward_op.register_fake(lambda dout, q, k, v, *_: _empty_gradients(q, k, v))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # Metadata is saved too, so that autograd notices if it changes before the backward.
    ctx.save_for_backward(*output, *inputs[:9])
    ctx.constants, ctx.training = inputs[9:-1], inputs[-1]


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    _save(ctx, inputs, output)


@first_order
def _differentiate(ctx: Any, saved: Any, dout: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    out, stats, q, k, v, *metadata = saved
    arguments = *metadata, *ctx.constants
    if not ctx.training:  # traced without gradients and run with them, as an exported program may be
        out, stats = _forward_op(q, k, v, *arguments, True)
    if needs_operator(dout, *saved):
        grads = _backward_op(dout, q, k, v, out, stats, *arguments)
    else:
        grads = _run_backward(dout, q, k, v, out, stats, _join(arguments))
    return grads + (None,) * (len(ctx.needs_input_grad) - 3)


_forward_op.register_autograd(_differentiate, setup_context=_save_for_operator)


class _Attention(torch.autograd.Function):
    """The operator's autograd without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        stats = _empty_stats(q, v, *call[5:])
        out = _run_forward(q, k, v, stats, call)
        _save(ctx, (q, k, v, *_split(call), True), (out, stats))
        return out

    backward = staticmethod(_differentiate)  # type: ignore[assignment]
