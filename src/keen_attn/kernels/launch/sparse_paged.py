"""Launching sparse MLA over FP8 caches, on validated tensors. Outputs are contiguous."""

import functools
import math

import torch
from torch import Tensor

from keen_attn.kernels.launch import sparse
from keen_attn.kernels.launch.arguments import address_of, dtype_name
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.staging import readable_pages
from keen_attn.kernels.specs.attention import MAX_ROWS
from keen_attn.kernels.specs.dsa_paged import CacheNumbers, PagedSparseSpec
from keen_attn.kernels.specs.tuning import dsa_paged as tuning
from keen_attn.options import SparseOptions, Tensors, pick
from keen_attn.runtime.devices import Device


@functools.cache
def make_spec(arch: str, dtype: torch.dtype, head_dim: int, heads: int) -> PagedSparseSpec:
    return tuning.sparse(dtype_name(dtype), head_dim, heads, arch)


def _source(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, CacheNumbers]:
    """The pages and the slots as kernels read them, and the numbers of those pages."""
    pages, size, count = readable_pages(cache), max(cache.shape[1], 1), cache.shape[0] * cache.shape[1]
    if count >= MAX_ROWS:
        raise ValueError(f"the kernels take a cache of fewer than {MAX_ROWS} slots, got {count}")
    shift = 31 + (size - 1).bit_length()  # with which the quotient is exact for every slot
    numbers = CacheNumbers(pages.data_ptr(), pages.stride(0), count, size, -(-(1 << shift) // size), shift)
    return pages, sparse.plain_ids(slots, count), numbers


def attend(device: Device, tensors: Tensors, options: SparseOptions) -> None:
    q, cache, slots, sink, out, lse = pick(tensors, "q kv_cache slots sink out lse")
    pages, slots, first = _source(cache, slots)
    extra_pages, extra_slots, extra = pages, slots[:, :0], first
    if "extra_cache" in tensors:
        extra_pages, extra_slots, extra = _source(*pick(tensors, "extra_cache extra_slots"))
    heads, count = q.shape[1], slots.shape[1] + extra_slots.shape[1]
    if not len(q) * count:
        out.zero_()
        lse.fill_(-math.inf)
        return

    spec = make_spec(device.arch, q.dtype, q.shape[2], heads)
    (q, scale), sink = sparse.with_positive_scale(q.detach(), options.scale), sparse.plain_floats(sink)
    split_ids, splits, stats = sparse.split(device, spec.tiling, count, out, None, options.deterministic)
    keys, rows = max(first.slots, extra.slots), spec.tiling.rows
    numbers = (
        sparse.selection(device, slots, keys, heads, split_ids, rows, extra_slots.shape[1]),
        (slots.shape[1], extra_slots.data_ptr(), extra_slots.stride(0) * 4),
        tuple(first),
        tuple(extra),
    )
    addresses = tuple(map(address_of, (lse, sink, None, stats)))
    load(spec, device)(q, out, splits, (scale * math.log2(math.e), scale), numbers, addresses)
