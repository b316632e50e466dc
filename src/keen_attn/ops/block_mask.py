"""FlexAttention's `BlockMask`, as the `blocks` of a `Scoring`."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.eager.blocks import FULL, PARTIAL
from keen_attn.ops.arguments import INTEGERS, check_int, check_tensor
from keen_attn.ops.modes import needs_operator
from keen_attn.runtime.streams import is_capturing

_LISTS = ("kv_num_blocks", "kv_indices", PARTIAL), ("full_kv_num_blocks", "full_kv_indices", FULL)

# Every layer of a model brings the same mask. Each entry has its lists, their state and their blocks.
_built: weakref.WeakKeyDictionary[Any, tuple[list[Tensor], Any, Tensor]] = weakref.WeakKeyDictionary()


def is_block_mask(mask: object) -> bool:
    """Importing that class would take a second."""
    return mask is not None and not isinstance(mask, (Tensor, tuple)) and hasattr(mask, "kv_num_blocks")


def blocks_of(mask: Any, q: Tensor, k: Tensor) -> tuple[Tensor, list[int]]:
    """Validate a `BlockMask` for padded operands. Return its blocks and their size."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if mask.seq_lengths[0] != queries or mask.seq_lengths[1] != keys:
        raise ValueError(
            f"mask must be a BlockMask for Sq = {queries} and Sk = {keys}, got one for {mask.seq_lengths}"
        )
    size = [check_int("mask.BLOCK_SIZE", x, 1) for x in mask.BLOCK_SIZE]
    rows, columns = (queries + size[0] - 1) // size[0], (keys + size[1] - 1) // size[1]
    lists: list[Tensor] = []
    for counts_name, indices_name, _ in _LISTS:
        counts, indices = getattr(mask, counts_name), getattr(mask, indices_name)
        if counts is None and lists:
            break
        axes = "B or 1", "H or 1", "rows"
        shape = check_tensor(f"mask.{counts_name}", counts, axes, INTEGERS, q.device)
        listed = check_tensor(f"mask.{indices_name}", indices, (*axes, "n"), INTEGERS, q.device)
        if (shape[0] != batch and shape[0] != 1) or (shape[1] != heads and shape[1] != 1) or shape[2] != rows:
            raise ValueError(
                f"mask.{counts_name} must have shape [B or 1, H or 1, rows] with B = {batch}, H = {heads} "
                f"and rows = {rows}, got {list(shape)}"
            )
        if listed[:3] != shape:
            raise ValueError(
                f"mask.{indices_name} must have a list for each of {list(shape)}, got {list(listed)}"
            )
        lists += [counts, indices]

    # An inference tensor does not count its changes, and a graph's replay would not look at the count.
    if (
        is_compiling()
        or needs_operator(*lists)
        or is_capturing(q.device)
        or any(map(Tensor.is_inference, lists))
    ):
        return _build(lists, columns), size
    stream = torch.cuda.current_stream(q.device) if q.is_cuda else None
    state = [(id(x), x._version) for x in lists], columns, stream, torch.is_inference_mode_enabled()
    if mask not in _built or _built[mask][1] != state:
        _built[mask] = lists, state, _build(lists, columns)
    return _built[mask][2], size


def _build(lists: list[Tensor], columns: int) -> Tensor:
    """Entries past a list's count, or outside the keys, go to a spare column."""
    grids = []
    for i in range(len(lists) // 2):
        counts, indices = lists[2 * i], lists[2 * i + 1].long()
        places = torch.arange(indices.shape[3], device=indices.device)
        is_used = (places < counts[..., None]) & (indices >= 0) & (indices < columns)
        grid = indices.new_zeros(*indices.shape[:3], columns + 1, dtype=torch.uint8)
        grids.append(grid.scatter(3, torch.where(is_used, indices, columns), _LISTS[i][2])[..., :columns])
    return torch.maximum(grids[0], grids[-1]).contiguous()
