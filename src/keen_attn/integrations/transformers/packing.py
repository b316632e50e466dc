"""Finding the documents of a packed batch in its `position_ids`, and bringing those to the mask interface.

transformers looks for them only with no cache and no `attention_mask`. Many models never show their layers
the positions, and the mask interface does not get them either. So this wraps the step that comes before it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from keen_attn.errors import UnsupportedError
from keen_attn.ops import context_parallel

NAME = "keen"
_SHARED_POSITIONS = (
    "beside an attention_mask, packed position_ids need a row for each sequence: expand them to the batch"
)


class Placement(NamedTuple):
    """What the mask interface gets in place of `q_offset`, which transformers only passes on."""

    q_offset: int | Tensor
    documents: Tensor | None  # as from `find_documents`
    masked: bool  # whether the mask function keeps them apart already


def splits_at_any_step(masked: bool, cached: bool) -> bool:
    """Whether any step other than 1 begins a document. That is transformers' own rule, where it looks."""
    return not masked and not cached


def beginnings(positions: Tensor, valid: Tensor | None, any_step: bool = False) -> Tensor:
    """`[B or 1, S]`: where a document begins, after the first.

    Without `any_step`, that is at a row's lowest position, as under FlashAttention. Positions may also be
    `[axes, B or 1, S]`. An image's tokens then take any steps, but return to no start on every axis at once.
    """
    if positions.ndim == 3:
        return torch.stack([beginnings(axis, valid) for axis in positions.unbind()]).all(0)
    if any_step:
        return F.pad(positions.diff() != 1, (1, 0))
    if valid is None:
        valid = torch.ones_like(positions, dtype=torch.bool)
    lowest = torch.where(valid, positions, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    return valid & (positions == lowest) & (valid.cumsum(1) > 1)


def require(holds: Tensor, message: str) -> None:
    """Raise unless a condition holds. A graph cannot look, so it fails an assertion on the device."""
    if is_tracing(holds) or holds.is_meta:
        torch._assert_async(holds, message)
    elif not holds:
        raise UnsupportedError(message)


def may_be_packed(positions: object, batch: int, queries: int) -> bool:
    """Some models give tokens positions along several axes, and those say nothing of documents."""
    if not isinstance(positions, Tensor) or positions.ndim != 2 or queries < 2:
        return False
    return positions.shape[1] == queries and (positions.shape[0] == 1 or positions.shape[0] == batch)


def find_documents(positions: Tensor, valid: Tensor | None) -> Tensor | None:
    """`[B or 1, Sq]`: the number of each token's document, or None if no row has two.

    Outside a graph, finding out waits for the GPU once. A padded batch whose rows share their positions is
    spared that, since they are nearly always the model's default. It fails on the device if they restart.
    """
    if valid is not None and valid.shape[0] != positions.shape[0]:
        positions = positions.expand(valid.shape[0], -1)
        if not positions.is_cpu or is_tracing(positions):
            torch._assert_async(~beginnings(positions, valid.to(positions.device)).any(), _SHARED_POSITIONS)
            return None
    begins = beginnings(positions, None if valid is None else valid.to(positions.device))
    return begins.cumsum(1) if is_tracing(begins) or begins.is_meta or begins.any() else None


def document_bounds(documents: Tensor, first: int | Tensor) -> Tensor:
    """`[B or 1, Sq, 2]` among the keys, where the queries start at `first`. Earlier keys join document 0."""
    documents = documents.contiguous()
    starts, ends = (torch.searchsorted(documents, documents, right=right) for right in (False, True))
    return torch.stack([torch.where(starts > 0, starts + first, 0), ends + first], -1)


@functools.cache
def watch_positions() -> None:
    """From now on, give our mask interface a `Placement`. Other implementations see no change."""
    stock = masking_utils._preprocess_mask_arguments

    def preprocess(config: Any, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        if config._attn_implementation != NAME:
            return stock(config, *arguments, **keywords)
        return _preprocess(stock, config, *arguments, **keywords)

    masking_utils._preprocess_mask_arguments = preprocess


def _preprocess(
    stock: Callable[..., tuple[Any, ...]],
    config: Any,
    inputs_embeds: Tensor,
    attention_mask: Any,
    cache: Any = None,
    position_ids: Any = None,
    *others: Any,
    past_key_values: Any = None,
    **keywords: Any,
) -> tuple[Any, ...]:
    cache = past_key_values if cache is None else cache
    offered = position_ids
    if context_parallel.active():
        inputs_embeds, attention_mask, position_ids = _unshard(inputs_embeds, attention_mask, position_ids)
        # The layers check that the cache is empty. Documents that transformers found would index the shard.
        cache = offered = None
    found = stock(config, inputs_embeds, attention_mask, cache, offered, *others, **keywords)
    finished, mask, packed, queries, keys, q_offset, kv_offset = found
    if finished or not may_be_packed(position_ids, inputs_embeds.shape[0], queries):
        return found

    documents, valid = packed, None
    if isinstance(mask, Tensor):
        own = torch.arange(queries, device=mask.device) + q_offset
        valid = masking_utils.prepare_padding_mask(mask, keys, kv_offset)[:, own]
    if offered is None or not splits_at_any_step(mask is not None, cache is not None):
        documents = find_documents(position_ids, valid)
    return *found[:5], Placement(q_offset, documents, packed is not None), kv_offset


def _unshard(inputs_embeds: Tensor, attention_mask: Any, position_ids: Any) -> tuple[Any, ...]:
    """The arguments for all ranks' tokens, which is what the layers attend over."""
    batch, length = inputs_embeds.shape[:2]
    shards = context_parallel.Shards.of(length, inputs_embeds)
    whole: list[Any] = [inputs_embeds.new_empty(batch, length * shards.group.size(), 0)]
    for name, x in (("attention_mask", attention_mask), ("position_ids", position_ids)):
        if x is not None and not (isinstance(x, Tensor) and x.ndim == 2 and x.shape[1] == length):
            got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise UnsupportedError(
                f"{name} must be None or one of context_parallel's buffers, of shape [B, {length}] on each "
                f"rank, got {got}"
            )
        whole.append(x if x is None else shards.gather(x.to(inputs_embeds.device, torch.int64)))
    return tuple(whole)
