"""`attn_implementation="keen"`: the attention interface of transformers as a call of `ka.attention`."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from keen_attn.errors import UnsupportedError
from keen_attn.integrations.transformers import adapting, batching, packing
from keen_attn.integrations.transformers.families import refuse_separate_values
from keen_attn.integrations.transformers.masks import describe
from keen_attn.integrations.transformers.options import ignore, refuse_others
from keen_attn.integrations.transformers.packing import NAME
from keen_attn.integrations.transformers.visibility import Visibility, band, without_padding
from keen_attn.masks import Intervals
from keen_attn.ops import context_parallel
from keen_attn.ops.backends import Backend
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.sdpa import local_attention, unexpanded
from keen_attn.ops.softmax import Precision, attention, attention_packed, check_options

_Mask = Visibility | Tensor | None


def register(
    *, backend: Backend = "auto", precision: Precision = "high", ignore_keywords: Iterable[str] = ()
) -> None:
    """Make `attn_implementation="keen"` available. A later call changes the options for every model.

    Args:
        backend: as in `ka.attention`. `"auto"` also hands fp32 on a GPU to PyTorch's SDPA, unless it has a
            soft cap or sinks. `"cute"` is strict: a call runs a kernel or raises `ka.UnsupportedError`.
        precision: as in `ka.attention`.
        ignore_keywords: keywords that a model hands to its layers, and that mean nothing to attention. Any
            other that keen-attn does not know raises, since it might change the scores.
    """
    check_options(None, precision, False, backend)
    ignore(ignore_keywords)
    AttentionInterface.register(NAME, partial(_forward, backend, precision))
    AttentionMaskInterface.register(NAME, describe)
    packing.watch_positions()
    batching.admit()
    adapting.watch_models()


def _forward(
    backend: Backend,
    precision: Precision,
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    patch_offsets: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`[B, H, S, D]` operands give `[B, S, H, Dv]`. A mask, if there is one, holds causality and window."""
    if "write_index" in others:
        refuse_others({"position_bias": position_bias, "dropout": dropout != 0})
        shared: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sink": s_aux, "backend": backend}
        shared["deterministic"] = bool(deterministic)
        out = batching.attend(shared, module, query, key, value, cu_seq_lens_q, cu_seq_lens_k, **others)
        return out, None
    if others.get("indices") is not None or others.get("block_indices") is not None:
        refuse_separate_values(module)
    refuse_others(others)
    options: dict[str, Any] = {"scale": scaling, "dropout_p": dropout}
    options |= {"precision": precision, "backend": backend}
    if patch_offsets is not None:
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        out = attention_packed(q, k, v, patch_offsets, deterministic=bool(deterministic), **options)
        return out[None], None
    if any_autocast():
        query, key, value = autocast(query), autocast(key), autocast(value)
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries, which the whole batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    queries, keys, device = query.shape[2], key.shape[2], query.device
    causal = _is_causal(module, is_causal, attention_mask)
    if not (causal or _reads_text(module)):  # a model hands its text's keywords to its other encoders too
        position_ids = cu_seq_lens_q = None

    shards = None
    if context_parallel.active():
        shards = _shards(query, key, causal, attention_mask, position_bias)
        is_placed = isinstance(attention_mask, Visibility) and attention_mask.placed
        if position_ids is not None and position_ids.ndim == 2 and not is_placed:
            position_ids = shards.gather(position_ids)
        queries = keys = queries * shards.group.size()
        s_aux = None if s_aux is None else shards.own_heads(s_aux)

    seen = _visibility(attention_mask, causal, sliding_window, queries, keys, device)
    if cu_seq_lens_q is not None:
        seen = seen.within(cu_seq_lens_q, cu_seq_lens_k, query.shape[0], queries, keys)
    elif position_ids is not None and not seen.placed and queries == keys:
        seen = _apart(seen, position_ids, query.shape[0], queries)
    seen = seen.to(device)
    if shards is not None and not shards.trades(query.shape[1]):
        own = shards.positions(query.shape[2], device)
        seen = Visibility(bounds=seen.ranges(queries, keys, device)[:, own], valid=seen.valid)

    given, bias = _mask_and_bias(attention_mask, position_bias)
    if backend == "auto" and _suits_sdpa(query, softcap, s_aux):
        run = partial(_hand_over, seen, given, bias, options)
    else:
        options |= {"softcap": softcap, "bias": bias, "sink": s_aux, "deterministic": bool(deterministic)}
        run = partial(_attend, seen, given, options)
    out = run(query, key, value) if shards is None else shards.attend(run, query, key, value, dropout != 0)
    return out.transpose(1, 2).contiguous(), None


