"""Launching the warm-up loss on validated tensors. It writes every element of its contiguous outputs.

Both passes go through the pairs of a query and a key one *slab* at a time, which bounds their scratch. For
each, the kernels leave a number for every pair in a table, and others read that.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from keen_attn.kernels.launch import attention
from keen_attn.kernels.launch.arguments import address_of, check_rows, dtype_name
from keen_attn.kernels.launch.families import family_of
from keen_attn.kernels.launch.indexer_loss import LOG2_E, floats, share_out, unsupported_indexer
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.sparse import with_positive_scale
from keen_attn.kernels.launch.staging import readable_in_eights, write_back
from keen_attn.kernels.specs.tuning.warmup import tiling
from keen_attn.kernels.specs.warmup import (
    SLOPE_LIFT,
    SPLIT_TILES,
    TILE,
    Job,
    WarmupDivergenceSpec,
    WarmupSpec,
)
from keen_attn.kernels.specs.wide import INDEX_DIM, PANEL
from keen_attn.options import LossOptions, Tensors, pick
from keen_attn.runtime import targets
from keen_attn.runtime.devices import Device
from keen_attn.runtime.streams import is_capturing

MOST_HEAD_DIM = 576
_DIVERGENCE = WarmupDivergenceSpec()
_WIDEST_TILE = 2 * TILE
# A table of 128 MiB, in multiples of the tiles. The keys are also the chunk of the sums for `dq`.
_SLAB_QUERIES, _SLAB_KEYS = 4096, 8192
# Launching an empty slab is cheap, but their number is quadratic. Past this many, the host reads the spans.
_MOST_BLIND_SLABS = 64


def unsupported(target: str, dtype: torch.dtype, index_dim: int, head_dim: int) -> list[str]:
    """Every reason why no kernel serves such a call."""
    reasons = attention.unsupported(target, dtype, head_dim, head_dim, limit=MOST_HEAD_DIM)
    return reasons + unsupported_indexer(index_dim)


@functools.cache
def make_spec(job: Job, dtype: torch.dtype, head_dim: int, *, arch: str = targets.HOPPER) -> WarmupSpec:
    """`head_dim` is the attention's."""
    width = _padded(head_dim, PANEL) if job in ("norms", "targets") else INDEX_DIM
    family = family_of(arch).sparse.NAME
    return WarmupSpec(job, dtype_name(dtype), width, family, tiling(job, width, family))


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


def _finite(x: Tensor) -> Tensor:
    """A contiguous copy of the kernels' width. A NaN reaches its own document through the slopes."""
    copy = x.new_zeros(*x.shape[:-1], INDEX_DIM)
    copy[..., : x.shape[-1]] = x.detach()
    return copy.nan_to_num_(0, 0, 0)


class _Strip(NamedTuple):
    """The slabs that have the same queries, and those queries' operands."""

    rows: slice
    columns: list[slice]
    q: Tensor
    scale: float  # of `q`; above 0
    index_q: Tensor
    weights: Tensor
    norms: Tensor


