"""`generative_recommenders.ops.hstu_attention`, of Meta's generative recommenders.

`kernel`, `sort_by_length` and `enable_tma` choose among Meta's implementations of one result, so any value
is accepted.
"""

from functools import partial

import torch
from torch import Tensor
from torch.fx import Proxy

from keen_attn.compat._row_masks import both_ways, rows_of
from keen_attn.compat._shared import check_divisor, refuse
from keen_attn.masks import Targets
from keen_attn.ops.arguments import FLOATS, check_int, check_offsets, check_real, check_tensor
from keen_attn.ops.hstu import hstu_attention
from keen_attn.ops.modes import as_node
from keen_attn.ops.operands import Q_AXES

__all__ = ["delta_hstu_mha", "hstu_mha"]


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """HSTU self-attention, with autograd.

    The result is divided by `max_seq_len`, or else multiplied by `attn_scale`: one number, or one a row.
    """
    if isinstance(q, Proxy):
        return as_node(hstu_mha, q, locals())
    refuse_dropout(dropout_pr, training)
    if attn_scale is not None:
        rows = check_tensor("q", q, Q_AXES, FLOATS)[0]
        axes = () if isinstance(attn_scale, Tensor) and attn_scale.ndim == 0 else ("Tq",)
        if check_tensor("attn_scale", attn_scale, axes, FLOATS) not in ((), (rows,)):
            raise ValueError(
                f"attn_scale must have shape [] or [Tq] = [{rows}], got {list(attn_scale.shape)}"
            )
    check_offsets("seq_offsets", seq_offsets)
    mask = mask_of(num_targets, contextual_seq_len, max_attn_len, min_full_attn_seq_len)
    out = _attend(max_seq_len, alpha, q, k, v, seq_offsets, seq_offsets, mask, causal)
    if attn_scale is None:
        return out
    # Dividing first and undoing it here keeps a long row's sum inside fp16's range.
    factor = attn_scale.to(out.device, torch.promote_types(out.dtype, torch.float32)) * max_seq_len
    return (out * factor.reshape(-1, 1, 1)).to(out.dtype)


def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """`hstu_mha` for the last rows of each sequence. `delta_q` holds the same number for each."""
    if isinstance(delta_q, Proxy):
        return as_node(delta_hstu_mha, delta_q, locals())
    rows = check_tensor("delta_q", delta_q, Q_AXES, FLOATS)[0]
    batch = check_offsets("seq_offsets", seq_offsets, delta_q.device)
    each = rows // max(batch, 1)
    if each * batch != rows:
        raise ValueError(f"delta_q must have equally many rows for each of the {batch} sequences, got {rows}")
    cu_q = torch.arange(batch + 1, device=delta_q.device) * each
    mask = mask_of(num_targets, contextual_seq_len, max_attn_len, 0)
    return _attend(max_seq_len, alpha, delta_q, k, v, cu_q, seq_offsets, mask, True)


def refuse_dropout(dropout_pr: float, training: bool) -> None:
    if not 0 <= check_real("dropout_pr", dropout_pr) <= 1:
        raise ValueError(f"dropout_pr must be between 0 and 1, got {dropout_pr}")
    refuse({"dropout in HSTU attention (dropout_pr above 0 in training)": training and dropout_pr > 0})


def mask_of(num_targets: Tensor | None, contexts: int, reach: int, exempt: int) -> Targets:
    return Targets(
        num_targets,
        check_int("contextual_seq_len", contexts, 0),
        max_attn_len=check_int("max_attn_len", reach, 0),
        min_full_attn_len=check_int("min_full_attn_seq_len", exempt, 0),
    )


def window_of(mask: Targets, causal: bool) -> tuple[int | None, int | None] | None:
    """A window that gives the same keys, from the simpler kernel, if there is one."""
    if mask.num_targets is not None or mask.num_contexts or mask.min_full_attn_len:
        return None
    reach = mask.max_attn_len or None
    return reach, 0 if causal else reach


def _attend(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    mask: Targets,
    causal: bool,
) -> Tensor:
    divisor = check_divisor("max_seq_len", max_seq_len, q)
    attend = partial(hstu_attention, q, k, v, cu_q, cu_k, scaling_seqlen=divisor, alpha=alpha)
    if (window := window_of(mask, causal)) is not None:
        return attend(window=window)
    if causal:
        return attend(mask=mask)
    rows = rows_of(mask, q, k, cu_q, cu_k)
    return rows.spoil(attend(mask=both_ways(rows)))
