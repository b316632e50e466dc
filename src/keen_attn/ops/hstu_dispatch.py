"""Running a validated HSTU call on a backend. The operators at the end do that."""

from typing import Annotated

import torch
from torch import Tensor

from keen_attn.eager import hstu as eager
from keen_attn.kernels.launch import hstu as kernels
from keen_attn.kernels.launch.arguments import Launch
from keen_attn.kernels.launch.attention import mask_kind
from keen_attn.kernels.launch.scoring import changes_of
from keen_attn.ops import scored_dispatch
from keen_attn.ops.backends import choose
from keen_attn.ops.differentiable import Differentiable
from keen_attn.ops.metadata import check_longest, check_packed, check_paged, checks_requested
from keen_attn.ops.registrar import Operator
from keen_attn.options import HstuOptions, Operand, Scoring, Tables, Tensors, pick

Packed = Annotated[Tensor, Operand(".h.", learns=True)]


def _run(tensors: Tensors, options: HstuOptions, repeats: bool = False, learning: int = 0) -> Launch | None:
    (q, k, v, cache, *pages), backward = (
        pick(tensors, "q k v kv_cache page_ids page_indptr"),
        "dout" in tensors,
    )
    if (backward or cache is not None) and torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    facts = q.dtype, q.shape[2], (q if v is None else v).shape[2]
    paging = (0, False) if cache is None else (cache.shape[2], k is not None)
    changes = None if (scoring := options.scoring) is None else changes_of(scoring, tensors, learning)
    variant = kernels.variant_of(*facts, mask_kind(options.mask), backward, *paging, changes=changes)
    more = () if scoring is None else (changes, repeats)
    device = choose(options.backend, q, kernels.unsupported, *facts, *more, variant=variant)
    if device is None or checks_requested(q):
        offsets = options.cu_seqlens_q, options.cu_seqlens_k
        if cache is None:
            check_packed(*offsets, options.mask, len(q), len(k))
        else:
            check_paged(*offsets, pages[0], pages[1], options.mask, len(q), cache, variant.beside)
        if scoring is not None:
            check_longest(*offsets, scoring.longest)
    if device is None:
        return (eager.backward if backward else eager.forward)(tensors, options)
    return kernels.prepare(device, variant, tensors, options)


def _run_scored(
    tensors: Tensors, _: Tables, options: HstuOptions, scoring: Scoring, repeats: bool, learning: int = 0
) -> Launch | None:
    repeats = repeats or scored_dispatch.must_repeat(options.deterministic, learning != 0)
    return _run(tensors, options._replace(scoring=scoring), repeats, learning)


def _forward(q: Packed, k: Packed, v: Packed, options: HstuOptions) -> Tensor:
    rows, heads, _ = q.shape
    return q.new_empty(rows, heads, v.shape[2])


def _backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, options: HstuOptions) -> tuple[Tensor, ...]:
    return q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape)


def _scored_forward(
    q: Packed, k: Packed, v: Packed, tables: Tables, options: HstuOptions, scoring: Scoring, repeats: bool
) -> Tensor:
    return _forward(q, k, v, options)


def _scored_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: Tables,
    options: HstuOptions,
    scoring: Scoring,
    repeats: bool,
    learning: int,
) -> tuple[Tensor | None, ...]:
    return *_backward(dout, q, k, v, options), *scored_dispatch.table_gradients(tables, learning)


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


_GRADIENTS = dict.fromkeys(("dq", "dk", "dv"))

forward = Operator("hstu_forward_v1", _run, _forward, out=".h.")
backward = Operator("hstu_backward_v1", _run, _backward, **_GRADIENTS)
paged = Operator("hstu_paged_v1", _run, _paged, out=None)
attention = Differentiable("HSTU attention", forward, backward)
scored = Differentiable(
    "HSTU attention",
    Operator("scored_hstu_forward_v1", _run_scored, _scored_forward, out=".h."),
    Operator(
        "scored_hstu_backward_v1",
        _run_scored,
        _scored_backward,
        **_GRADIENTS,
        **scored_dispatch.TABLE_GRADIENTS,
    ),
    learning=scored_dispatch.learning,
)
