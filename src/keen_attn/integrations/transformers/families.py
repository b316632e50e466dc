"""How the models with latent attention and an indexer differ. A new one is an entry in `FAMILIES`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keen_attn.errors import UnsupportedError

# Each of these takes a layer and its input. It gives the queries `[B, S, H, D]`, what the indexer makes its
# own queries of, and the logits `[B, S, H, Dv or 1]` of any gate on the heads' results.
Queries = tuple[Tensor, Tensor, Tensor | None]


def _low_rank(layer: Any, x: Tensor) -> Queries:
    latent = layer.q_a_layernorm(layer.q_a_proj(x))
    return _heads(layer, layer.q_b_proj(latent)), latent, None


def _gated(layer: Any, x: Tensor) -> Queries:
    return *_low_rank(layer, x)[:2], layer.gate_proj(x).unflatten(-1, (-1, layer.v_head_dim))


def _with_fused_gate(layer: Any, x: Tensor) -> Queries:
    latent = layer.q_a_layernorm(raw := layer.q_a_proj(x))
    both = layer.q_gate_proj(torch.cat([latent, raw], -1))
    both = both.unflatten(-1, (-1, layer.qk_head_dim + layer.v_head_dim))
    return both[..., : layer.qk_head_dim], latent, both[..., layer.qk_head_dim :].float()


def _rescaled(layer: Any, x: Tensor) -> Queries:
    latent = layer.q_a_layernorm(layer.q_a_proj(x)) * layer.q_lora_scale
    return _heads(layer, layer.q_b_proj(latent)), latent, layer.g_proj(x)[..., None]


def _direct(layer: Any, x: Tensor) -> Queries:
    return _heads(layer, layer.q_proj(x)), x, None


def _heads(layer: Any, q: Tensor) -> Tensor:
    return q.unflatten(-1, (-1, layer.qk_head_dim))


# These take the two parts of the keys as they are projected, and give them ready for RoPE.


def _normed_keys(layer: Any, latent: Tensor, turned: Tensor) -> tuple[Tensor, Tensor]:
    return layer.kv_a_layernorm(latent), turned


def _rescaled_keys(layer: Any, latent: Tensor, turned: Tensor) -> tuple[Tensor, Tensor]:
    return layer.kv_a_layernorm(latent) * layer.kv_lora_scale, layer.k_rope_only_layernorm(turned)


class Family(NamedTuple):
    queries: Callable[[Any, Tensor], Queries] = _low_rank
    keys: Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]] = _normed_keys
    interleaved: bool = True  # the layout of the attention's RoPE
    index_interleaved: bool = True  # and of the indexer's
    index_rope_last: bool = False  # the indexer turns its last features, not its first
    index_norm: str | None = None  # the indexer's module that comes before its `wq_b`
    by_position: bool = False  # a `softmax_scaling` multiplies the queries of the layer and of its indexer
    sinks: bool = False
    pooled: bool = False  # the indexer chooses among pools of `index_kpool` tokens
    shares_ids: bool = False  # a layer returns its ids, for later layers that have no indexer
    shares_keys: bool = False  # some layers leave their keys in `shared_kv_states`, and others use those
    mixed: bool = False  # a layer with no indexer attends densely, through the attention interface


_HUNYUAN = Family(_gated, index_rope_last=True, sinks=True, shares_ids=True)

# By the name of the attention's class.
FAMILIES = {
    "GlmMoeDsaAttention": Family(shares_ids=True),
    "DeepseekV32Attention": Family(index_interleaved=False),
    "AXK2Attention": Family(_with_fused_gate, index_interleaved=False),
    "Dots3NoteTextAttention": Family(_rescaled, _rescaled_keys, mixed=True),
    "Glm5NextTextAttention": Family(pooled=True, shares_ids=True),
    "HYV4Attention": _HUNYUAN,
    "HYV4VLAttention": _HUNYUAN,
    "MistralLarge4TextAttention": Family(
        _direct, index_norm="q_input_norm", by_position=True, shares_ids=True, shares_keys=True
    ),
}

# What differs in the releases of transformers whose masks are no running counts.
EARLIER = {"HYV4Attention": _HUNYUAN._replace(interleaved=False, index_interleaved=False)}


def refuse_separate_values(layer: Any) -> None:
    """Raise for a layer that has an indexer and no latent attention."""
    if getattr(layer, "indexer", None) is not None and hasattr(layer, "v_proj"):
        raise UnsupportedError(
            f"{type(layer).__name__} has separate keys and values, and keen_attn's sparse attention needs "
            'one latent row for both. Load the model with attn_implementation="sdpa" or "eager"'
        )
