"""Finding a request's keys in a paged cache."""

import torch
from torch import Tensor

from keen_attn.masks import UNBOUNDED


def seen_keys(len_q: Tensor, seqlens_k: Tensor, left: int) -> tuple[Tensor, Tensor]:
    """The first key that any query of each request sees, and the end of its keys. Nothing else is read."""
    ends = seqlens_k.long() * (len_q > 0)
    return torch.zeros_like(ends) if left == UNBOUNDED else (ends - len_q - left).clamp_(min=0), ends


def entries_of(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Each integer of each range `[start, end)` in turn: the number of its range, and itself."""
    counts = ends - starts
    owners = torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device=owners.device) + (ends - counts.cumsum(0))[owners]


def places_of(starts: Tensor, ends: Tensor, block_table: Tensor | None, page_size: int) -> Tensor:
    """`[keys, 2]`: the page, and the offset in it, of those keys of each request."""
    sequences, positions = entries_of(starts, ends)
    pages = sequences if block_table is None else block_table[sequences, positions // page_size].long()
    return torch.stack([pages, positions % page_size], 1)
