"""The forwards of DeepSeek-V4's attention, where one softmax covers a window, a sink and pooled keys."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from keen_attn.integrations.transformers.choice import Lesson, Scorer, Settings, learning
from keen_attn.integrations.transformers.indexer import Angles
from keen_attn.integrations.transformers.latent import check_call, check_mask
from keen_attn.integrations.transformers.pools import Pooling, Pools, pool
from keen_attn.integrations.transformers.slots import Slots, by_counts, by_ranges, rows_at, through_batch
from keen_attn.integrations.transformers.training import Losses, check_collected
from keen_attn.masks import Intervals
from keen_attn.ops.pooled import range_ids
from keen_attn.ops.ranges import causal_ranges
from keen_attn.ops.softmax import attention
from keen_attn.ops.sparse import sparse_mla


def forward(
    layer: Any,
    settings: Settings,
    /,
    hidden_states: Tensor,
    position_embeddings: dict[str, Angles],
    position_ids: Tensor,
    attention_mask: dict[str, Any],
    cache: Any = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    indexer_losses: Losses | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    check_call(layer, others)
    check_mask(seen := attention_mask["sliding_attention"], counted=False)
    (batch, queries, _), (cos, sin) = hidden_states.shape, position_embeddings[layer.rope_layer_type]
    if cu_seq_lens_q is not None and layer.compressor is not None:
        # Pools count from their document's start, and the model's default positions do not.
        starts, ends = causal_ranges(cu_seq_lens_q, queries)
        position_ids = (ends - starts - 1).clamp(min=0)[None].to(hidden_states.device)
        cos, sin = layer.compressor.rotary_emb(
            hidden_states, position_ids=position_ids, layer_type="compress"
        )
    q_input = layer.q_a_norm(layer.q_a_proj(hidden_states))
    q = _rotate(layer.q_b_norm(layer.q_b_proj(q_input).unflatten(-1, (-1, layer.head_dim))), cos, sin)
    kv = _rotate(layer.kv_norm(layer.kv_proj(hidden_states))[:, :, None], cos, sin).transpose(1, 2)
    kv = (kv if cache is None else cache.update(kv, kv, layer.layer_idx)[0])[:, 0]

    if cu_seq_lens_q is not None:
        seen = seen.within(cu_seq_lens_q, cu_seq_lens_k, batch, queries, kv.shape[1])
    window = by_ranges(seen, batch, queries, kv.shape[1], q.device)
    kv, ids, pools, chosen = window.gather(kv), _ids(window.bounds, layer.sliding_window), None, None
    options: dict[str, Any] = {"scale": layer.scaling, "backend": settings.attention_backend}

    if (compressor := layer.compressor) is not None:
        # A document begins at a token whose window, padding included, holds nothing before it.
        first, end = seen.to(q.device).ranges(queries, kv.shape[1], q.device).unbind(-1)
        begins = end - first <= 1 if layer.sliding_window > 1 else None
        slots = by_counts(attention_mask["compression"], queries, begins)
        pools = compressor(hidden_states, slots, cache)
        arguments = hidden_states, q_input, position_ids, slots, cache
        if indexer_losses is not None:
            lse = _attend(q.detach(), kv.detach(), ids, options)[1].logaddexp(layer.sinks.detach().float())
            chosen, loss = compressor.indexer(
                *arguments, Lesson(q.detach(), pools.keys.detach(), layer.scaling, lse)
            )
            indexer_losses.found.append(loss)
        elif compressor.indexer is not None:
            check_collected(layer, settings.stage)
            chosen = compressor.indexer(*arguments, None)
        else:
            chosen = _ids(pools.bounds, pools.keys.shape[1])

    options["sink"], tokens = layer.sinks, kv.shape[1]
    if pools is None:
        out = _attend(q, kv, ids, options)[0]
    elif chosen is not None:
        keys, rows, count = pools.keys, chosen, queries * chosen.shape[2]
        if cache is not None and count < keys.shape[1]:  # a few queries take only their own out of the cache
            keys = rows_at(keys, chosen.flatten(1))
            rows = torch.arange(count, device=q.device, dtype=chosen.dtype).view(queries, -1)
        ids = torch.cat([ids, torch.where(chosen < 0, -1, rows + tokens)], -1)
        out = _attend(q, torch.cat([kv, keys], 1), ids, options)[0]
    else:  # the warm-up, where ids for all keys would take too much memory
        kv = torch.cat([kv, pools.keys], 1)[:, None]
        mask = Intervals(torch.stack([window.bounds, pools.bounds + tokens], 2))
        out = attention(q.transpose(1, 2), kv, kv, mask=mask, **options).transpose(1, 2)
    groups = _rotate(out, cos, -sin).reshape(batch, queries, layer.config.o_groups, -1)
    return layer.o_b_proj(layer.o_a_proj(groups).flatten(2)), None


def _attend(q: Tensor, kv: Tensor, ids: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    rows = through_batch(ids, kv.shape[1]).flatten(0, 1)
    out, lse = sparse_mla(q.flatten(0, 1), kv.flatten(0, 1), rows, value_dim=q.shape[3], **options)
    return out.unflatten(0, q.shape[:2]), lse


def compressor_forward(compressor: Any, settings: Settings, x: Tensor, slots: Slots, cache: Any) -> Pools:
    return _pool(compressor, settings, x, slots, cache, compressor.indexer is not None, "compressor")


def indexer_forward(
    indexer: Any,
    settings: Settings,
    x: Tensor,
    q_input: Tensor,
    positions: Tensor,
    slots: Slots,
    cache: Any,
    lesson: Lesson | None,
) -> Any:
    """As `indexer.forward`, with ids of pooled keys."""
    with learning(lesson):
        x, backend, scores = x.detach(), settings.indexer_backend, indexer.scorer
        pools = _pool(indexer, settings, x, slots, cache, True, "indexer")
        q = indexer.q_b_proj(q_input.detach()).unflatten(-1, (-1, indexer.head_dim))
        q = _rotate(q, *indexer.rotary_emb(x, position_ids=positions, layer_type="compress"))
        weights = scores.weights_proj(x).float() * (scores.softmax_scale * scores.weights_scaling)
        scorer = Scorer(q, pools.keys, weights, pools.bounds)
        ids = None if settings.stage == "warmup" else scorer.choose(indexer.index_topk, backend)
        loss = None if lesson is None else scorer.loss(lesson, ids, slots.real, backend)
    if ids is not None:
        ids = torch.where(ids < 0, ids, ids % pools.keys.shape[1])
    return ids if lesson is None else (ids, loss)


def _ids(bounds: Tensor, count: int) -> Tensor:
    return range_ids(bounds[..., 0].flatten(), bounds[..., 1].flatten(), count).unflatten(0, bounds.shape[:2])


def _pool(
    module: Any, settings: Settings, x: Tensor, slots: Slots, cache: Any, overlaps: bool, name: str
) -> Pools:
    merge = partial(_merge, module, overlaps)
    how = Pooling(module.compress_rate, overlaps, merge, settings.group, module.layer_idx, name)
    return pool(torch.cat([module.kv_proj(x), module.gate_proj(x)], -1), slots, cache, how)


def _merge(module: Any, overlaps: bool, groups: Tensor, positions: Tensor) -> Tensor:
    """With an overlap, the first half of a token's features goes to the next pool, the rest to its own."""
    (values, gates), size, width = groups.chunk(2, -1), module.compress_rate, module.head_dim
    if overlaps:
        before = gates[:, :, :size, :width] + module.position_bias[:, :width]
        before = before.masked_fill(positions[..., None, None] <= 0, float("-inf"))
        gates = torch.cat([before, gates[:, :, size:, width:] + module.position_bias[:, width:]], 2)
        values = torch.cat([values[:, :, :size, :width], values[:, :, size:, width:]], 2)
    else:
        gates = gates + module.position_bias
    keys = module.kv_norm((values * gates.float().softmax(2).to(values.dtype)).sum(2))
    angles = module.rotary_emb(keys, position_ids=positions, layer_type="compress")
    return _rotate(keys[:, :, None], *angles)[:, :, 0]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE of the last features of `[B, S, H, D]`. Pairs are neighbours, and stay where they are."""
    size = cos.shape[-1]
    a, b = x[..., -size:].float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[:, :, None, ::2], sin[:, :, None, ::2]
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    return torch.cat([x[..., :-size], turned.to(x.dtype)], -1)
