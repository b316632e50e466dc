"""Masks over `[contexts | history | targets]` that `Targets` lacks, spelled out as `Intervals`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from keen_attn.compat._shared import may_read, places_in
from keen_attn.eager.blocks import grouped_targets
from keen_attn.masks import FlatMask, Intervals, Targets
from keen_attn.ops.arguments import FLOATS, LONGEST, check_offset_pair, check_tensor
from keen_attn.ops.flat_mask import flatten_mask
from keen_attn.ops.metadata import check_packed
from keen_attn.ops.operands import K_AXES, Q_AXES


class Rows(NamedTuple):
    """Each tensor has a number for each query."""

    mask: FlatMask
    position: Tensor  # among its sequence's keys
    first: Tensor  # of that sequence's targets
    contexts: Tensor
    miscounted: Tensor

    def spoil(self, out: Tensor) -> Tensor:
        """Give NaN to the sequences with bad counts, as the kernels do under `Targets`."""
        return out.masked_fill(self.miscounted[:, None, None], math.nan)


def rows_of(mask: Targets, q: Tensor, k: Tensor, cu_q: Tensor, cu_k: Tensor) -> Rows:
    rows, keys = check_tensor("q", q, Q_AXES, FLOATS)[0], check_tensor("k", k, K_AXES, FLOATS)[0]
    batch, cu_k = check_offset_pair(cu_q, cu_k, q.device)
    flat = flatten_mask(False, None, mask, q, batch)
    if may_read(cu_q):
        check_packed(cu_q, cu_k, flat, rows, keys)
    if batch == 0:
        nothing = cu_q.new_zeros(rows)
        return Rows(flat, nothing, nothing, nothing, nothing.bool())
    len_k = cu_k.diff().long()
    targets, contexts = (torch.zeros_like(len_k) + x for x in (flat.num_targets, flat.num_contexts))
    miscounted = (len_k > 0) & ((targets < 0) | (contexts < 0) | (contexts > len_k - targets))
    b, places, inside = places_in(cu_q, rows)
    return Rows(
        flat, places + (len_k - cu_q.diff())[b], (len_k - targets)[b], contexts[b], miscounted[b] & inside
    )


def restricted(rows: Rows, allowed: Intervals) -> Intervals:
    """FBGEMM's causal mask, in which every row but the contexts also keeps to `allowed`."""
    p = rows.position
    start, end, own_start = (x[:, None] for x in grouped_targets(p, rows.first, rows.contexts, rows.mask))
    is_context = ((p >= 0) & (p < rows.contexts))[:, None]
    starts, ends = allowed.bounds.unbind(2)
    ends = torch.minimum(ends, (p + 1)[:, None])
    history = torch.where(is_context, start, starts), torch.where(is_context, end, torch.minimum(ends, end))
    own = torch.maximum(starts, own_start), ends
    return Intervals(torch.cat([torch.stack(history, 2), torch.stack(own, 2)], 1))


def both_ways(rows: Rows) -> Intervals:
    """Meta's mask without causality.

    All contexts share slot 0, and all targets the last. A row sees itself and the other slots in its reach,
    and a context also sees every non-target.
    """
    p, mask, shift = rows.position, rows.mask, (rows.contexts - 1).clamp(min=0)
    last = rows.first - shift
    slot = torch.minimum((p - shift).clamp(min=0), last)
    reach = torch.full_like(p, mask.max_attn_len or LONGEST)
    if mask.min_full_attn_len:
        reach = reach.masked_fill(slot >= last - mask.min_full_attn_len, LONGEST)

    def start_of(slot: Tensor) -> Tensor:
        return (slot + shift).masked_fill(slot <= 0, 0).masked_fill(slot > last, LONGEST)

    before = start_of(slot - reach), torch.where(p < rows.contexts, rows.first, start_of(slot))
    after = start_of(slot + 1), start_of(slot + reach + 1)
    return Intervals(torch.stack([*before, p, p + 1, *after], 1).unflatten(1, (3, 2)))
