"""The forward of a DSA model's indexer, on `ka.dsa_topk`."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.integrations.transformers import caches
from keen_attn.integrations.transformers.packing import restarts
from keen_attn.integrations.transformers.visibility import Visibility, without_padding
from keen_attn.ops.backends import Backend
from keen_attn.ops.indexer import dsa_topk

Angles = tuple[Tensor, Tensor]  # cos and sin, each [B or 1, S, size], with equal halves


def rotate(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """RoPE of `[B, S, H, size]`. A pair is two neighbours, or one feature of each half. It ends up split."""
    half = x.shape[-1] // 2
    cos, sin = (part[:, :, None, :half] for part in angles)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def counts_tokens(indexer: Any) -> bool:
    """Whether this release of transformers masks DSA layers with running counts of the valid tokens."""
    return any(
        hasattr(sys.modules[kind.__module__], "prepare_indexer_keys") for kind in type(indexer).__mro__
    )


@torch.no_grad()
def forward(
    indexer: Any,
    interleaved: bool,
    backend: Backend,
    hidden_states: Tensor,
    q_latent: Tensor,
    angles: Angles,
    mask: Visibility | Tensor,
    cache: Any,
    positions: Tensor | None,
) -> Tensor:
    """int32 `[B, S, topk]`: the places of each query's keys in its sequence, ascending, then -1."""
    size = indexer.qk_rope_head_dim
    q = indexer.wq_b(q_latent).unflatten(-1, (-1, indexer.head_dim))
    k = indexer.k_norm(indexer.wk(hidden_states))[:, :, None]
    q, k = (torch.cat([rotate(x[..., :size], angles, interleaved), x[..., size:]], -1) for x in (q, k))
    weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype)).float()
    weights = weights * (indexer.softmax_scale * indexer.n_heads**-0.5)

    if isinstance(mask, Visibility):
        k, bounds, places = _by_ranges(k[:, :, 0], mask, cache, indexer.layer_idx)
    else:
        k, bounds, places = _by_counts(k[:, :, 0], mask, positions, cache, indexer.layer_idx)
    batch, keys, _ = k.shape
    first = torch.arange(batch, device=k.device)[:, None] * keys
    starts, ends = ((bounds[..., side] + first).flatten() for side in (0, 1))
    topk = min(indexer.index_topk, keys)
    ids = dsa_topk(
        q.flatten(0, 1), k.flatten(0, 1), weights.flatten(0, 1), starts, ends, topk, backend=backend
    )

    if places is None:
        places = torch.arange(keys, device=k.device).expand(batch, keys)
    table = F.pad(places.flatten().int(), (1, 0), value=-1)
    return table.index_select(0, ids.flatten() + 1).view(batch, q.shape[1], topk)


# Both functions below return every key so far with the padding moved to the end, each query's bounds among
# those, and the place in the sequence that each came from, or None if none moved.


def _by_ranges(k: Tensor, seen: Visibility, cache: Any, layer: int) -> tuple[Tensor, Tensor, Tensor | None]:
    queries = k.shape[1]
    if cache is not None:
        k = caches.update_indexer(cache, layer, k)
    seen = seen.to(k.device)
    bounds = seen.ranges(queries, k.shape[1], k.device)
    if seen.valid is None:
        return caches.with_room(k), bounds, None
    bounds, places = without_padding(bounds, seen.valid)
    return k.gather(1, places[..., None].expand_as(k)), bounds, places


def _by_counts(
    k: Tensor, mask: Tensor, positions: Tensor | None, cache: Any, layer: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`mask[b]` counts up through negative numbers to a 0 before the first token, and then rises by 1 at a
    token, by 0 at padding and by more where a packed document begins. A key's slot is its count less 1.
    The counts know only of documents that offsets give, so `positions` may begin more.
    """
    batch, queries, size = k.shape
    counts = mask if mask.ndim == 2 else mask[None]
    past, own = counts[:, -queries - 1 : -queries], counts[:, -queries:]
    rises = own - counts[:, -queries - 1 : -1]

    room = queries if mask.ndim == 2 else mask.shape[0] - 1
    slots = torch.where(rises > 0, own - past - 1, room)  # padding goes to a spare one
    k = k.new_zeros(batch, room + 1, size).scatter(1, slots[..., None].expand_as(k), k)[:, :room]
    if cache is not None:
        k = caches.with_room(caches.update_compressed(cache, layer, k, mask, queries))

    begins = rises > 1 if positions is None else (rises > 1) | restarts(positions.to(k.device), rises > 0)
    starts = torch.where(begins, own - 1, 0).cummax(1).values
    bounds = torch.stack([starts, torch.where(rises > 0, own, starts)], -1)
    every_slot = torch.arange(k.shape[1], device=k.device).repeat(batch, 1)
    return k, bounds, torch.searchsorted(counts.contiguous(), every_slot, right=True) + counts[:, :1] - 1
