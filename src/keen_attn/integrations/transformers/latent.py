"""The forward of a DSA layer with latent attention: on `ka.sparse_mla`, or densely in the warm-up."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from keen_attn.errors import UnsupportedError
from keen_attn.integrations.transformers import caches
from keen_attn.integrations.transformers.choice import Lesson, Settings
from keen_attn.integrations.transformers.documents import Marks
from keen_attn.integrations.transformers.families import Family
from keen_attn.integrations.transformers.indexer import Angles, rotate
from keen_attn.integrations.transformers.options import refuse_others
from keen_attn.integrations.transformers.slots import Slots, by_counts, by_ranges, rises_of
from keen_attn.integrations.transformers.training import Losses, check_collected
from keen_attn.integrations.transformers.visibility import Visibility, check_flattened
from keen_attn.masks import Intervals
from keen_attn.ops import context_parallel
from keen_attn.ops.modes import inside_autograd_function
from keen_attn.ops.softmax import attention
from keen_attn.ops.sparse import sparse_mla


def forward(
    layer: Any,
    family: Family,
    settings: Settings,
    /,
    hidden_states: Tensor,
    position_embeddings: Angles,
    attention_mask: Any,
    cache: Any = None,
    past_key_values: Any = None,
    prev_topk_indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    shared_kv_states: Any = None,
    indexer_losses: Losses | None = None,
    document_marks: Marks | None = None,
    **others: Any,
) -> tuple[Tensor | None, ...]:
    check_call(layer, others)
    check_mask(attention_mask, settings.counted)
    cache, angles = past_key_values if cache is None else cache, position_embeddings
    dense, plain, ids = settings.stage == "warmup", layer.qk_nope_head_dim, prev_topk_indices
    if layer.indexer is None and ids is None and not dense:
        raise ValueError(f"layer {layer.layer_idx} has no indexer, so it needs an earlier layer with one")
    if _is_given(layer.kv_b_proj, "alora_offsets"):
        raise UnsupportedError(
            "kv_b_proj must treat all tokens alike, got an activated LoRA. Leave it out of target_modules"
        )

    latent, turned = _keys(layer, family, hidden_states, angles, cache, shared_kv_states)
    q, index_input, gate = family.queries(layer, hidden_states)
    if family.by_position:
        q = layer.softmax_scaling(q, position_ids, head_dim_first=False)
    q, q_turned = q[..., :plain], rotate(q[..., plain:], angles, family.interleaved)
    if dense or layer.indexer is not None:
        marks = Marks(position_ids, masked=True) if document_marks is None else document_marks
        slots = _slots(attention_mask, q, latent.shape[1], marks, cache, cu_seq_lens_q, cu_seq_lens_k)

    if dense:
        k, v = _expanded(layer, slots.gather(latent), slots.gather(turned))
    else:
        # Each head's keys and values are linear in `latent`. Queries move into its space, and results out.
        expansion = _matrix(layer.kv_b_proj, latent).unflatten(-2, (-1, plain + layer.v_head_dim))
        q = torch.einsum("...shd,...hdr->...shr", q, expansion[..., :plain, :])
    q = torch.cat([q, q_turned], -1)

    if layer.indexer is not None:
        arguments = hidden_states, index_input, angles, slots, cache, position_ids
        if indexer_losses is None:
            check_collected(layer, settings.stage)
            ids = layer.indexer(*arguments, None)
        else:
            keys = k.detach() if dense else slots.gather(torch.cat([latent, turned], -1).detach())
            ids, loss = layer.indexer(*arguments, Lesson(q.detach(), keys, layer.scaling))
            indexer_losses.found.append(loss)

    options: dict[str, Any] = {"scale": layer.scaling, "backend": settings.attention_backend}
    options["sink"] = layer.sinks if family.sinks else None
    if dense:
        heads = (x.transpose(1, 2) for x in (q, k, v))
        out = attention(*heads, mask=Intervals(slots.bounds[:, :, None]), **options).transpose(1, 2)
    else:
        assert ids is not None
        kv, rows = _joined(latent, turned, ids, cache is not None)
        out, _ = sparse_mla(q.flatten(0, 1), kv, rows, value_dim=layer.kv_lora_rank, **options)
        out = torch.einsum("...shr,...hdr->...shd", out.unflatten(0, q.shape[:2]), expansion[..., plain:, :])
    if gate is not None:
        out = (out * gate.sigmoid()).to(out.dtype)
    out = layer.o_proj(out.flatten(2))
    return (out, None, ids) if family.shares_ids else (out, None)


def check_call(layer: Any, others: dict[str, Any]) -> None:
    refuse_others(others)
    if layer.training and layer.attention_dropout != 0:
        raise UnsupportedError(f"sparse MLA has no dropout, got attention_dropout={layer.attention_dropout}")
    if context_parallel.active():
        raise UnsupportedError("use_sparse_kernels cannot attend across the ranks of context_parallel")


def check_mask(mask: object, counted: bool) -> None:
    if counted and isinstance(mask, Tensor) and mask.ndim <= 2:
        return
    if not counted and isinstance(mask, Visibility):
        return
    got = f"shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    raise UnsupportedError(
        f"use_sparse_kernels needs the model's attention_mask to be [B, S] or None, but a layer got {got}. "
        "If the attention implementation has been changed since, call use_sparse_kernels again"
    )


def _slots(
    mask: Any, q: Tensor, keys: int, marks: Marks, cache: Any, cu_q: Tensor | None, cu_k: Tensor | None
) -> Slots:
    batch, queries = q.shape[:2]
    if isinstance(mask, Visibility):
        seen = mask if cu_q is None else mask.within(cu_q, cu_k, batch, queries, keys)
        return by_ranges(seen, batch, queries, keys, q.device)
    if cu_q is not None:
        check_flattened(batch, queries, keys)
    if queries == 1 or marks.positions is None:
        return by_counts(mask, queries, None)
    return by_counts(mask, queries, marks.begins(rises_of(mask, queries) > 0, cache is not None))


def _keys(
    layer: Any, family: Family, x: Tensor, angles: Angles, cache: Any, shared: Any
) -> tuple[Tensor, Tensor]:
    """The latent and the turned part of every key so far, each `[B, K, size]`."""
    if family.shares_keys and (layer.is_kv_shared_layer or layer.store_full_length_kv):
        _refuse_reentrant(layer)
    if family.shares_keys and layer.is_kv_shared_layer:
        latent, turned = shared[layer._key_source]
        return latent[:, 0], turned[:, 0]
    joint, rank = layer.kv_a_proj_with_mqa(x), layer.kv_lora_rank
    latent, turned = family.keys(layer, joint[..., :rank], joint[..., rank:])
    turned = rotate(turned[:, :, None].to(latent.dtype), angles, family.interleaved)
    latent, turned = latent[:, None], turned.transpose(1, 2)
    if cache is not None:
        latent, turned = caches.update(cache, layer.layer_idx, latent, turned)
    if family.shares_keys and layer.store_full_length_kv:
        shared[layer.layer_idx] = latent, turned  # kept apart, since a checkpoint reads them after later ones
    return latent[:, 0], turned[:, 0]


def key_source(layer: Any) -> int:
    """The layer whose keys this one shares: the latest to store any of its kind, with RoPE or without."""
    modes, kinds = layer.config.kv_sharing_modes, layer.config.no_rope_layers
    stored = (i for i in range(layer.layer_idx) if modes[i] == "store" and kinds[i] == layer.use_rope)
    return max(stored, default=layer.config.kv_source_layers[layer.layer_idx])


def _refuse_reentrant(layer: nn.Module) -> None:
    """Such a checkpoint runs its layer in an autograd function."""
    if layer.training and not is_compiling() and not torch.is_grad_enabled() and inside_autograd_function():
        raise UnsupportedError(
            "layers that share their keys would lose those keys' gradients under reentrant checkpointing. "
            "Checkpoint with use_reentrant=False"
        )


def _expanded(layer: Any, latent: Tensor, turned: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's own keys and values."""
    plain = layer.qk_nope_head_dim
    both = layer.kv_b_proj(latent).unflatten(-1, (-1, plain + layer.v_head_dim))
    turned = turned[:, :, None].expand(-1, -1, both.shape[2], -1).to(both.dtype)
    return torch.cat([both[..., :plain], turned], -1), both[..., plain:]


