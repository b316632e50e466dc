"""Where FlashAttention's caches hold each sequence. Nothing here reads back from a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from keen_attn.compat._shared import first_wrong
from keen_attn.eager.kept_rows import repeat_kept
from keen_attn.ops.arguments import FLOATS, INTEGERS, check_shaped, check_tensor
from keen_attn.ops.modes import any_autocast


class Cache(NamedTuple):
    """Position `j` of sequence `b` is in page `table[b, j // P]`, or in page `b` without a table."""

    k: Tensor
    v: Tensor
    table: Tensor | None
    table_name: str = "block_table"
    holder: str = "k_cache"  # the argument whose size limits `room`

    @property
    def room(self) -> int:
        """How many positions each sequence has."""
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def check_pages(self, starts: Tensor, ends: Tensor) -> None:
        """Check the pages of each sequence's positions from `starts` up to `ends`."""
        if self.table is None:
            return
        (count, size), columns = self.k.shape[:2], self.table.shape[1]
        firsts = torch.arange(columns, device=starts.device) * size
        used = torch.maximum(firsts, starts[:, None]) < torch.minimum(firsts + size, ends[:, None])
        if (i := first_wrong((used & ((self.table < 0) | (self.table >= count))).flatten())) is not None:
            b, column = divmod(i, columns)
            raise ValueError(
                f"{self.table_name} must name pages of the cache, in [0, {count}), "
                f"got {int(self.table[b, column])} in column {column} for sequence {b}"
            )

    def write(self, sequences: Tensor, positions: Tensor, wanted: Tensor, k: Tensor, v: Tensor) -> None:
        """Store the `wanted` rows of `k` and `v`, whose positions are in the room. A bad page gets none."""
        count, size = self.k.shape[:2]
        if count == 0 or self.room == 0 or k.shape[0] == 0:
            return
        positions = positions.clamp(0, self.room - 1)
        pages = sequences if self.table is None else self.table[sequences, positions // size].long()
        wanted = wanted & (pages >= 0) & (pages < count)
        rows = repeat_kept(wanted)  # if none is wanted, each stores what its place holds already
        place, stored = (pages[rows].clamp(0, count - 1), positions[rows] % size), wanted[rows, None, None]
        for cache, new in ((self.k, k), (self.v, v)):
            cache[place] = torch.where(stored, new[rows], cache[place])

    def for_operator(self, batch: int, leftpad: Tensor | None) -> "Cache":
        """The same keys from `leftpad` on, in pages whose size is a power of two if there is a table."""
        if self.table is None and leftpad is None:
            return self
        size, device = self.k.shape[1], self.k.device
        part = 1
        while leftpad is None and size % (2 * part) == 0 and part < size:
            part *= 2
        if part == size and leftpad is None:
            return self
        table = torch.arange(batch, device=device)[:, None] if self.table is None else self.table.long()
        parts = size // part
        table = (table[:, :, None] * parts + torch.arange(parts, device=device)).flatten(1)
        if leftpad is not None:
            columns = torch.arange(self.room, device=device) + leftpad[:, None]
            table = table.gather(1, columns.clamp(0, self.room - 1))
        k, v = (x.unflatten(1, (parts, part)).flatten(0, 1) for x in (self.k, self.v))
        return Cache(k, v, table)


def check_cache(
    k: Tensor, v: Tensor, table_name: str, table: Tensor | None, chosen: Tensor | None, q: Tensor, batch: int
) -> Cache:
    """`chosen` is `cache_batch_idx`. It picks the rows of the table, or without one, the pages."""
    dtypes = FLOATS if any_autocast() else (q.dtype,)
    shape = check_tensor("k_cache", k, ("pages", "P", "Hk", "D"), dtypes, q.device)
    if check_tensor("v_cache", v, ("pages", "P", "Hk", "Dv"), (k.dtype,), q.device)[:3] != shape[:3]:
        raise ValueError(
            f"v_cache must have k_cache's first three sizes {list(shape[:3])}, got {list(v.shape)}"
        )
    name, rows = "k_cache", shape[0]
    if table is not None:
        name, rows = table_name, check_tensor(table_name, table, ("B", "n"), INTEGERS, q.device)[0]
    if chosen is None:
        if rows < batch or (table is not None and rows != batch):
            raise ValueError(f"{name} must have a row for each of the {batch} sequences, got {rows}")
        return Cache(k, v, table, table_name, name)

    check_shaped("cache_batch_idx", chosen, ("B",), (batch,), q, INTEGERS)
    if rows == 0 and batch > 0:
        raise ValueError(f"cache_batch_idx must name rows of {name}, which has none")
    outside = (chosen < 0) | (chosen >= rows)
    if (b := first_wrong(outside)) is not None:
        raise ValueError(
            f"cache_batch_idx must name rows of {name}, in [0, {rows}), got {int(chosen[b])} at index {b}"
        )
    if table is None:
        return Cache(k, v, chosen[:, None])
    return Cache(k, v, table[chosen.clamp(0, rows - 1)].masked_fill(outside[:, None], -1), table_name, name)
