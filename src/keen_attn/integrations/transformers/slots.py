"""A sequence's tokens with the padding moved to the end, so that each query sees one range of them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.integrations.transformers.visibility import Visibility, without_padding


class Slots(NamedTuple):
    bounds: Tensor  # [B, S, 2]: a query's first slot, and one past its last
    real: Tensor  # bool [B, S]: False for a query that is padding
    places: Tensor | None  # [B, slots]: where each slot's token stands in the sequence, or None if none moved
    counts: Tensor | None  # the model's mask, in the releases where that is a running count

    def gather(self, x: Tensor) -> Tensor:
        """`[B, tokens, D]` in the order of the slots."""
        return x if self.places is None else rows_at(x, self.places)


def by_ranges(seen: Visibility, batch: int, queries: int, keys: int, device: torch.device) -> Slots:
    seen = seen.to(device)
    bounds = seen.ranges(queries, keys, device).expand(batch, -1, -1)
    real = bounds[..., 0] < bounds[..., 1]
    if seen.valid is None:
        return Slots(bounds, real, None, None)
    real = real & seen.valid.gather(1, (bounds[..., 1] - 1).clamp(min=0))
    bounds, places = without_padding(bounds, seen.valid)
    return Slots(bounds, real, places, None)


def by_counts(mask: Tensor, queries: int, begins: Tensor | None) -> Slots:
    """`mask[b]` counts up through negative numbers to a 0 before the first token, and then rises by 1 at a
    token, by 0 at padding and by more where a packed document begins. A key's slot is its count less 1.
    The counts know only of documents that offsets give, so `begins` may mark the first tokens of more.
    """
    counts, rises = torch.atleast_2d(mask), rises_of(mask, queries)
    own, real = counts[:, -queries:], rises > 0
    begins = rises > 1 if begins is None else (rises > 1) | (begins & real)
    starts = torch.where(begins, own - 1, 0).cummax(1).values
    every_slot = torch.arange(counts.shape[1] - 1, device=mask.device).repeat(counts.shape[0], 1)
    places = torch.searchsorted(counts.contiguous(), every_slot, right=True) + counts[:, :1] - 1
    return Slots(torch.stack([starts, torch.where(real, own, starts)], -1), real, places, mask)


def rises_of(mask: Tensor, queries: int) -> Tensor:
    counts = torch.atleast_2d(mask)
    return counts[:, -queries:] - counts[:, -queries - 1 : -1]


def compacted(k: Tensor, mask: Tensor) -> Tensor:
    """The keys of a call's own tokens, in the slots after those of the cache."""
    (batch, queries, size), counts = k.shape, torch.atleast_2d(mask)
    room = queries if mask.ndim == 2 else mask.shape[0] - 1
    own = counts[:, -queries:] - counts[:, -queries - 1 : -queries] - 1
    slots = torch.where(rises_of(mask, queries) > 0, own, room)  # padding goes to a spare one
    return k.new_zeros(batch, room + 1, size).scatter(1, slots[..., None].expand_as(k), k)[:, :room]


def rows_at(x: Tensor, rows: Tensor) -> Tensor:
    """Each sequence's own `rows` of `x`. One out of range, which no query sees, gives another."""
    sequences = torch.arange(x.shape[0], device=x.device)[:, None]
    return x[sequences, rows.flatten(1).clamp(0, x.shape[1] - 1)].unflatten(1, rows.shape[1:])


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """The int32 entries of a `[B, n]` table at ids that count through the whole batch. -1 stays -1."""
    return F.pad(table.flatten().int(), (1, 0), value=-1).index_select(0, ids.flatten() + 1).view(ids.shape)


def through_batch(ids: Tensor, count: int) -> Tensor:
    """`[B, S, n]` ids among each sequence's `count` keys, as ids among those of the whole batch."""
    first = torch.arange(ids.shape[0], device=ids.device, dtype=ids.dtype)[:, None, None] * count
    return torch.where(ids < 0, ids, ids + first)
