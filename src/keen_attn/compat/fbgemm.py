"""`fbgemm_gpu.experimental.hstu`, in the form that takes `seqused_q` and `scaling_seqlen`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from keen_attn.compat._row_masks import restricted, rows_of
from keen_attn.compat._shared import (
    CAUSAL,
    check_divisor,
    check_length,
    check_window,
    first_wrong,
    function_mask,
    learns,
    may_read,
    refuse,
    surely,
    unstack,
)
from keen_attn.compat._used_rows import PARTS, split_counts, split_offsets
from keen_attn.masks import Intervals, Targets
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
from keen_attn.ops.modes import as_node, is_exporting
from keen_attn.ops.operands import Q_AXES
from keen_attn.ops.scoring import ScoreMod

__all__ = ["hstu_attn_qkvpacked_func", "hstu_attn_varlen_func"]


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

    `func` restricts the other masks further, except in the rows of contexts. `seqused_q` and `seqused_k`
    count the rows that each sequence uses, from its start. The others get zeros.

    With `kv_cache` there is no autograd and no `rab`. `k` and `v` are then packed like `q`, and supply
    the targets only.
    """
    if isinstance(q, Proxy):
        return as_node(hstu_attn_varlen_func, q, locals())
    paged, has_unused = kv_cache is not None, seqused_q is not None or seqused_k is not None
    has_counts = num_contexts is not None or num_targets is not None
    refuse(
        {
            "unused rows over a cache (seqused_q or seqused_k with kv_cache)": paged and has_unused,
            "attention bias over a paged cache (rab with kv_cache)": paged and rab is not None,
            "func beside num_contexts or num_targets with kv_cache": paged
            and has_counts
            and func is not None,
            "FP8 HSTU attention (quant_mode other than -1)": quant_mode not in (-1, None),
            "gradients through kv_cache: call it under torch.no_grad()": paged and learns(q, k, v, kv_cache),
        }
    )
    if has_drab and rab is None:
        raise ValueError("has_drab=True needs a rab, got None")
    longest_q, longest_k = (
        check_length("max_seqlen_q", max_seqlen_q, 0),
        check_length("max_seqlen_k", max_seqlen_k, 0),
    )
    longest = max(longest_k, longest_q)
    window = left, right = check_window(window_size, longest)
    if has_counts and not surely(left == -1) and not surely(left < longest) and is_exporting():
        torch._check((left == -1) | (left >= longest))  # counts need a window that hides no earlier key
        window = -1, right
    options: dict[str, Any] = {"scaling_seqlen": divisor_of(scaling_seqlen, longest_q, q), "alpha": alpha}
    if has_unused:
        check_tensor("q", q, Q_AXES, FLOATS)
        cu_seqlens_q, cu_seqlens_k = split_offsets(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, q.device)
        num_contexts = split_counts("num_contexts", num_contexts, cu_seqlens_q)
        num_targets = split_counts("num_targets", num_targets, cu_seqlens_q)

    intervals = function_mask("func", func, q)
    options.update(mask_options(num_contexts, num_targets, target_group_size, window, intervals))

    if kv_cache is None:
        if page_offsets is not None or page_ids is not None or last_page_lens is not None:
            raise ValueError("page_offsets, page_ids and last_page_lens need a kv_cache, got None")
        offsets = cu_seqlens_q, cu_seqlens_k
        if rab is not None:
            rab = rab if has_drab or not isinstance(rab, Tensor) else rab.detach()
            options["score_mod"] = _adding(rab, alpha, q, *offsets, longest_k, PARTS if has_unused else 1)
        if intervals is None or not has_counts:
            return hstu_attention(q, k, v, *offsets, **options)
        rows = rows_of(options.pop("mask"), q, k, *offsets)
        return rows.spoil(hstu_attention(q, k, v, *offsets, mask=restricted(rows, intervals), **options))

    if page_offsets is None or page_ids is None or last_page_lens is None:
        raise ValueError("kv_cache needs page_offsets, page_ids and last_page_lens, got None for some")
    if num_targets is not None:
        options.update(k=k, v=v)
    out = hstu_attention_paged(q, kv_cache, cu_seqlens_q, cu_seqlens_k, page_ids, page_offsets, **options)
    _check_last_pages(last_page_lens, page_offsets, kv_cache.shape[2], cu_seqlens_k, num_targets)
    return out