def _is_causal(module: nn.Module, is_causal: bool | None, mask: _Mask) -> bool:
    """The mask's word goes before the call's, and that before the layer's."""
    if isinstance(mask, Visibility) and mask.bounds is None:
        return mask.causal
    if mask is None and adapting.knows_only_eager(module):
        return False
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def _shards(
    query: Tensor, key: Tensor, causal: bool, mask: _Mask, position_bias: Tensor | None
) -> context_parallel.Shards:
    """How `context_parallel` has spread a call's tokens over the ranks."""
    if not causal or isinstance(mask, Tensor) or position_bias is not None or query.shape[2] != key.shape[2]:
        raise UnsupportedError(
            "context_parallel needs causal self-attention with no earlier keys in the cache, and no 4D "
            "mask, overlay or position bias"
        )
    return context_parallel.Shards.of(query.shape[2], query)


def _visibility(
    mask: _Mask, causal: bool, window: int | None, queries: int, keys: int, device: torch.device
) -> Visibility:
    """What each query sees, before packed documents are told apart."""
    if isinstance(mask, Visibility):
        mask.check_keys(keys)
        return mask
    if mask is None:
        return _unmasked(causal, window, queries, keys, device)
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor or None, got {type(mask).__name__}")
    return Visibility(placed=True)  # a full mask is the last word on positions


def _mask_and_bias(mask: _Mask, position_bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """A full boolean mask, and all that is added to the scores, a full float mask included."""
    bias = None if position_bias is None else unexpanded(position_bias)
    if not isinstance(mask, Tensor):
        return None, bias
    if not mask.is_floating_point():
        return mask, bias
    return None, unexpanded(mask) if bias is None else bias + unexpanded(mask)


def _suits_sdpa(query: Tensor, softcap: float | None, sink: Tensor | None) -> bool:
    """No kernel takes fp32, and on a GPU the torch backend would slow a whole model down."""
    return query.is_cuda and query.dtype == torch.float32 and softcap is None and sink is None


def _reads_text(module: nn.Module) -> bool:
    """Whether a layer's tokens are the model's text, and not the patches of an image or a sound."""
    config = getattr(module, "config", None)
    media = hasattr(config, "patch_size") or hasattr(config, "num_mel_bins")
    return config is None or (hasattr(config, "vocab_size") and not media)


def _apart(seen: Visibility, positions: Tensor, batch: int, queries: int) -> Visibility:
    """Separate packed documents in a model that shows its positions to its layers, and not to its mask."""
    if not packing.may_be_packed(positions, batch, queries):
        return seen
    documents = packing.find_documents(positions, seen.valid)
    return seen if documents is None else seen.confined(packing.document_bounds(documents, 0))


def _unmasked(causal: bool, size: int | None, queries: int, keys: int, device: torch.device) -> Visibility:
    """What a layer with no mask sees. As in SDPA, several causal queries start at the first key."""
    window = None if size is None else (size - 1, size - 1)
    if causal and queries != 1 and queries != keys:
        return Visibility(bounds=band(torch.arange(queries, device=device), keys, True, window))
    return Visibility(causal, window)


def _attend(
    seen: Visibility, given: Tensor | None, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    sizes = q.shape[2], k.shape[2], q.device
    if given is not None:
        return attention(
            q, k, v, mask=given if seen.bounds is None else given & seen.dense(*sizes), **options
        )
    if seen.bounds is None:
        padding = None if seen.valid is None else seen.valid[:, None, None]
        return attention(q, k, v, causal=seen.causal, window=seen.window, mask=padding, **options)
    # A bias is as large as this mask already, and would have to move with the keys below.
    if seen.valid is not None and (q.shape[2] == 1 or options["bias"] is not None):
        return attention(q, k, v, mask=seen.dense(*sizes), **options)

    bounds = seen.ranges(*sizes)
    if seen.valid is not None:  # a call takes intervals or a boolean mask, not both
        bounds, places = without_padding(bounds, seen.valid)
        k, v = (x.gather(2, places[:, None, :, None].expand_as(x)) for x in (k, v))
    return attention(q, k, v, mask=Intervals(bounds[:, :, None]), **options)


def _hand_over(
    seen: Visibility,
    mask: Tensor | None,
    bias: Tensor | None,
    options: dict[str, Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    """Call PyTorch's SDPA through ours, which warns of it. `mask` is boolean."""
    queries, keys = q.shape[2], k.shape[2]
    restricted = seen.window is not None or seen.bounds is not None or seen.valid is not None
    causal = False
    if seen.causal and not restricted and bias is None and queries == keys:
        causal = True
    elif restricted or seen.causal:
        dense = seen.dense(queries, keys, q.device)
        mask = dense if mask is None else mask & dense
    if bias is not None:
        bias = bias.to(q.dtype)
        mask = bias if mask is None else torch.where(mask, bias, torch.finfo(q.dtype).min)
    if k.shape[1] != q.shape[1]:  # with grouped heads, SDPA would often form all the scores
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return local_attention(q, k, v, mask, is_causal=causal, enable_gqa=False, **options)
