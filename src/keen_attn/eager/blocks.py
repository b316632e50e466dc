"""Every mask as intervals of keys for each row, and the blocks of scores that those intervals touch."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from keen_attn.eager.packing import Group, groups
from keen_attn.masks import UNBOUNDED, FlatMask

TILE = 64  # keys are skipped in tiles of this many
PARTIAL, FULL = 1, 2  # the kinds of a `BlockMask`'s blocks that are not hidden
_FEW_INTERVALS = 4  # up to this many in a row, comparing each with each key is the faster way

_T = TypeVar("_T")


class Block(NamedTuple):
    queries: slice
    keys: slice
    hidden: (
        Tensor | None
    )  # [sequences, kv_heads or 1, queries, heads per kv head or 1, keys]; None if all seen


class BlockGrid(NamedTuple):
    """A `BlockMask`, with the size of its blocks."""

    kinds: Tensor
    height: int
    width: int

    def shows(self, group: Group, rows: slice, tiles: Tensor) -> Tensor:
        """Whether any head of those rows sees a block that touches each of these tiles of keys."""
        sequences = (
            slice(None) if len(self.kinds) == 1 else slice(group.sequences[0], group.sequences[-1] + 1)
        )
        own = self.kinds[sequences, :, rows.start // self.height : (rows.stop - 1) // self.height + 1]
        before = pad((own != 0).any((0, 1, 2)).cumsum(0), (1, 0))
        ends = ((tiles + TILE - 1) // self.width + 1).clamp_(max=len(before) - 1)
        return before[ends] > before[tiles // self.width]


def most_scores(x: Tensor) -> int:
    """The scores to take in one step: a CPU wants them in its cache, and a GPU wants few launches."""
    return 1 << 19 if x.is_cpu else 1 << 22


def plan(
    cu_q: Tensor, cu_k: Tensor, mask: FlatMask, heads: int, alone: bool = False
) -> Iterator[tuple[Group, Iterator[Block]]]:
    """Each group of sequences, with the blocks of it that the mask does not hide.

    Sequences that go `alone` share no group, so that no product's shape depends on the batch.
    """
    budget = most_scores(cu_q)
    for group in groups(cu_q, cu_k, heads, 0 if alone else budget // TILE):
        height = TILE if group.keys.longest <= 1024 else 4 * TILE
        yield group, visible_blocks(group, mask, height, budget // (len(group.sequences) * heads))


def visible_blocks(
    group: Group,
    mask: FlatMask,
    height: int,
    budget: int,
    allowed: Tensor | None = None,
    grid: BlockGrid | None = None,
) -> Iterator[Block]:
    """Blocks of `height` rows and about `budget` scores a head, in order of rows and then of keys.

    `allowed` is a boolean mask for the whole group, with the axes of `Block.hidden`.
    """
    starts, ends = _intervals(group, mask)
    keys, len_k = group.keys.positions, group.keys.lengths[..., None]
    tiles = keys[::TILE].contiguous()
    if allowed is not None:
        ends, tiles = ends * _any_along(allowed, 2)[:, None], tiles[_any_in_tile(_any_along(allowed, 4))]
    # Each interval touches `tiles[low:high]`. No step below looks at another tile, so hidden ones are free.
    lows = torch.searchsorted(tiles, starts - TILE, right=True)
    highs = torch.searchsorted(tiles, ends) * (starts < ends)
    # Padding holds zeros, which add nothing, so it need not be hidden.
    ends = ends.masked_fill(ends == len_k, group.keys.longest + TILE)
    for first in range(0, group.queries.longest, height):
        rows = slice(first, first + height)
        start, end = starts[:, rows], ends[:, rows]
        touched = tiles[_union(lows[:, rows].flatten(), highs[:, rows].flatten())]
        if grid is not None:  # `Block.hidden` leaves the rest of it to the caller
            touched = touched[grid.shows(group, rows, touched)]
        whole = (_covered(start, end, touched, TILE) | ~group.queries.real[:, rows, None]).all((0, 1))
        width = max(budget // (start.shape[1] * TILE), 1) * TILE
        for columns, is_whole in _runs(touched.tolist(), whole.tolist(), width):
            hidden = None if is_whole else ~_covered(start, end, keys[columns], 1)[:, None, :, None]
            if allowed is None:
                yield Block(rows, columns, hidden)
            else:
                yield from _allowed_blocks(Block(rows, columns, hidden), allowed[:, :, rows, :, columns])


def _union(lows: Tensor, highs: Tensor) -> Tensor:
    """The integers in any range `[low, high)`, in order."""
    lows, order = lows.sort()
    reached = highs[order].cummax(0).values
    fresh = (reached - torch.maximum(lows, pad(reached[:-1], (1, 0)))).clamp_(min=0)
    shifts = (reached - fresh.cumsum(0)).repeat_interleave(fresh)
    return shifts + torch.arange(len(shifts), device=shifts.device)


def _covered(starts: Tensor, ends: Tensor, keys: Tensor, size: int) -> Tensor:
    """`[sequences, rows, keys]`: whether one of a row's intervals holds `size` keys from each of `keys`."""
    if starts.shape[2] <= _FEW_INTERVALS:
        return ((starts[..., None] <= keys) & (keys + size <= ends[..., None])).any(2)
    # Count the intervals that have opened and not closed, which costs their number plus that of the keys.
    opens = torch.searchsorted(keys, starts.contiguous())
    closes = torch.maximum(opens, torch.searchsorted(keys, ends - size, right=True))
    changes, ones = opens.new_zeros(*opens.shape[:2], len(keys) + 1), torch.ones_like(opens)
    return changes.scatter_add_(2, opens, ones).scatter_add_(2, closes, -ones).cumsum(2)[..., :-1] > 0


