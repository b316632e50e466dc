"""`use_sparse_kernels`: finding the DSA layers of a model, and replacing their forwards."""

import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal, TypeVar

from torch import nn
from transformers import AttentionInterface, __version__

from keen_attn.errors import UnsupportedError
from keen_attn.integrations.transformers import documents, indexer, latent, training, windowed
from keen_attn.integrations.transformers.attention import register
from keen_attn.integrations.transformers.choice import Settings
from keen_attn.integrations.transformers.families import EARLIER, FAMILIES, refuse_separate_values
from keen_attn.integrations.transformers.packing import NAME
from keen_attn.ops.arguments import check_real
from keen_attn.ops.backends import Backend, check_backend

_Model = TypeVar("_Model", bound=nn.Module)

_WINDOWED = "DeepseekV4Attention"
_LINEAR = "Glm5NextTextLinearAttention"
_NAMES = (*FAMILIES, _WINDOWED)


def use_sparse_kernels(
    model: _Model,
    indexer_backend: Backend = "auto",
    attention_backend: Backend = "auto",
    *,
    train_indexer: Literal["sparse", "warmup"] | None = None,
    indexer_loss_weight: float = 1.0,
) -> _Model:
    """Run the DSA layers of a model on `ka.dsa_topk` and `ka.sparse_mla`, and train its indexers if asked.

    Parameters and the state dict stay as they are. A later call replaces every setting.

    Args:
        model: the model, or any module that holds it. It is changed in place, and returned.
        indexer_backend: the `backend` of `ka.dsa_topk`, and of the indexer's loss.
        attention_backend: the `backend` of the attention.
        train_indexer: `"sparse"` teaches each indexer on the keys that it chose. Under `"warmup"` the model
            attends densely, and teaches it on all keys. In training, the output then has `indexer_loss`.
        indexer_loss_weight: the output's `loss` includes `indexer_loss` times this.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_backend(indexer_backend, "indexer_backend")
    check_backend(attention_backend, "attention_backend")
    if train_indexer not in (None, "sparse", "warmup"):
        raise ValueError(f"train_indexer must be 'sparse', 'warmup' or None, got {train_indexer!r}")
    if (weight := check_real("indexer_loss_weight", indexer_loss_weight)) < 0:
        raise ValueError(f"indexer_loss_weight must be at least 0, got {weight}")

    layers = [
        (layer, kind.__name__, _settings(kind, indexer_backend, attention_backend, train_indexer))
        for layer, kind in _find_layers(model)
    ]
    indexers = {
        part for layer, *_ in layers for name, part in layer.named_modules() if name.endswith("indexer")
    }
    owners = list(training.owners(model, indexers))
    if train_indexer is not None and not owners:
        raise ValueError(
            f"train_indexer needs a transformers model with an indexer, got a {type(model).__name__}"
        )
    holders = documents.holders(
        model, {layer for layer, name, settings in layers if settings.counted and name != _WINDOWED}
    )
    linear = [layer for layer, _ in _of_classes(model, [_LINEAR])]
    if linear and not holders:
        raise ValueError(
            "linear attention needs the transformers model that holds it, to find packed documents, "
            f"got a {type(model).__name__}"
        )

    for holder in holders:
        documents.mark(holder)
    for layer in linear:
        _replace_forward(layer, documents.linear_forward)
    for layer, name, settings in layers:
        if name == _WINDOWED:
            _change_windowed(layer, settings)
        else:
            _change_latent(layer, name, settings)
    for owner in owners:
        training.collect_losses(owner, indexers, None if train_indexer is None else weight)
    return model


def _of_classes(model: nn.Module, names: Collection[str]) -> list[tuple[Any, type]]:
    return [(part, kind) for part in model.modules() for kind in type(part).__mro__ if kind.__name__ in names]


def _find_layers(model: nn.Module) -> list[tuple[Any, type]]:
    layers = _of_classes(model, _NAMES)
    if not layers:
        for part in model.modules():
            refuse_separate_values(part)
        raise ValueError(f"model must hold a {' or a '.join(_NAMES)}, got a {type(model).__name__} with none")
    return layers


def _settings(
    kind: type, indexer_backend: Backend, attention_backend: Backend, stage: str | None
) -> Settings:
    source, name = sys.modules[kind.__module__], kind.__name__
    group = getattr(source, "prepare_compression_groups", None)
    if group is None and (name == _WINDOWED or FAMILIES[name].pooled):
        raise UnsupportedError(f"use_sparse_kernels needs transformers 5.27 for a {name}, got {__version__}")
    counted = group is not None or hasattr(source, "prepare_indexer_keys")
    return Settings(indexer_backend, attention_backend, stage, counted, group)


def _change_latent(layer: Any, name: str, settings: Settings) -> None:
    family = FAMILIES[name] if settings.counted else EARLIER.get(name, FAMILIES[name])
    if family.mixed and layer.indexer is None:
        _replace_forward(layer, documents.dense_forward)
        return _describe_masks(layer.config)
    if not settings.counted:
        _describe_masks(layer.config)
    if family.shares_keys and layer.is_kv_shared_layer:
        layer._key_source = latent.key_source(layer)
    _replace_forward(layer, latent.forward, family, settings)
    if layer.indexer is not None:
        _replace_forward(layer.indexer, indexer.forward, family, settings)


def _change_windowed(layer: Any, settings: Settings) -> None:
    _describe_masks(layer.config)
    _replace_forward(layer, windowed.forward, settings)
    if layer.compressor is not None:
        _replace_forward(layer.compressor, windowed.compressor_forward, settings)
        if layer.compressor.indexer is not None:
            _replace_forward(layer.compressor.indexer, windowed.indexer_forward, settings)


def _describe_masks(config: Any) -> None:
    """For a model that would build a full mask before its first layer."""
    if NAME not in AttentionInterface():
        register()
    config._attn_implementation = NAME


def _replace_forward(module: nn.Module, forward: Callable[..., Any], *settings: object) -> None:
    # accelerate wraps the forward of a module that it places or offloads, and calls this attribute.
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    setattr(module, name, partial(forward, module, *settings))
