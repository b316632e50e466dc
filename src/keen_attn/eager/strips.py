"""Strips of scores: a few rows, with every tile of keys that one of them sees.

A softmax needs its whole row. A strip has a bounded number of rows, so its size is linear in length.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from keen_attn.eager.blocks import TILE, BlockGrid, most_scores, visible_blocks
from keen_attn.eager.packing import Group, batch_groups, cut, groups
from keen_attn.masks import FlatMask


class Strip(NamedTuple):
    queries: slice
    runs: list[slice]  # of keys; side by side, they are the strip's columns
    hidden: list[tuple[slice, Tensor]]  # some columns, and their `Block.hidden`

    def take(self, x: Tensor) -> Tensor:
        """The strip's keys, or values, out of its group's."""
        parts = [cut(x, run) for run in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def add(self, total: Tensor, x: Tensor) -> None:
        """Add `x` to the rows of `total` that `take` reads."""
        for run, part in zip(self.runs, x.split([run.stop - run.start for run in self.runs], 2), strict=True):
            cut(total, run).add_(part)


def plan(
    q: Tensor,
    k: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    mask: FlatMask,
    allowed: Tensor | None,
    grid: BlockGrid | None = None,
    alone: bool = False,
) -> Iterator[tuple[Group, Iterator[Strip]]]:
    """Each group of sequences, with its strips. Without offsets, `q` and `k` are `[B, S, H, D]`.

    Packed sequences that go `alone` share no group, so that no product's shape depends on the batch.
    """
    budget, heads = most_scores(q), q.shape[-2]
    if cu_q is None or cu_k is None:
        found = batch_groups(q, k, budget // TILE)
    else:
        found = groups(cu_q, cu_k, heads, 0 if alone else budget // TILE)
    for group in found:
        tiles = budget // (len(group.sequences) * heads * group.keys.longest * TILE)
        own = None if allowed is None else _by_key_head(group.queries.gather(allowed), k.shape[-2])
        yield group, _strips(group, mask, own, grid, TILE * min(max(tiles, 1), 4 if grid is None else 2))


def _by_key_head(allowed: Tensor, kv_heads: int) -> Tensor:
    """`[sequences, H, Sq, Sk]` with the axes of `Block.hidden`. What all heads share is tested once."""
    if allowed.stride(1) == 0:
        return allowed[:, :1, :, None]
    return allowed.unflatten(1, (kv_heads, -1)).transpose(2, 3)


def _strips(
    group: Group, mask: FlatMask, allowed: Tensor | None, grid: BlockGrid | None, height: int
) -> Iterator[Strip]:
    longest, shortest = group.keys.longest, int(group.keys.lengths.min())
    blocks = visible_blocks(group, mask, height, height * (longest + TILE), allowed, grid)
    for rows, row_blocks in groupby(blocks, lambda block: block.queries):
        strip, width = Strip(rows, [], []), 0
        for _, keys, hidden in row_blocks:
            start, stop = keys.start, min(keys.stop, longest)
            columns = slice(width, width + stop - start)
            width = columns.stop
            if hidden is not None:
                strip.hidden.append((columns, hidden))
            if stop > shortest:  # blocks leave padding in view, and a key of zeros would take weight
                strip.hidden.append((columns, ~group.keys.real[:, None, None, None, keys]))
            if strip.runs and strip.runs[-1].stop == start:
                start = strip.runs.pop().start
            strip.runs.append(slice(start, stop))
        yield strip