def _joined(latent: Tensor, turned: Tensor, ids: Tensor, cached: bool) -> tuple[Tensor, Tensor]:
    """The `kv` and `ids` of `ka.sparse_mla`. A few queries take only their own keys out of a long cache."""
    (batch, queries, topk), rows = ids.shape, ids
    sequences = torch.arange(batch, device=ids.device, dtype=ids.dtype)[:, None, None]
    if cached and queries * topk < latent.shape[1]:
        latent, turned = (x[sequences, ids].flatten(1, 2) for x in (latent, turned))
        rows = torch.arange(queries * topk, device=ids.device, dtype=ids.dtype).view(queries, topk)
    if batch > 1 or rows is not ids:
        rows = torch.where(ids < 0, ids, rows + sequences * latent.shape[1])
    return torch.cat([latent, turned], -1).flatten(0, 1), rows.flatten(0, 1)


def _matrix(projection: nn.Module, like: Tensor) -> Tensor:
    """The `[outputs, inputs]` matrix of `kv_b_proj`, whatever adapts, quantizes or shards it.

    Where each sequence of `like` has an adapter of its own, each gets a matrix.
    """
    hooked = projection._forward_pre_hooks or projection._forward_hooks or hasattr(projection, "_old_forward")
    if type(projection) is nn.Linear and projection.bias is None and not hooked:
        return projection.weight
    for part in projection.modules():
        if isinstance(part, nn.Dropout) and part.training and part.p > 0:
            raise UnsupportedError(
                f"kv_b_proj must be linear to be absorbed, got a dropout of {part.p} in it. "
                "Set lora_dropout=0, or leave kv_b_proj out of target_modules"
            )
        if isinstance(part, nn.Linear) and part.bias is not None:
            raise UnsupportedError("kv_b_proj must be linear to be absorbed, got a bias in it")
    identity = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    if _is_given(projection, "adapter_names"):
        identity = identity.repeat(like.shape[0], 1, 1)
    return projection(identity).mT


def _is_given(projection: nn.Module, keyword: str) -> bool:
    """Whether PEFT hands a keyword to the adapters in this call, which it does with a hook."""
    hooks = [hook for part in projection.modules() for hook in part._forward_pre_hooks.values()]
    return any(isinstance(hook, partial) and keyword in hook.keywords for hook in hooks)
