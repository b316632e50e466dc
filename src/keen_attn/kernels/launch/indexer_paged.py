"""Launching the DSA indexer over a paged FP8 cache, on validated tensors."""

import functools
import math

import torch

from keen_attn.kernels.launch import indexer
from keen_attn.kernels.launch.arguments import check_rows, ints
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.mailbox import mailbox
from keen_attn.kernels.launch.staging import readable_pages
from keen_attn.kernels.specs.dsa_paged import LONG_SPLIT, PagedIndexerNumbers, PagedIndexerSpec
from keen_attn.kernels.specs.indexer import CANDIDATE_BYTES, MAX_SPLITS, SPLIT_KEYS
from keen_attn.kernels.specs.tuning import dsa_paged as tuning
from keen_attn.options import Tensors, pick
from keen_attn.runtime.devices import Device

_MOST_ROWS = 4096  # of one launch, which bounds its scratch
_SPARE_SPLITS = 4  # a long request among short ones may take this many times its share of the blocks


@functools.cache
def make_spec(arch: str, heads: int, request_rows: int) -> PagedIndexerSpec:
    return tuning.indexer(heads, request_rows, arch)


def _plan(spec: PagedIndexerSpec, groups: int, room: int, topk: int, sm_count: int) -> tuple[int, int, int]:
    """The least and the most splits of a row with up to `room` keys, and the capacity of their lists."""
    least = max(min(sm_count * spec.residents // groups, -(-room // SPLIT_KEYS), MAX_SPLITS), 1)
    most = max(min(_SPARE_SPLITS * least, -(-room // LONG_SPLIT), MAX_SPLITS), least)
    step = 2 * spec.warps * spec.key_tile  # half of a list also holds whole steps of a block
    # A list needs no more room than its split has keys. Otherwise half of it must hold a narrowed one.
    keys = max(-(-room // least), SPLIT_KEYS)
    return least, most, -(-min(keys, max(LONG_SPLIT, 3 * topk)) // step) * step


def select(device: Device, tensors: Tensors, topk: int) -> None:
    q, cache, weights, lengths, table, out = pick(tensors, "q k_cache weights seqlens_k block_table out")
    mailbox.check()
    if not out.numel():
        return
    request_rows, (pages, page_size), room = q.shape[1], cache.shape[:2], table.shape[1] * cache.shape[1]
    check_rows(max(lengths.numel(), room))
    spec = make_spec(device.arch, q.shape[2], math.gcd(request_rows, 4))
    q = indexer.operand(q.detach().view(torch.uint8).flatten(0, 1))
    lengths, cache = lengths.flatten(), readable_pages(cache)
    weights = (weights.float() if weights.dtype == torch.float64 else weights).flatten(0, 1)
    slots = out.flatten(0, 1)  # a copy, unless the strides allow a view
    for first in range(0, len(q), _MOST_ROWS):
        rows = slice(first, first + _MOST_ROWS)
        groups = len(q[rows]) // spec.group
        least, splits, capacity = _plan(spec, groups, room, topk, device.sm_count)
        lists = groups * splits * spec.group
        scratch = q.new_empty(lists * (capacity * CANDIDATE_BYTES + 4), dtype=torch.uint8)
        numbers = (  # in the order of `IndexerNumbers`
            *(groups * spec.group, room, topk, groups * splits, groups, splits, capacity, scratch.data_ptr()),
            *indexer.tensor_numbers(0, lengths, q[rows], weights[rows], None, slots[rows]),
        )
        paged = PagedIndexerNumbers(
            *(first, request_rows, least, device.sm_count),
            *(cache.data_ptr(), cache.stride(0), pages, page_size.bit_length() - 1),
            *(*ints(table.T), table.stride(0) * table.itemsize, mailbox.open()),
        )
        load(spec, device)(scratch, numbers, tuple(paged))
    if slots.data_ptr() != out.data_ptr():
        out.copy_(slots.view(out.shape))
