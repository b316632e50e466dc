"""From packed or padded rows to groups of sequences of similar length, and back.

A Python step for each short sequence would cost more than its arithmetic, so short ones share a group. A long
sequence is a group of one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_PADDING = 1.25  # a group may do this many times its useful work,
_FREE_SCORES = 1 << 17  # and this many scores more, which take about as long as starting another group


class PackedRows:
    """The query rows, or the key rows, of a group: `[sequences, longest]` slots, some of them padding."""

    def __init__(self, starts: list[int], lengths: list[int], device: torch.device) -> None:
        self.longest = max(lengths)
        self.lengths = torch.tensor(lengths, device=device)[:, None]
        self.positions = torch.arange(self.longest, device=device)
        self.real = self.positions < self.lengths
        # Padding repeats the sequence's first row, so no slot reads another sequence.
        self._rows = (torch.tensor(starts, device=device)[:, None] + self.positions * self.real).flatten()
        self._real_slots = self.real.flatten().nonzero()[:, 0]
        self._padding_slots = (~self.real).flatten().nonzero()[:, 0]

    def gather(self, x: Tensor) -> Tensor:
        """`[T, ...]` to `[sequences, longest, ...]`, with zeros for padding."""
        slots = x.index_select(0, self._rows).index_fill_(0, self._padding_slots, 0)
        return slots.unflatten(0, self.real.shape)

    def gather_heads(self, x: Tensor, kv_heads: int, dtype: torch.dtype) -> Tensor:
        """`[T, H, D]` to a new `[sequences, kv_heads, longest, H / kv_heads, D]`."""
        heads = self.gather(x).unflatten(2, (kv_heads, -1)).transpose(1, 2)
        return heads.new_empty(heads.shape, dtype=dtype).copy_(heads)

    def scatter_heads(self, heads: Tensor, out: Tensor) -> None:
        """The inverse of `gather_heads`, into this group's rows of `out`."""
        slots = heads.transpose(1, 2).reshape(-1, *out.shape[1:]).index_select(0, self._real_slots)
        out.index_copy_(0, self._rows[self._real_slots], slots.to(out.dtype))


class BatchRows(PackedRows):
    """The rows of some consecutive sequences of a `[B, S, ...]` batch. No slot is padding."""

    def __init__(self, sequences: range, length: int, device: torch.device) -> None:
        self.longest = length
        self.lengths = torch.full((len(sequences), 1), length, device=device)
        self.positions = torch.arange(length, device=device)
        self.real = self.positions < self.lengths
        self._sequences = slice(sequences.start, sequences.stop)

    def gather(self, x: Tensor) -> Tensor:
        return x[self._sequences]

    def scatter_heads(self, heads: Tensor, out: Tensor) -> None:
        self.gather(out).unflatten(2, (heads.shape[1], -1)).copy_(heads.transpose(1, 2))


def cut(heads: Tensor, rows: slice) -> Tensor:
    """A view of some rows of gathered heads, as a matrix for each sequence and key head."""
    return heads[:, :, rows].flatten(2, 3)


class Group(NamedTuple):
    sequences: list[int]
    queries: PackedRows
    keys: PackedRows


def groups(cu_q: Tensor, cu_k: Tensor, heads: int, most_rows: int) -> Iterator[Group]:
    """Group the sequences that have both queries and keys. Several share at most `most_rows` head rows."""
    start_q, start_k = cu_q.tolist(), cu_k.tolist()
    len_q, len_k = cu_q.diff().tolist(), cu_k.diff().tolist()
    batches: list[list[int]] = []
    longest_q = longest_k = useful = 0
    for b in sorted(range(len(len_q)), key=lambda b: (len_k[b], len_q[b])):
        if not (len_q[b] and len_k[b]):
            continue
        longest_q, longest_k, useful = max(longest_q, len_q[b]), len_k[b], useful + len_q[b] * len_k[b]
        count = len(batches[-1]) + 1 if batches else 0
        fits = 0 < count * max(longest_q, longest_k) * heads <= most_rows
        if fits and (count * longest_q * longest_k - _PADDING * useful) * heads <= _FREE_SCORES:
            batches[-1].append(b)
        else:
            batches.append([b])
            longest_q, useful = len_q[b], len_q[b] * len_k[b]
    for batch in batches:
        queries = PackedRows([start_q[b] for b in batch], [len_q[b] for b in batch], cu_q.device)
        keys = PackedRows([start_k[b] for b in batch], [len_k[b] for b in batch], cu_q.device)
        yield Group(batch, queries, keys)


def batch_groups(q: Tensor, k: Tensor, most_rows: int) -> Iterator[Group]:
    """`groups` for a `[B, S, H, D]` batch."""
    (batch, len_q, heads, _), len_k = q.shape, k.shape[1]
    if not (len_q and len_k):
        return
    count = max(most_rows // (max(len_q, len_k) * heads), 1)
    for first in range(0, batch, count):
        part = range(first, min(first + count, batch))
        yield Group(list(part), BatchRows(part, len_q, q.device), BatchRows(part, len_k, q.device))


def unpage(
    kv_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cu_q: Tensor,
    cu_k: Tensor,
    page_ids: Tensor,
    page_indptr: Tensor,
    num_targets: Tensor | int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed keys, values and their offsets, from a paged cache and the targets beside it, if any."""
    page_size = kv_cache.shape[2]
    lengths = cu_k.long().diff() * (cu_q.diff() > 0)  # keys without queries are never read
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    sequence = torch.repeat_interleave(lengths)
    position = torch.arange(len(sequence), device=sequence.device) - offsets[sequence]
    cached = position < (lengths if k is None else lengths - num_targets)[sequence]

    packed = kv_cache.new_empty(len(sequence), 2, *kv_cache.shape[3:])
    j = position[cached]
    packed[cached] = kv_cache[page_ids[page_indptr[sequence[cached]] + j // page_size], :, j % page_size]
    if k is not None and v is not None:
        rows = (position + (cu_q[1:] - lengths)[sequence])[~cached]
        packed[~cached] = torch.stack([k[rows], v[rows]], 1)
    return packed[:, 0], packed[:, 1], offsets
