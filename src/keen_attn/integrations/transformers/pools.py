"""Keys that each stand for a fixed number of a document's tokens. Tokens left over at its end join none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keen_attn.integrations.transformers.packing import require
from keen_attn.integrations.transformers.slots import Slots, rows_at


class Pools(NamedTuple):
    keys: Tensor  # [B, pools, D]
    bounds: Tensor  # [B, S, 2]: the pools of a query's document whose tokens it has all seen
    firsts: Tensor  # [B, pools]: the slot of each one's first token


class Pooling(NamedTuple):
    size: int
    overlaps: bool  # whether a pool also reads the tokens of the one before it
    # From the tokens' states `[B, pools, tokens, W]` and each pool's position in its document, to its key.
    merge: Callable[[Tensor, Tensor], Tensor]
    group: Callable[..., tuple[Tensor, Tensor]]  # the model's own, which knows how its cache keeps a tail
    layer: int
    name: str  # in the cache


def pool(states: Tensor, slots: Slots, cache: Any, how: Pooling) -> Pools:
    """Every pool so far, given `[B, S, W]` states of the call's own tokens."""
    assert slots.counts is not None
    if cache is None:
        return _of_documents(states, slots, how)
    keys, queries = _update(states, slots.counts, cache, how), states.shape[1]
    if slots.counts.ndim == 1 or slots.counts.shape[1] == queries + 1:
        return _of_documents(states, slots, how)
    if queries > 1:
        require(
            ~slots.bounds[..., 0].any(),
            "a model that pools its keys takes packed documents only with an empty dynamic cache or none",
        )
    firsts = torch.arange(keys.shape[1], device=keys.device).expand(keys.shape[0], -1) * how.size
    return Pools(keys, slots.bounds // how.size, firsts)


def _of_documents(states: Tensor, slots: Slots, how: Pooling) -> Pools:
    """For a call that holds whole sequences. The pools after a sequence's last hold anything."""
    assert slots.places is not None
    (batch, queries, _), size, device = states.shape, how.size, states.device
    starts, ends = slots.bounds.unbind(-1)
    finished = (slots.real & ((ends - starts) % size == 0)).cumsum(1)
    numbers = torch.arange(queries // size + 1, device=device).repeat(batch, 1)
    first, end = rows_at(slots.bounds, torch.searchsorted(finished, numbers, right=True)).unbind(-1)
    members = end[..., None] + torch.arange(-size * (2 if how.overlaps else 1), 0, device=device)
    keys = how.merge(rows_at(states, rows_at(slots.places, members)), end - size - first)
    return Pools(keys, torch.stack([finished - (ends - starts) // size, finished], -1), end - size)


def _update(states: Tensor, counts: Tensor, cache: Any, how: Pooling) -> Tensor:
    queries, overlap = states.shape[1], {"overlap_groups": 1} if how.overlaps else {}
    tail = cache.get_compression_tail(how.layer, name=how.name)
    groups, tail = how.group(states, counts, group_size=how.size, tail=tail, **overlap)
    earlier = torch.atleast_2d(counts)[:, -queries - 1 : -queries] // how.size
    keys = how.merge(groups, (earlier + torch.arange(groups.shape[1], device=states.device)) * how.size)
    return cache.update_compressed_states(
        keys, how.layer, counts, queries, group_size=how.size, name=how.name, tail=tail, groups=groups
    )