class _Pass:
    def __init__(self, device: Device, tensors: Tensors, options: LossOptions) -> None:
        self.device, self.tensors, self.options = device, tensors, options
        q, k, index_k, starts, ends = pick(tensors, "q k index_k starts ends")
        check_rows(max(len(q), len(k)))
        self.k, self.index_k = (readable_in_eights(x if x.ndim == 3 else x[:, None]) for x in (k, index_k))
        # An empty range becomes the one that leaves any span as it is.
        self.ranges = q.new_empty(_padded(len(q), TILE), 2, dtype=torch.int32)
        self.ranges[:, 0], self.ranges[:, 1] = len(k), 0
        starts, ends = starts.clamp(0, len(k)), ends.clamp(0, len(k))
        empty = starts >= ends
        self.ranges[: len(q), 0] = starts.masked_fill_(empty, len(k))
        self.ranges[: len(q), 1] = ends.masked_fill_(empty, 0)
        tiles = self.ranges.view(-1, TILE, 2)
        self.spans = torch.stack([tiles[..., 0].amin(1), tiles[..., 1].amax(1)], 1)
        pitch = min(_padded(len(k), _WIDEST_TILE), _SLAB_KEYS)
        self.table = self.scratch(min(len(self.ranges), _SLAB_QUERIES), pitch)

    def scratch(self, *shape: int) -> Tensor:
        return self.k.new_empty(shape, dtype=torch.float32)

    def strips(self, norms: Tensor) -> Iterator[_Strip]:
        index_q, weights, q = (x.detach() for x in pick(self.tensors, "index_q weights q"))
        firsts, keys = range(0, len(q), _SLAB_QUERIES), len(self.k)
        columns = [slice(key, min(key + _SLAB_KEYS, keys)) for key in range(0, keys, _SLAB_KEYS)]
        blind = len(firsts) * len(columns) <= _MOST_BLIND_SLABS or is_capturing(q.device)
        spans = None if blind else self.spans.tolist()
        for first in firsts:
            rows, needed = slice(first, min(first + _SLAB_QUERIES, len(q))), columns
            if spans is not None:
                own = spans[first // TILE : (first + _SLAB_QUERIES) // TILE]
                needed = [x for x in columns if any(start < x.stop and x.start < end for start, end in own)]
            signed = with_positive_scale(readable_in_eights(q[rows]), self.options.attn_scale)
            indexer = readable_in_eights(index_q[rows]), floats(weights[rows])
            yield _Strip(rows, needed, *signed, *indexer, norms[rows])

    def slab(self, strip: _Strip, columns: slice, table: Tensor) -> tuple[int, ...]:
        """Its `SlabNumbers`."""
        first, (queries, _, softmaxes) = strip.rows.start, strip.norms.shape
        addresses = map(address_of, (self.ranges[first:], self.spans[first // TILE :], table, strip.norms))
        return *addresses, softmaxes, queries, columns.start, columns.stop - columns.start, table.shape[1]

    def walk(
        self,
        job: Job,
        strip: _Strip,
        columns: slice,
        operands: tuple[Tensor, Tensor] | None = None,
        *,
        table: Tensor | None = None,
        weights: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        """`operands` are its rows and columns, if those are not the attention's."""
        heads, group = strip.q.shape[1], strip.q.shape[1] // self.k.shape[1]
        if operands is not None:
            heads = group = strip.index_q.shape[1]
        kernel = load(make_spec(job, strip.q.dtype, strip.q.shape[2], arch=self.device.arch), self.device)
        kernel(
            *(operands or (strip.q, self.k[columns])),
            (strip.scale * LOG2_E, self.options.index_scale * LOG2_E),
            self.slab(strip, columns, self.table if table is None else table),
            (heads, group, int("dq" in self.tensors), address_of(weights), address_of(out)),
        )

    def score(self, strip: _Strip, columns: slice) -> None:
        self.walk("scores", strip, columns, (strip.index_q, self.index_k[columns]), weights=strip.weights)


def forward(device: Device, tensors: Tensors, options: LossOptions) -> None:
    q, k, extra_lse, losses, norms = pick(tensors, "q k extra_lse losses norms")
    losses = losses.detach().zero_()
    norms = losses.new_zeros(len(q), 2, q.shape[1] + 1) if norms is None else norms.zero_()
    if not len(q) * len(k):
        return
    work, masses = _Pass(device, tensors, options), torch.zeros_like(losses)
    norms[:, 0, -1], norms[:, 1, -1] = torch.finfo(torch.float32).min, -math.inf
    target_table = torch.empty_like(work.table)
    for strip in work.strips(norms):
        work.walk("norms", strip, slice(0, len(k)))
        if extra_lse is None:
            strip.norms[:, 1, :-1] += math.log2(q.shape[1])
        else:
            share_out(strip.norms[..., :-1], strip.scale, extra_lse[strip.rows])
        for columns in strip.columns:
            work.score(strip, columns)
            work.walk("targets", strip, columns, table=target_table)
            addresses = target_table.data_ptr(), masses[strip.rows].data_ptr()
            slab = work.slab(strip, columns, work.table)
            load(_DIVERGENCE, device)(losses[strip.rows], options.index_scale * LOG2_E, slab, addresses)


def _differentiate(work: _Pass, strip: _Strip, keys: Tensor, key_sums: Tensor) -> None:
    """Write the gradients of a strip's queries and weights, and add to those of the keys."""
    dloss, dq, dweights = (x.detach()[strip.rows] for x in pick(work.tensors, "dloss dq dweights"))
    queries, pulls = _finite(strip.index_q), floats(dloss)[:, None] * work.options.index_scale
    strip = strip._replace(norms=strip.norms.clone(memory_format=torch.contiguous_format))
    strip.norms[:, 1, -1:] += pulls * 0  # a NaN, like the operands', reaches only the slopes in its range
    pulls.nan_to_num_(0, 0, 0)
    factors = (strip.weights * pulls).nan_to_num_(0, 0, 0)
    factors.masked_fill_(work.ranges[strip.rows, 1:] == 0, 0)  # a query without keys may hold anything
    # For fp16. As a power of two, it changes no bit of a smaller factor until that turns subnormal.
    unit = factors.abs().amax().log2().ceil().clamp(-100, 127).exp2()
    rows, (heads, pitch) = _padded(len(queries), TILE), (queries.shape[1], work.table.shape[1])
    by_heads = work.scratch(heads, rows).zero_()
    by_heads[:, : len(queries)] = factors.T / unit

    query_sums = work.scratch(rows, heads, INDEX_DIM).zero_()
    splits = work.scratch(-(-rows // (SPLIT_TILES * TILE)), pitch, INDEX_DIM)
    for columns in strip.columns:
        work.score(strip, columns)
        work.walk("targets", strip, columns)
        own = keys[columns, None]
        work.walk("dq", strip, columns, (queries.view(-1, 1, INDEX_DIM), own), out=query_sums)
        work.walk("dk", strip, columns, (own, queries), weights=by_heads, out=splits.zero_())
        key_sums[columns].addcmul_(splits[:, : len(own)].sum(0), unit, value=1 / SLOPE_LIFT)
    sums = query_sums[: len(queries)]
    torch.mul(sums[..., : dq.shape[2]], factors[..., None] / SLOPE_LIFT, out=dq)
    torch.mul(sums.mul_(queries).sum(2), pulls / SLOPE_LIFT, out=dweights)


def backward(device: Device, tensors: Tensors, options: LossOptions) -> None:
    """Every sum has a fixed order."""
    index_q, index_k, norms, dk = pick(tensors, "index_q index_k norms dk")
    if not len(index_q) * len(index_k):
        for gradient in pick(tensors, "dq dk dweights"):
            gradient.detach().zero_()
        return
    work, keys = _Pass(device, tensors, options), _finite(index_k)
    key_sums = work.scratch(*keys.shape).zero_()
    for strip in work.strips(norms):
        _differentiate(work, strip, keys, key_sums)
    write_back(dk, key_sums)
