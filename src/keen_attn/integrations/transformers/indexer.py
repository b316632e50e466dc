"""The forward of a DSA model's indexer, on `ka.dsa_topk`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.integrations.transformers import caches
from keen_attn.integrations.transformers.choice import Lesson, Scorer, Settings, learning
from keen_attn.integrations.transformers.families import Family
from keen_attn.integrations.transformers.pools import Pooling, Pools, pool
from keen_attn.integrations.transformers.slots import Slots, compacted, look_up, rows_at, through_batch
from keen_attn.ops.pooled import range_ids

Angles = tuple[Tensor, Tensor]  # cos and sin, each [B or 1, S, size], with equal halves


def rotate(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """RoPE of `[B, S, H, size]`. A pair is two neighbours, or one feature of each half. It ends up split."""
    half = x.shape[-1] // 2
    if half == 0:
        return x
    cos, sin = (part[:, :, None, :half] for part in angles)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def forward(
    indexer: Any,
    family: Family,
    settings: Settings,
    x: Tensor,
    q_input: Tensor,
    angles: Angles,
    slots: Slots,
    cache: Any,
    positions: Tensor | None,
    lesson: Lesson | None,
) -> Any:
    """int32 `[B, S, topk]`: the places of each query's keys in its sequence, or -1. None in the warm-up.

    With a lesson, the result is that and the loss.
    """
    with learning(lesson):
        x = x.detach()
        q, k, weights = _project(indexer, family, x, q_input.detach(), angles, positions)
        if family.pooled:
            states = torch.cat([k, F.linear(x, indexer.index_kpool_compress_gate)], -1)
            merge = partial(_merge, indexer.index_kpool_compress_ape)
            how = Pooling(indexer.index_kpool, False, merge, settings.group, indexer.layer_idx, "indexer")
            ids, loss = _among_pools(
                indexer, settings, q, pool(states, slots, cache, how), weights, slots, lesson
            )
        else:
            scorer = Scorer(q, _all_keys(k, slots, cache, indexer.layer_idx), weights, slots.bounds)
            ids, loss = _among_tokens(indexer, settings, scorer, slots, lesson)
    return ids if lesson is None else (ids, loss)


def _project(
    indexer: Any, family: Family, x: Tensor, q_input: Tensor, angles: Angles, positions: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if family.index_norm is not None:
        q_input = getattr(indexer, family.index_norm)(q_input)
    q = indexer.wq_b(q_input).unflatten(-1, (-1, indexer.head_dim))
    if family.by_position:
        q = indexer.softmax_scaling(q, positions, head_dim_first=False)
    k = indexer.k_norm(indexer.wk(x).to(indexer.k_norm.weight.dtype)).to(x.dtype)

    size = indexer.qk_rope_head_dim if getattr(indexer, "use_rope", True) else 0
    first = indexer.head_dim - size if family.index_rope_last else 0

    def turned(heads: Tensor) -> Tensor:
        part = rotate(heads[..., first : first + size], angles, family.index_interleaved)
        return torch.cat([heads[..., :first], part, heads[..., first + size :]], -1)

    weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)).float()
    return (
        turned(q),
        turned(k[:, :, None])[:, :, 0],
        weights * (indexer.softmax_scale * indexer.n_heads**-0.5),
    )


def _all_keys(k: Tensor, slots: Slots, cache: Any, layer: int) -> Tensor:
    """Every key so far, in the order of the slots."""
    if slots.counts is None:
        k = k if cache is None else caches.update_indexer(cache, layer, k)
        return caches.with_room(k) if slots.places is None else slots.gather(k)
    queries, k = k.shape[1], compacted(k, slots.counts)
    return (
        k
        if cache is None
        else caches.with_room(caches.update_compressed(cache, layer, k, slots.counts, queries))
    )


def _among_tokens(
    indexer: Any, settings: Settings, scorer: Scorer, slots: Slots, lesson: Lesson | None
) -> tuple[Tensor | None, Tensor | None]:
    backend, (batch, keys, _) = settings.indexer_backend, scorer.k.shape
    ids = None if settings.stage == "warmup" else scorer.choose(indexer.index_topk, backend)
    loss = None if lesson is None else scorer.loss(lesson, ids, slots.real, backend)
    if ids is None:
        return None, loss
    if slots.places is None:
        return look_up(torch.arange(keys, device=ids.device).expand(batch, keys), ids), loss
    return look_up(F.pad(slots.places, (0, keys - slots.places.shape[1])), ids), loss


def _merge(bias: Tensor, groups: Tensor, positions: Tensor) -> Tensor:
    k, gates = groups.chunk(2, -1)
    return (k * (gates.float() + bias.float()).softmax(2).to(k.dtype)).sum(2)


def _among_pools(
    indexer: Any,
    settings: Settings,
    q: Tensor,
    pools: Pools,
    weights: Tensor,
    slots: Slots,
    lesson: Lesson | None,
) -> tuple[Tensor | None, Tensor | None]:
    """A chosen pool brings all its tokens. In the loss each of them has its pool's key."""
    assert slots.places is not None
    size, backend, ids, loss = indexer.index_kpool, settings.indexer_backend, None, None
    steps = torch.arange(size, dtype=torch.int32, device=q.device)
    members = (pools.firsts[..., None] + steps).flatten(1)
    if settings.stage != "warmup":
        chosen = Scorer(q, pools.keys, weights, pools.bounds).choose(indexer.index_topk // size, backend)
        ids = (chosen[..., None] * size + steps).flatten(2).clamp(min=-1)
    if lesson is not None:
        scorer = Scorer(q, pools.keys.repeat_interleave(size, 1), weights, pools.bounds * size)
        loss = scorer.loss(
            Lesson(lesson.q, rows_at(lesson.k, members), lesson.scale), ids, slots.real, backend
        )
    if ids is None:
        return None, loss
    ids = look_up(rows_at(slots.places, members), ids)
    if indexer.index_kpool_always_select_tail:
        starts, ends = slots.bounds.flatten(0, 1).unbind(1)
        tail = range_ids(ends - (ends - starts) % size, ends, size - 1).unflatten(0, q.shape[:2])
        ids = torch.cat([look_up(slots.places, through_batch(tail, slots.places.shape[1])), ids], -1)
    return ids, loss
