"""Running a validated softmax attention call on a backend. `attention` and `scored` do that.

Padded operands stay `[B, H, S, D]`, and masks stay unexpanded, until they are real tensors. A compiler thus
sees no view that it might choose to copy.
"""

import functools
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from keen_attn.eager import scored_softmax
from keen_attn.eager import softmax as eager
from keen_attn.kernels.launch import softmax as kernels
from keen_attn.kernels.launch.arguments import Launch
from keen_attn.kernels.launch.families import family_of
from keen_attn.kernels.launch.scoring import changes_of
from keen_attn.ops import scored_dispatch
from keen_attn.ops.backends import choose, may_run_kernel
from keen_attn.ops.differentiable import Differentiable
from keen_attn.ops.metadata import check_longest, check_packed, check_padded, checks_requested
from keen_attn.ops.outputs import empty_in_order
from keen_attn.ops.registrar import Operator
from keen_attn.options import Operand, Scoring, SoftmaxOptions, Tables, Tensors, pick
from keen_attn.runtime.devices import describe

_AXES = "bh.. .h."

Learned = Annotated[Tensor, Operand(_AXES, learns=True)]


class Requests(NamedTuple):
    """What a call with a `Scoring` asks for besides its options."""

    return_lse: bool
    deterministic: bool
    to_learn: int  # as the forward found it, so that a first-use check can cover the backward to come
    repeats: bool  # `must_repeat`, as the forward found it


def _run(
    tensors: Tensors,
    options: SoftmaxOptions,
    training: bool = True,
    repeats: bool = False,
    learning: int = 0,
    to_learn: int = 0,
) -> Launch | None:
    """Both passes choose a backend alike, so `stats` returns to its maker. See `Requests` for `to_learn`."""
    (q, k, cu_q, cu_k), mask = pick(tensors, "q k cu_seqlens_q cu_seqlens_k"), options.mask
    if (backward := "dout" in tensors) and torch.are_deterministic_algorithms_enabled():
        options = options._replace(centered=True)
    facts, scoring = (q.dtype, q.shape[-1], tensors["v"].shape[-1]), options.scoring
    changes = None if scoring is None else changes_of(scoring, tensors, learning)
    variant = functools.partial(kernels.variant_of, *facts, kernels.mask_of(options), changes=changes)
    more = () if scoring is None else (changes, repeats)
    device = choose(options.backend, q, kernels.unsupported, *facts, *more, variant=variant(training))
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
        if scoring is not None:
            check_longest(cu_q, cu_k, scoring.longest)
    if device is not None and scoring is not None and to_learn:
        foreseen = variant(True, changes=changes_of(scoring, tensors, to_learn))
        anchors = kernels.may_anchor(foreseen, device.arch)
        anchors = anchors and kernels.has_every_distance(foreseen, tensors, mask, scoring)
        options = options._replace(centered=options.centered or not anchors)
    if device is not None:
        return kernels.prepare(device, variant(backward), tensors, options)
    if scoring is not None:
        return (scored_softmax.backward if backward else scored_softmax.forward)(tensors, options, scoring)
    return (eager.backward if backward else eager.forward)(tensors, options)


def _run_scored(
    tensors: Tensors, _: Tables, options: SoftmaxOptions, scoring: Scoring, requests: Requests, last: int
) -> Launch | None:
    """`last` is the forward's `training`, or the backward's `learning`."""
    learns = (backward := "dq" in tensors) and last != 0
    options = options._replace(scoring=scoring)
    repeats = requests.repeats or scored_dispatch.must_repeat(requests.deterministic, learns)

    def completed(tensors: Tensors) -> Tensors:
        if not requests.return_lse:
            return {name: x for name, x in tensors.items() if name != "lse" and name != "dlse"}
        if backward and "dout" not in tensors:
            return tensors | {"dout": torch.zeros_like(tensors["out"])}
        return tensors

    learning = last if backward else requests.to_learn
    launch = _run(completed(tensors), options, backward or bool(last), repeats, learning, requests.to_learn)
    return None if launch is None else lambda tensors: launch(completed(tensors))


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


def _scored_forward(
    q: Learned,
    k: Learned,
    v: Learned,
    sink: Annotated[Tensor | None, Operand("h", learns=True)],
    seed: Annotated[Tensor | None, Operand(".")],
    blocks: Annotated[Tensor | None, Operand("bh..", name="mask")],
    tables: Tables,
    options: SoftmaxOptions,
    scoring: Scoring,
    requests: Requests,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """An `lse` that nobody asked for has no queries, but keeps the dimensions that a mesh may split."""
    (out, stats), shape = _forward(q, k, v, options, training), list(q.shape[:-1])
    if not requests.return_lse:
        shape[0 if q.ndim == 3 else 2] = 0
    return out, q.new_empty(shape, dtype=torch.promote_types(q.dtype, torch.float32)), stats


def _scored_backward(
    dout: Tensor | None,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sink: Tensor | None,
    seed: Tensor | None,
    blocks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    stats: Tensor,
    tables: Tables,
    options: SoftmaxOptions,
    scoring: Scoring,
    requests: Requests,
    learning: int,
) -> tuple[Tensor | None, ...]:
    dsink = None if sink is None else sink.new_empty(sink.shape)
    dtables = scored_dispatch.table_gradients(tables, learning)
    return *_backward(out, q, k, v, out, stats, options), dsink, *dtables


_GRADIENTS = dict.fromkeys(("dq", "dk", "dv"))

attention = Differentiable(
    "softmax attention",
    Operator("softmax_forward_v4", _run, _forward, out=_AXES, stats=None),
    Operator("softmax_backward_v4", _run, _backward, **_GRADIENTS),
)
scored = Differentiable(
    "softmax attention",
    Operator("scored_softmax_forward_v1", _run_scored, _scored_forward, out=_AXES, lse=_AXES, stats=None),
    Operator(
        "scored_softmax_backward_v1",
        _run_scored,
        _scored_backward,
        **_GRADIENTS,
        dsink=None,
        **scored_dispatch.TABLE_GRADIENTS,
    ),
    learning=scored_dispatch.learning,
)
