"""Running a validated HSTU call: on a backend, through autograd, or as a PyTorch operator.

`forward`, `backward` and `paged` are the entry points. The `_run_*` functions need real tensors.
"""

from typing import Any

import torch
from torch import Tensor

from keen_attn.eager import hstu as eager
from keen_attn.errors import UnsupportedError
from keen_attn.first_use.gate import admit_hstu
from keen_attn.kernels.launch import hstu as kernels
from keen_attn.masks import FlatMask
from keen_attn.ops.backends import choose
from keen_attn.ops.derivatives import first_order
from keen_attn.ops.flat_mask import MASK_SCHEMA, join_mask, mask_tensors, split_mask
from keen_attn.ops.metadata import check_packed, check_paged, checks_requested
from keen_attn.ops.modes import has_tangent, needs_operator
from keen_attn.ops.outputs import claim, deliver
from keen_attn.ops.repeats import Slot
from keen_attn.runtime.targets import BLACKWELL

Gradients = tuple[Tensor, Tensor, Tensor]
GivenGradients = tuple[Tensor | None, Tensor | None, Tensor | None]

# cu_seqlens_q, cu_seqlens_k, mask, alpha, scaling_seqlen, deterministic, backend. A plain tuple, since
# building a named one is a tenth of a call's host time.
Call = tuple[Tensor, Tensor, FlatMask, float, float, bool, str]


def attention(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    """The forward pass, with autograd."""
    if has_tangent(q, k, v):
        raise UnsupportedError("HSTU attention has no forward-mode derivative")
    if _needs_operator(call, q, k, v):
        return _forward_op(q, k, v, *_split(call))
    if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
        return _Attention.apply(q, k, v, call)
    return _run_forward(q, k, v, call)


def forward(q: Tensor, k: Tensor, v: Tensor, call: Call, out: Tensor | None) -> Tensor:
    if _needs_operator(call, q, k, v, out):
        with torch.no_grad():
            return deliver(_forward_op(q, k, v, *_split(call)), out)
    if out is not None:
        _claim({"out": out}, call, q=q, k=k, v=v)
    return _run_forward(q, k, v, call, out)


def remember(q: Tensor, k: Tensor, v: Tensor, call: Call, slot: Slot) -> Tensor:
    """An eager forward pass with a band mask. If one launch is all that it takes, that goes in `slot`."""
    cu_q, cu_k, mask, alpha, divisor, _, backend = call
    device = choose(backend, q, kernels.unsupported, q.dtype, q.shape[2], v.shape[2])
    if device is not None and device.target in BLACKWELL:
        device = admit_hstu(device, backend, q, v.shape[2], mask)
    repeat = device and kernels.repeatable_forward(device, q, k, v, cu_q, cu_k, mask, alpha, 1 / divisor)
    if repeat is None:
        return _run_forward(q, k, v, call)
    slot.append(repeat)
    return repeat(q, k, v, cu_q, cu_k)


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call, given: GivenGradients) -> Gradients:
    dq, dk, dv = given
    if _needs_operator(call, dout, q, k, v, dq, dk, dv):
        with torch.no_grad():
            grads = _backward_op(dout, q, k, v, *_split(call))
            return deliver(grads[0], dq), deliver(grads[1], dk), deliver(grads[2], dv)
    if dq is not None or dk is not None or dv is not None:
        _claim({"dq": dq, "dk": dk, "dv": dv}, call, dout=dout, q=q, k=k, v=v)
    return _run_backward(dout, q, k, v, call, given)


def paged(
    q: Tensor,
    kv_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    page_ids: Tensor,
    page_indptr: Tensor,
    call: Call,
    out: Tensor | None,
) -> Tensor:
    if _needs_operator(call, q, kv_cache, k, v, page_ids, page_indptr, out):
        with torch.no_grad():
            return deliver(_paged_op(q, kv_cache, k, v, page_ids, page_indptr, *_split(call)), out)
    if out is not None:
        _claim(
            {"out": out}, call, q=q, kv_cache=kv_cache, k=k, v=v, page_ids=page_ids, page_indptr=page_indptr
        )
    return _run_paged(q, kv_cache, k, v, page_ids, page_indptr, call, out)


def _needs_operator(call: Call, *tensors: Any) -> bool:
    mask = call[2]
    return needs_operator(*tensors + (call[0], call[1], mask.bounds, mask.num_targets, mask.num_contexts))


def _claim(outputs: dict[str, Tensor | None], call: Call, **inputs: Tensor | None) -> None:
    claim(outputs, {**inputs, "cu_seqlens_q": call[0], "cu_seqlens_k": call[1], **mask_tensors(call[2])})


def _run_forward(q: Tensor, k: Tensor, v: Tensor, call: Call, out: Tensor | None = None) -> Tensor:
    cu_q, cu_k, mask, alpha, divisor, _, backend = call
    rows, heads, head_dim = q.shape
    value_dim = v.shape[2]
    device = choose(backend, q, kernels.unsupported, q.dtype, head_dim, value_dim)
    if device is None or checks_requested(q):
        check_packed(cu_q, cu_k, mask, rows, len(k))
    if out is None:
        out = q.new_empty(rows, heads, value_dim)
    if device is None:
        eager.forward(q, k, v, out, cu_q, cu_k, mask, alpha, 1 / divisor)
    else:
        if device.target in BLACKWELL:
            device = admit_hstu(device, backend, q, value_dim, mask)
        kernels.forward(device, q, k, v, out, cu_q, cu_k, mask, alpha, 1 / divisor)
    return out


