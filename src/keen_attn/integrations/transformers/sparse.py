"""`use_sparse_kernels`: the attention of a DSA model, on `ka.sparse_mla`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from keen_attn.errors import UnsupportedError
from keen_attn.integrations.transformers import caches, indexer
from keen_attn.integrations.transformers.attention import register
from keen_attn.integrations.transformers.options import refuse_others
from keen_attn.integrations.transformers.packing import NAME, may_be_packed
from keen_attn.integrations.transformers.visibility import Visibility
from keen_attn.ops import context_parallel
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.sparse import sparse_mla

_Model = TypeVar("_Model", bound=nn.Module)


class _Family(NamedTuple):
    interleaved: bool  # the layout of the indexer's RoPE; the attention's is always interleaved
    shares_ids: bool  # a layer returns its ids, for later layers that have no indexer


_FAMILIES = {
    "GlmMoeDsaAttention": _Family(interleaved=True, shares_ids=True),
    "DeepseekV32Attention": _Family(interleaved=False, shares_ids=False),
}


def use_sparse_kernels(
    model: _Model, indexer_backend: Backend = "auto", attention_backend: Backend = "auto"
) -> _Model:
    """Run the DSA layers of a GLM or DeepSeek-V3.2 model on `ka.dsa_topk` and `ka.sparse_mla`.

    Parameters and the state dict stay as they are. A later call changes the backends.

    Args:
        model: the model, or any module that holds it. It is changed in place, and returned.
        indexer_backend: the `backend` of `ka.dsa_topk`.
        attention_backend: the `backend` of `ka.sparse_mla`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_backend(indexer_backend, "indexer_backend")
    check_backend(attention_backend, "attention_backend")
    layers: list[tuple[Any, _Family]] = [
        (module, _FAMILIES[kind.__name__])
        for module in model.modules()
        for kind in type(module).__mro__
        if kind.__name__ in _FAMILIES
    ]
    if not layers:
        raise ValueError(
            f"model must hold a {' or a '.join(_FAMILIES)}, got a {type(model).__name__} with neither"
        )

    for layer, family in layers:
        counted = indexer.counts_tokens(layer)
        if not counted:  # the model would build a full mask before its first layer
            if NAME not in AttentionInterface():
                register()
            layer.config._attn_implementation = NAME
        _replace_forward(layer, _forward, family.shares_ids, counted, attention_backend)
        if layer.indexer is not None:
            _replace_forward(layer.indexer, indexer.forward, family.interleaved, indexer_backend)
    return model


def _replace_forward(module: nn.Module, forward: Callable[..., Any], *settings: object) -> None:
    # accelerate wraps the forward of a module that it places or offloads, and calls this attribute.
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    setattr(module, name, partial(forward, module, *settings))


def _forward(
    layer: Any,
    shares_ids: bool,
    counted: bool,
    backend: Backend,
    /,
    hidden_states: Tensor,
    position_embeddings: indexer.Angles,
    attention_mask: Any,
    cache: Any = None,
    past_key_values: Any = None,
    prev_topk_indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor | None, ...]:
    refuse_others(others)
    if layer.training and layer.attention_dropout != 0:
        raise UnsupportedError(f"sparse MLA has no dropout, got attention_dropout={layer.attention_dropout}")
    if context_parallel.active():
        raise UnsupportedError("use_sparse_kernels cannot attend across the ranks of context_parallel")
    _check_mask(attention_mask, counted)
    cache = past_key_values if cache is None else cache
    batch, queries, _ = hidden_states.shape
    rank, plain = layer.kv_lora_rank, layer.qk_nope_head_dim

    joint = layer.kv_a_proj_with_mqa(hidden_states)
    latent = layer.kv_a_layernorm(joint[..., :rank])[:, None]
    turned = indexer.rotate(joint[:, :, None, rank:], position_embeddings, True).transpose(1, 2)
    if cache is not None:
        latent, turned = caches.update(cache, layer.layer_idx, latent, turned)
    keys = latent.shape[2]

    q_latent = layer.q_a_layernorm(layer.q_a_proj(hidden_states))
    if layer.indexer is not None:
        if cu_seq_lens_q is not None and not counted:
            attention_mask = attention_mask.within(cu_seq_lens_q, cu_seq_lens_k, batch, queries, keys)
        positions = position_ids if may_be_packed(position_ids, batch, queries) else None
        ids = layer.indexer(hidden_states, q_latent, position_embeddings, attention_mask, cache, positions)
    elif prev_topk_indices is None:
        raise ValueError(f"layer {layer.layer_idx} has no indexer, so it needs an earlier layer with one")
    else:
        ids = prev_topk_indices
    kv, rows = _joined(latent[:, 0], turned[:, 0], ids, cache is not None)

    # Every head's keys and values are linear in `latent`. So queries move into its space, and results out.
    expansion = _matrix(layer.kv_b_proj, latent).unflatten(0, (-1, plain + layer.v_head_dim))
    q = layer.q_b_proj(q_latent).unflatten(-1, (-1, layer.qk_head_dim))
    absorbed = torch.einsum("bshd,hdr->bshr", q[..., :plain], expansion[:, :plain])
    q = torch.cat([absorbed, indexer.rotate(q[..., plain:], position_embeddings, True).to(q.dtype)], -1)
    out, _ = sparse_mla(
        q.flatten(0, 1),
        kv,
        rows,
        scale=layer.scaling,
        value_dim=rank,
        backend=backend,
    )
    out = layer.o_proj(torch.einsum("thr,hdr->thd", out, expansion[:, plain:]).reshape(batch, queries, -1))
    return (out, None, ids) if shares_ids else (out, None)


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


def _check_mask(mask: object, counted: bool) -> None:
    if counted and isinstance(mask, Tensor) and mask.ndim <= 2:
        return
    if not counted and isinstance(mask, Visibility):
        return
    got = f"shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    raise UnsupportedError(
        f"use_sparse_kernels needs the model's attention_mask to be [B, S] or None, but a layer got {got}. "
        "If the attention implementation has been changed since, call use_sparse_kernels again"
    )


def _matrix(projection: nn.Module, like: Tensor) -> Tensor:
    """The `[outputs, inputs]` matrix of `kv_b_proj`, whatever adapts, quantizes or shards it."""
    hooked = projection._forward_pre_hooks or projection._forward_hooks or hasattr(projection, "_old_forward")
    if type(projection) is nn.Linear and projection.bias is None and not hooked:
        return projection.weight
    for part in projection.modules():
        if isinstance(part, nn.Dropout) and part.training and part.p > 0:
            raise UnsupportedError(
                f"kv_b_proj must be linear to be absorbed, got a dropout of {part.p} in it"
            )
        if isinstance(part, nn.Linear) and part.bias is not None:
            raise UnsupportedError("kv_b_proj must be linear to be absorbed, got a bias in it")
    return projection(torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)).T