def _runs(tiles: Iterable[int], kinds: list[_T], width: int) -> Iterator[tuple[slice, _T]]:
    """Join neighbouring tiles of one kind, up to `width` keys. A tile is named by its first key."""
    placed = [(key - i * TILE, kind, key) for i, (key, kind) in enumerate(zip(tiles, kinds, strict=True))]
    for (_, kind), run in groupby(placed, lambda tile: tile[:2]):
        firsts = [tile[2] for tile in run]
        stop = firsts[-1] + TILE
        for key in range(firsts[0], stop, width):
            yield slice(key, min(key + width, stop)), kind


def _allowed_blocks(block: Block, allowed: Tensor) -> Iterator[Block]:
    """The parts of a block that its own piece of a boolean mask does not hide."""
    rows, keys, hidden = block
    hidden = ~allowed if hidden is None else hidden | ~allowed
    kinds = torch.stack([_any_in_tile(x.any((0, 1, 2, 3))) for x in (~hidden, hidden)], 1).tolist()
    width = keys.stop - keys.start
    for part, (shows, hides) in _runs(range(0, width, TILE), kinds, width):
        if shows:
            columns = slice(keys.start + part.start, keys.start + part.stop)
            yield Block(rows, columns, hidden[..., part] if hides else None)


def _any_along(flags: Tensor, axis: int) -> Tensor:
    """Whether any flag is set at each index of `axis`. What the mask only repeats is read once."""
    own = flags[tuple(slice(1 if stride == 0 else None) for stride in flags.stride())]
    return own.any([other for other in range(flags.ndim) if other != axis]).expand(flags.shape[axis])


def _any_in_tile(by_key: Tensor) -> Tensor:
    return pad(by_key, (0, -len(by_key) % TILE)).view(-1, TILE).any(1)


def _intervals(group: Group, mask: FlatMask) -> tuple[Tensor, Tensor]:
    """Starts and ends `[sequences, rows, n]` of the keys that each row sees, clipped. Padding sees none."""
    queries, len_k = group.queries, group.keys.lengths
    p = queries.positions + len_k - queries.lengths
    if mask.targets:
        targets, contexts = (
            x[group.sequences].long()[:, None] if isinstance(x, Tensor) else torch.full_like(len_k, x)
            for x in (mask.num_targets, mask.num_contexts)
        )
        rule = _windowed_targets if mask.max_attn_len else grouped_targets
        start, end, own_start = rule(p, len_k - targets, contexts, mask)
        starts, ends = torch.stack([start, own_start], 2), torch.stack([end, p + 1], 2)
        ends = ends * (p >= 0)[..., None]  # a row before the first key is no context
    else:
        starts = (torch.zeros_like(p) if mask.left == UNBOUNDED else p - mask.left)[..., None]
        ends = (len_k.expand_as(p) if mask.right == UNBOUNDED else p + mask.right + 1)[..., None]
        if mask.bounds is not None:
            bounds = queries.gather(mask.bounds)
            starts, ends = torch.maximum(starts, bounds[..., 0]), torch.minimum(ends, bounds[..., 1])
    ends = torch.minimum(ends * queries.real[..., None], len_k[..., None])
    return starts.clamp(min=0).contiguous(), ends.clamp(min=0).contiguous()


# Both rules show a row at `p` the keys [start, end) and [own_start, p]. `first` is the first target.


def grouped_targets(p: Tensor, first: Tensor, contexts: Tensor, mask: FlatMask) -> tuple[Tensor, ...]:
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