def _run_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call, given: GivenGradients = (None, None, None)
) -> Gradients:
    cu_q, cu_k, mask, alpha, divisor, deterministic, backend = call
    device = choose(backend, q, kernels.unsupported, q.dtype, q.shape[2], v.shape[2])
    if device is None or checks_requested(q):
        check_packed(cu_q, cu_k, mask, len(q), len(k))
    dq = q.new_empty(*q.shape) if given[0] is None else given[0]
    dk = k.new_empty(*k.shape) if given[1] is None else given[1]
    dv = v.new_empty(*v.shape) if given[2] is None else given[2]
    if device is None:
        eager.backward(dout, q, k, v, dq, dk, dv, cu_q, cu_k, mask, alpha, 1 / divisor)
    else:
        if device.target in BLACKWELL:
            device = admit_hstu(device, backend, q, v.shape[2], mask, backward=True)
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        kernels.backward(
            device, dout, q, k, v, dq, dk, dv, cu_q, cu_k, mask, alpha, 1 / divisor, deterministic
        )
    return dq, dk, dv


def _run_paged(
    q: Tensor,
    kv_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    page_ids: Tensor,
    page_indptr: Tensor,
    call: Call,
    out: Tensor | None = None,
) -> Tensor:
    cu_q, cu_k, mask, alpha, divisor, _, backend = call
    rows, heads, head_dim = q.shape
    device = choose(backend, q, kernels.unsupported, q.dtype, head_dim, head_dim)
    if device is None or checks_requested(q):
        check_paged(cu_q, cu_k, page_ids, page_indptr, mask, rows, kv_cache, k is not None)
    if out is None:
        out = q.new_empty(rows, heads, head_dim)
    if device is None:
        eager.paged(q, kv_cache, k, v, out, cu_q, cu_k, page_ids, page_indptr, mask, alpha, 1 / divisor)
    else:
        if device.target in BLACKWELL:
            beside = k is not None
            device = admit_hstu(device, backend, q, head_dim, mask, False, kv_cache.shape[2], beside)
        kernels.paged(
            device, q, kv_cache, k, v, out, cu_q, cu_k, page_ids, page_indptr, mask, alpha, 1 / divisor
        )
    return out


# Compiled graphs are cached on disk by operator name. Raise the version with any change to a schema, to an
# output's layout or to what the forward saves.
_NAME = "keen_attn::hstu_{}_v1"
_CALL_SCHEMA = (
    f"Tensor cu_seqlens_q, Tensor cu_seqlens_k, {MASK_SCHEMA}, "
    "float alpha, Scalar scaling_seqlen, bool deterministic, str backend"
)


def _split(call: Call) -> tuple[Any, ...]:
    """The call as the arguments of `_CALL_SCHEMA`: five tensors, then the rest."""
    return (call[0], call[1], *split_mask(call[2]), *call[3:])


def _join(arguments: tuple[Any, ...]) -> Call:
    cu_q, cu_k, *mask, alpha, divisor, deterministic, backend = arguments
    return cu_q, cu_k, join_mask(*mask), alpha, divisor, deterministic, backend


def _operator(name: str, inputs: str, outputs: str, run: Any, fake: Any) -> Any:
    """Register `run`, which takes `inputs` and then a `Call`."""
    count = inputs.count(",") + 1
    operator = torch.library.custom_op(
        _NAME.format(name),
        lambda *arguments: run(*arguments[:count], _join(arguments[count:])),
        mutates_args=(),
        schema=f"({inputs}, {_CALL_SCHEMA}) -> {outputs}",
    )
    operator.register_fake(fake)
    return operator


_forward_op = _operator(
    "forward",
    "Tensor q, Tensor k, Tensor v",
    "Tensor",
    _run_forward,
    lambda q, k, v, *_: q.new_empty((q.shape[0], q.shape[1], v.shape[2])),
)
_backward_op = _operator(
    "backward",
    "Tensor dout, Tensor q, Tensor k, Tensor v",
    "(Tensor, Tensor, Tensor)",
    _run_backward,
    lambda dout, q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)),
)
_paged_op = _operator(
    "paged",
    "Tensor q, Tensor kv_cache, Tensor? k, Tensor? v, Tensor page_ids, Tensor page_indptr",
    "Tensor",
    _run_paged,
    lambda q, *_: q.new_empty(q.shape),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    # Metadata is saved too, so that autograd notices if it changes before the backward.
    ctx.save_for_backward(*inputs[:8])
    ctx.constants = inputs[8:]


@first_order
def _differentiate(ctx: Any, saved: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, *metadata = saved
    grads = backward(dout, q, k, v, _join((*metadata, *ctx.constants)), (None, None, None))
    return grads + (None,) * (len(ctx.needs_input_grad) - 3)


_forward_op.register_autograd(_differentiate, setup_context=_save)


class _Attention(torch.autograd.Function):
    """The operator's autograd without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        _save(ctx, (q, k, v, *_split(call)))
        return _run_forward(q, k, v, call)

    backward = staticmethod(_differentiate)  # type: ignore[assignment]
