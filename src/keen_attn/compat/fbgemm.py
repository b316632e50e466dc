"""`fbgemm_gpu.experimental.hstu`, in the form that takes `seqused_q` and `scaling_seqlen`."""

import math
from typing import Any

import torch
from torch import Tensor

from keen_attn.compat._shared import CAUSAL, check_window, function_mask, refuse
from keen_attn.masks import Targets
from keen_attn.ops.arguments import (
    FLOATS,
    INTEGERS,
    check_int,
    check_offset_pair,
    check_real,
    check_shaped,
    check_tensor,
)
from keen_attn.ops.hstu import hstu_attention, hstu_attention_paged
from keen_attn.ops.metadata import checks_requested
from keen_attn.ops.modes import needs_operator
from keen_attn.ops.operands import Q_AXES
from keen_attn.ops.scoring import ScoreMod

__all__ = ["hstu_attn_varlen_func"]


def hstu_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    target_group_size: int = 1,
    window_size: tuple[int, int] = (-1, -1),
    alpha: float = 1.0,
    rab: Tensor | None = None,
    has_drab: bool = False,
    kv_cache: Tensor | None = None,
    page_offsets: Tensor | None = None,
    page_ids: Tensor | None = None,
    last_page_lens: Tensor | None = None,
    func: Tensor | None = None,
    quant_mode: int | None = -1,
) -> Tensor:
    """HSTU attention over packed sequences, divided by `scaling_seqlen`, or by `max_seqlen_q` if that is -1.

    A score is `alpha * (q . k + rab)`. `rab` is `[B, H or 1, max_seqlen_k, max_seqlen_k]`, and a query reads
    the row of its position among the keys. It gets a gradient only with `has_drab`.

    With `kv_cache` there is no autograd and no `rab`. `k` and `v` are then packed like `q`, and supply
    the targets only.
    """
    paged = kv_cache is not None
    refuse(
        {
            "unused rows inside a sequence (seqused_q)": seqused_q is not None,
            "unused rows inside a sequence (seqused_k)": seqused_k is not None,
            "attention bias over a paged cache (rab with kv_cache)": paged and rab is not None,
            "FP8 HSTU attention (quant_mode other than -1)": quant_mode not in (-1, None),
            "gradients through kv_cache: call it under torch.no_grad()": paged and _learns(q, k, v, kv_cache),
        }
    )
    if has_drab and rab is None:
        raise ValueError("has_drab=True needs a rab, got None")
    longest_q = check_int("max_seqlen_q", max_seqlen_q, 0, cap=None)
    longest_k = check_int("max_seqlen_k", max_seqlen_k, 1)
    window = check_window(window_size, max(longest_k, longest_q))
    divisor = check_real("scaling_seqlen", scaling_seqlen)
    options: dict[str, Any] = {"scaling_seqlen": longest_q if divisor == -1 else divisor, "alpha": alpha}

    intervals = function_mask("func", func, q, window)
    group_size = check_int("target_group_size", target_group_size, 1)
    if num_contexts is None and num_targets is None:
        options.update(window=window, mask=intervals)
    elif window == CAUSAL:
        options.update(mask=Targets(num_targets, 0 if num_contexts is None else num_contexts, group_size))
    else:
        raise ValueError(f"num_contexts and num_targets need window_size={CAUSAL}, got {window_size}")

    if kv_cache is None:
        if page_offsets is not None or page_ids is not None or last_page_lens is not None:
            raise ValueError("page_offsets, page_ids and last_page_lens need a kv_cache, got None")
        if rab is not None:
            options["score_mod"] = _adding(rab, has_drab, alpha, q, cu_seqlens_q, cu_seqlens_k, longest_k)
        return hstu_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)

    if page_offsets is None or page_ids is None or last_page_lens is None:
        raise ValueError("kv_cache needs page_offsets, page_ids and last_page_lens, got None for some")
    if num_targets is not None:
        options.update(k=k, v=v)
    out = hstu_attention_paged(q, kv_cache, cu_seqlens_q, cu_seqlens_k, page_ids, page_offsets, **options)
    _check_last_pages(last_page_lens, page_offsets, kv_cache.shape[2], cu_seqlens_k, num_targets)
    return out


def _adding(
    rab: Tensor, learns: bool, alpha: float, q: Tensor, cu_q: Tensor, cu_k: Tensor, longest: int
) -> ScoreMod:
    """Add `alpha * rab` without a copy of it. Unless that is checked, a sequence that it misses gets NaN."""
    heads = check_tensor("q", q, Q_AXES, FLOATS)[1]
    batch, cu_k = check_offset_pair(cu_q, cu_k, q.device)
    shape = check_tensor("rab", rab, ("B", "H or 1", "max_seqlen_k", "max_seqlen_k"), FLOATS, q.device)
    if shape != (batch, heads, longest, longest) and shape != (batch, 1, longest, longest):
        raise ValueError(
            "rab must have shape [B, H or 1, max_seqlen_k, max_seqlen_k] = "
            f"[{batch}, {heads} or 1, {longest}, {longest}], got {list(shape)}"
        )
    queries, keys = cu_q.diff(), cu_k.diff()
    first_rows, missed = (keys - queries).int(), (queries > keys) | (keys > longest)
    if _may_read(missed) and (wrong := missed.nonzero()[:, 0].tolist()):
        b = wrong[0]
        raise ValueError(
            f"rab needs at most max_seqlen_k = {longest} keys in a sequence, and no more queries than keys, "
            f"got {int(queries[b])} queries and {int(keys[b])} keys in sequence {b}"
        )
    ones = q.new_ones(batch, dtype=torch.promote_types(q.dtype, torch.float32))
    factors = (ones * check_real("alpha", alpha)).masked_fill(missed, math.nan)
    table, is_shared = rab if learns else rab.detach(), shape[1] == 1

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + factors[b] * table[b, 0 if is_shared else h, first_rows[b] + i, j]

    return score_mod


def _may_read(x: Tensor) -> bool:
    return not needs_operator(x) and (x.is_cpu or checks_requested(x))


def _learns(*operands: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


def _check_last_pages(
    last: Tensor, page_offsets: Tensor, page_size: int, cu_k: Tensor, num_targets: Tensor | None
) -> None:
    """The operator counts cached keys from the offsets alone, so the last pages have to say the same."""
    check_shaped("last_page_lens", last, ("B",), (cu_k.shape[0] - 1,), cu_k, INTEGERS)
    if not _may_read(last):
        return
    pages = page_offsets.diff()
    listed = torch.where(pages > 0, (pages - 1) * page_size + last, 0)
    cached = (cu_k.diff() - (0 if num_targets is None else num_targets)).clamp(min=0)
    if wrong := (listed != cached).nonzero()[:, 0].tolist():
        b = wrong[0]
        raise ValueError(
            f"last_page_lens and page_offsets must give sequence {b} the {int(cached[b])} cached keys that "
            f"cu_seqlens_k and num_targets do, got {int(listed[b])}"
        )