def hstu_attn_qkvpacked_func(
    qkv: Tensor,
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
    func: Tensor | None = None,
) -> Tensor:
    """`hstu_attn_varlen_func` for `qkv [T, 3, H, D]`."""
    if isinstance(qkv, Proxy):
        return as_node(hstu_attn_qkvpacked_func, qkv, locals())
    q, k, v = unstack("qkv", qkv, ("T", "3", "H", "D"))
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, scaling_seqlen
    mask = num_contexts, num_targets, target_group_size, window_size
    return hstu_attn_varlen_func(q, k, v, *lengths, *mask, alpha, rab, has_drab, func=func)


def mask_options(
    num_contexts: Tensor | None,
    num_targets: Tensor | None,
    target_group_size: int,
    window: tuple[int, int],
    intervals: Intervals | None,
) -> dict[str, Any]:
    """The operator's arguments for a mask. Beside counts, `intervals` are left for the caller to impose."""
    group_size = check_int("target_group_size", target_group_size, 1)
    if num_contexts is None and num_targets is None:
        return {"window": window, "mask": intervals}
    if window != CAUSAL:
        raise ValueError(f"num_contexts and num_targets need window_size={CAUSAL}, got {window}")
    if isinstance(num_contexts, Tensor) and num_contexts.dtype in INTEGERS:
        num_contexts = num_contexts.clamp(min=0)  # to FBGEMM, a negative count is no contexts
    return {"mask": Targets(num_targets, 0 if num_contexts is None else num_contexts, group_size)}


def divisor_of(scaling_seqlen: int, longest_q: int, q: Tensor) -> float:
    if surely(check_real("scaling_seqlen", scaling_seqlen) == -1):
        return check_divisor("max_seqlen_q", longest_q, q)
    is_length = isinstance(scaling_seqlen, (int, torch.SymInt))
    return check_divisor("scaling_seqlen", scaling_seqlen, q) if is_length else scaling_seqlen


def _adding(
    rab: Tensor, alpha: float, q: Tensor, cu_q: Tensor, cu_k: Tensor, longest: int, parts: int
) -> ScoreMod:
    """Add `alpha * rab` without a copy of it. Unless that is checked, a sequence that it misses gets NaN.

    The offsets divide each of its sequences into `parts`, of which only the first has scores.
    """
    heads = check_tensor("q", q, Q_AXES, FLOATS)[1]
    _, cu_k = check_offset_pair(cu_q, cu_k, q.device)
    queries, keys = cu_q.diff()[::parts], cu_k.diff()[::parts]
    batch = queries.shape[0]
    shape = check_tensor("rab", rab, ("B", "H or 1", "max_seqlen_k", "max_seqlen_k"), FLOATS, q.device)
    if shape != (batch, heads, longest, longest) and shape != (batch, 1, longest, longest):
        raise ValueError(
            "rab must have shape [B, H or 1, max_seqlen_k, max_seqlen_k] = "
            f"[{batch}, {heads} or 1, {longest}, {longest}], got {list(shape)}"
        )
    first_rows, missed = (keys - queries).int(), (queries > keys) | (keys > longest)
    if (b := first_wrong(missed)) is not None:
        raise ValueError(
            f"rab needs at most max_seqlen_k = {longest} keys in a sequence, and no more queries than keys, "
            f"got {int(queries[b])} queries and {int(keys[b])} keys in sequence {b}"
        )
    ones = q.new_ones(batch, dtype=torch.promote_types(q.dtype, torch.float32))
    factors = (ones * check_real("alpha", alpha)).masked_fill(missed, math.nan)
    is_shared = shape[1] == 1

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        b = b if parts == 1 else b // parts
        return score + factors[b] * rab[b, 0 if is_shared else h, first_rows[b] + i, j]

    return score_mod


def _check_last_pages(
    last: Tensor, page_offsets: Tensor, page_size: int, cu_k: Tensor, num_targets: Tensor | None
) -> None:
    """The operator counts cached keys from the offsets alone, so the last pages have to say the same."""
    check_shaped("last_page_lens", last, ("B",), (cu_k.shape[0] - 1,), cu_k, INTEGERS)
    if not may_read(last):
        return
    pages = page_offsets.diff()
    listed = torch.where(pages > 0, (pages - 1) * page_size + last, 0)
    cached = (cu_k.diff() - (0 if num_targets is None else num_targets)).clamp(min=0)
    if (b := first_wrong(listed != cached)) is not None:
        raise ValueError(
            f"last_page_lens and page_offsets must give sequence {b} the {int(cached[b])} cached keys that "
            f"cu_seqlens_k and num_targets do, got {int(listed[b])}"
        )
