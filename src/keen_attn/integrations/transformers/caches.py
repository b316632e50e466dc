"""Adding a DSA layer's new keys to its cache without copying the old ones.

A dynamic cache makes new tensors for each token. Here they become views of buffers with room to grow, and
keep their shapes. Whatever replaces such a view, as a beam search does, costs one more copy.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import Cache, DynamicLayer

# Only a buffer's latest view is here. So of two caches that share one, the second to grow takes a copy.
_buffers = WeakIdKeyDictionary()


def update(cache: Any, index: int, latent: Tensor, turned: Tensor) -> tuple[Tensor, Tensor]:
    """As `cache.update`."""
    layer = _growing(cache, index)
    if layer is None or not (_fits(layer.keys, latent) and _fits(layer.values, turned)):
        return cache.update(latent, turned, index)
    layer.keys, layer.values = _appended(layer.keys, latent), _appended(layer.values, turned)
    return layer.keys, layer.values


def update_indexer(cache: Any, index: int, k: Tensor) -> Tensor:
    """As `cache.update_indexer`, in the releases that have it."""
    layer = _growing(cache, index)
    if layer is None or not _fits(getattr(layer, "indexer_keys", None), k):
        return cache.update_indexer(k, index)
    layer.indexer_keys = _appended(layer.indexer_keys, k)
    return layer.indexer_keys


def update_compressed(cache: Any, index: int, k: Tensor, mask: Tensor, queries: int) -> Tensor:
    """As `cache.update_compressed_states`, which writes in place where it finds room."""
    states = getattr(_growing(cache, index), "compressed_states", {})
    if _fits(states.get("indexer"), k):
        states["indexer"] = _lengthened(states["indexer"], queries)
    return cache.update_compressed_states(k, index, mask, queries)


def with_room(x: Tensor) -> Tensor:
    """`x` with any spare rows after each sequence's. Its sequences then flatten without a copy."""
    return x if is_compiling() else _buffers.get(x, x)


def _growing(cache: Any, index: int) -> Any:
    """The layer, if all that its cache would do is concatenate, and no graph records that."""
    if is_compiling() or torch.is_grad_enabled() or type(cache).update is not Cache.update:
        return None
    if cache.offloading or index >= len(cache.layers):
        return None
    return layer if type(layer := cache.layers[index]).update is DynamicLayer.update else None


def _fits(held: Tensor | None, new: Tensor) -> bool:
    """Not for a first call, which thus takes no spare memory, nor for one that needs a cast."""
    if held is None or held.ndim != new.ndim or held.dtype != new.dtype or held.device != new.device:
        return False
    return held.shape[:-2] == new.shape[:-2] and held.shape[-1] == new.shape[-1]


def _appended(held: Tensor, new: Tensor) -> Tensor:
    longer = _lengthened(held, new.shape[-2])
    longer[..., held.shape[-2] :, :] = new
    return longer


def _lengthened(held: Tensor, count: int) -> Tensor:
    """`held` with `count` more rows, of zeros."""
    (*outer, rows, width), buffer = held.shape, _buffers.pop(held, None)
    length = rows + count
    is_frozen = buffer is not None and buffer.is_inference() and not torch.is_inference_mode_enabled()
    if buffer is None or buffer.shape[-2] < length or is_frozen:
        buffer = held.new_zeros(*outer, length + length // 8 + 64, width)
        buffer[..., :rows, :] = held
    _buffers[longer := buffer[..., :length, :]] = buffer
    return longer
