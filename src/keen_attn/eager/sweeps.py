"""Walking each query's range of keys in tiles, so that work follows the ranges and scratch is fixed."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# The queries of a sweep, its most keys in a tile, and the most scores in one.
_CPU_SIZES, _GPU_SIZES = (64, 256, 1 << 20), (512, 2048, 1 << 26)


class Tile(NamedTuple):
    rows: Tensor | slice  # the sweep's queries that see any of the keys
    keys: slice
    hidden: Tensor  # bool [rows, 1, keys]


class Sweep:
    """Some queries, and the tiles that cover their ranges. Each pass over it gives the same tiles."""

    def __init__(self, rows: Tensor, bounds: Tensor, width: int, device: torch.device) -> None:
        self.rows, self._bounds, self._width = rows.to(device), bounds, width

    def __iter__(self) -> Iterator[Tile]:
        (starts, ends), device = self._bounds.unbind(1), self.rows.device
        bounds, done, last = self._bounds.to(device), 0, int(ends.max())
        while done < last:
            unfinished = ends > done
            first = max(done, int(starts[unfinished].min()))
            chosen = unfinished & (starts < first + self._width)
            done = min(first + self._width, int(ends[chosen].max()))
            rows = slice(None) if chosen.all() else chosen.nonzero()[:, 0].to(device)
            keys, own = torch.arange(first, done, device=device), bounds[rows, None]
            yield Tile(rows, slice(first, done), (keys < own[..., :1]) | (keys >= own[..., 1:]))


def sweeps(starts: Tensor, ends: Tensor, keys: int, heads: int) -> Iterator[Sweep]:
    """They hold each query that sees a key once, beside those whose ranges start nearest to its own."""
    height, width, scores = _CPU_SIZES if starts.is_cpu else _GPU_SIZES
    width = min(width, max(scores // (height * heads), 1))
    bounds = torch.stack([starts.long(), ends.long()], 1).clamp_(0, keys).cpu()
    order = bounds[:, 0].argsort(stable=True)
    order = order[(bounds[:, 0] < bounds[:, 1])[order]]
    for first in range(0, len(order), height):
        rows = order[first : first + height]
        yield Sweep(rows, bounds[rows], width, starts.device)
