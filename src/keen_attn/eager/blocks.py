"""Every mask as intervals of keys for each row, and the blocks of scores that those intervals touch."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from keen_attn.eager.packing import Group, groups
from keen_attn.masks import UNBOUNDED, FlatMask

TILE = 64  # keys are skipped in tiles of this many


class Block(NamedTuple):
    queries: slice
    keys: slice
    hidden: (
        Tensor | None
    )  # [sequences, kv_heads or 1, queries, heads per kv head or 1, keys]; None if all seen


def most_scores(x: Tensor) -> int:
    """The scores to take in one step: a CPU wants them in its cache, and a GPU wants few launches."""
    return 1 << 19 if x.is_cpu else 1 << 22


def plan(cu_q: Tensor, cu_k: Tensor, mask: FlatMask, heads: int) -> Iterator[tuple[Group, Iterator[Block]]]:
    """Each group of sequences, with the blocks of it that the mask does not hide."""
    budget = most_scores(cu_q)
    for group in groups(cu_q, cu_k, heads, budget // TILE):
        height = TILE if group.keys.longest <= 1024 else 4 * TILE
        yield group, visible_blocks(group, mask, height, budget // (len(group.sequences) * heads))


def visible_blocks(
    group: Group, mask: FlatMask, height: int, budget: int, allowed: Tensor | None = None
) -> Iterator[Block]:
    """Blocks of `height` rows and about `budget` scores a head, in order of rows and then of keys.

    `allowed` is a boolean mask for the whole group, with the axes of `Block.hidden`.
    """
    starts, ends = _intervals(group, mask)
    keys = group.keys.positions
    tile_starts = keys[::TILE]
    tile_ends = torch.minimum(tile_starts + TILE, group.keys.lengths)[:, None, None]
    for first in range(0, group.queries.longest, height):
        rows = slice(first, first + height)
        start, end = starts[:, rows, :, None], ends[:, rows, :, None]  # [sequences, rows, intervals, 1]
        touched = (torch.maximum(start, tile_starts) < torch.minimum(end, tile_ends)).flatten(0, 2).any(0)
        # Padding holds zeros, which add nothing, so it need not be hidden.
        padding = ~group.queries.real[:, rows, None] | (tile_ends[:, 0] <= tile_starts)
        whole = (((start <= tile_starts) & (end >= tile_ends)).any(2) | padding).flatten(0, 1).all(0)
        if allowed is not None:
            touched &= _any_in_tile(allowed[:, :, rows])
            whole &= ~_any_in_tile(~allowed[:, :, rows])

        width = max(budget // (start.shape[1] * TILE), 1) * TILE
        run_end = 0
        for (is_touched, is_whole), tiles in groupby(torch.stack([touched, whole], 1).tolist()):
            run_start, run_end = run_end, run_end + len(list(tiles)) * TILE
            for key in range(run_start, run_end, width) if is_touched else ():
                columns = slice(key, min(key + width, run_end))
                hidden = None
                if not is_whole:
                    j = keys[columns]
                    hidden = ((j < start) | (j >= end)).all(2)[:, None, :, None]
                    if allowed is not None:
                        hidden = hidden | ~allowed[:, :, rows, :, columns]
                yield Block(rows, columns, hidden)


def _any_in_tile(flags: Tensor) -> Tensor:
    by_key = flags.any((0, 1, 2, 3))
    return pad(by_key, (0, -len(by_key) % TILE)).view(-1, TILE).any(1)


def _intervals(group: Group, mask: FlatMask) -> tuple[Tensor, Tensor]:
    """Starts and ends `[sequences, rows, n]` of the keys that each row sees. Padding rows see none."""
    queries, len_k = group.queries, group.keys.lengths
    p = queries.positions + len_k - queries.lengths
    if mask.targets:
        targets, contexts = (
            x[group.sequences].long()[:, None] if isinstance(x, Tensor) else torch.full_like(len_k, x)
            for x in (mask.num_targets, mask.num_contexts)
        )
        rule = _windowed_targets if mask.max_attn_len else _grouped_targets
        start, end, own_start = rule(p, len_k - targets, contexts, mask)
        starts, ends = torch.stack([start, own_start], 2), torch.stack([end, p + 1], 2)
    else:
        starts = (torch.zeros_like(p) if mask.left == UNBOUNDED else p - mask.left)[..., None]
        ends = (len_k.expand_as(p) if mask.right == UNBOUNDED else p + mask.right + 1)[..., None]
        if mask.bounds is not None:
            bounds = queries.gather(mask.bounds)
            starts, ends = torch.maximum(starts, bounds[..., 0]), torch.minimum(ends, bounds[..., 1])
    return starts, ends * queries.real[..., None]


# Both rules show a row at `p` the keys [start, end) and [own_start, p]. `first` is the first target.


def _grouped_targets(p: Tensor, first: Tensor, contexts: Tensor, mask: FlatMask) -> tuple[Tensor, ...]:
    end = torch.where(p < contexts, first, torch.minimum(p + 1, first))
    own_start = torch.where(p < first, p + 1, p - (p - first) % mask.group_size)
    return torch.zeros_like(p), end, own_start


def _windowed_targets(p: Tensor, first: Tensor, contexts: Tensor, mask: FlatMask) -> tuple[Tensor, ...]:
    # Distances count slots: all contexts share slot 0, and all targets share the last.
    shift = (contexts - 1).clamp(min=0)
    last = first - shift
    slot = torch.minimum((p - shift).clamp(min=0), last)
    from_start = slot <= mask.max_attn_len
    if mask.min_full_attn_len:
        from_start |= slot >= last - mask.min_full_attn_len
    start = torch.where(from_start, 0, slot - mask.max_attn_len + shift)
    end = torch.where(slot > 0, slot + shift, first * (contexts > 0))
    return start, end, p
