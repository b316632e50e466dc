"""Softmax attention over a paged cache in plain PyTorch. Each group of requests gathers its own keys.

Keys before a window are left out. That moves no mask, since the last query lines up with the last key.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from keen_attn.eager.packing import PackedRows, cut
from keen_attn.eager.pages import places_of, seen_keys
from keen_attn.eager.precision import accumulating
from keen_attn.eager.scored_softmax import Weigher
from keen_attn.eager.strips import plan
from keen_attn.masks import FlatMask
from keen_attn.options import PagedOptions, Scoring, Tensors, pick


def forward(tensors: Tensors, options: PagedOptions) -> None:
    q, k_cache, v_cache, out, lse = pick(tensors, "q k_cache v_cache out lse")
    cu_q, seqlens_k, block_table = pick(tensors, "cu_seqlens_q seqlens_k block_table")
    (_, page_size, kv_heads, head_dim), mask = k_cache.shape, FlatMask(options.left, options.right)
    with accumulating(q) as dtype:
        out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)
        starts, ends = seen_keys(cu_q.diff(), seqlens_k, options.left)
        places, cu_k = places_of(starts, ends, block_table, page_size), pad((ends - starts).cumsum(0), (1, 0))
        # Scales meet the products, not the codes, which thus stay exact.
        scale = options.scale_for(head_dim) * _by_head(tensors.get("k_scales"), options.k_scale)
        v_scale = _by_head(tensors.get("v_scales"), options.v_scale)
        scoring = options.scoring or Scoring()
        weigher = Weigher(tensors | {"first_keys": starts.int()}, scoring, kv_heads, scale, dtype)
        for group, strips in plan(q, k_cache, cu_q, cu_k, mask, None, alone=options.deterministic):
            group_q = group.queries.gather_heads(q, kv_heads, dtype)
            group_k, group_v = (_gather(x, places, group.keys, dtype) for x in (k_cache, v_cache))
            group_out = group_q.new_zeros(*group_q.shape[:4], out.shape[2])
            group_lse = group_q.new_full((*group_q.shape[:4], 1), -math.inf)
            for strip in strips:
                rows = weigher.rows(group, strip, group_q, strip.take(group_k))
                values = rows.weights @ strip.take(group_v)
                cut(group_out, strip.queries).copy_(values.mul_(rows.share).mul_(v_scale))
                cut(group_lse, strip.queries).copy_(rows.lse)
            group.queries.scatter_heads(group_out, out)
            if lse is not None:
                group.queries.scatter_heads(group_lse, lse[..., None])


def _by_head(scales: Tensor | None, scale: float) -> Tensor | float:
    if scales is None:
        return scale
    return scales.to(torch.float32 if scales.is_mps else torch.float64)[:, None, None]


def _gather(cache: Tensor, places: Tensor, keys: PackedRows, dtype: torch.dtype) -> Tensor:
    """What `gather_heads` gives of packed keys or values."""
    pages, offsets = keys.gather(places).unbind(2)
    # Not every device can index 8-bit floats.
    found = (cache.view(torch.uint8) if cache.itemsize == 1 else cache)[pages, offsets]
    found[~keys.real] = 0
    heads = found.view(cache.dtype).transpose(1, 2)[:, :, :, None]
    return heads.new_empty(heads.shape, dtype=dtype).copy_(heads)
