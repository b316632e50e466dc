"""Launching dense MLA on validated tensors. See `sparse/dense/` for its pieces and shares."""

import functools
import math

import torch
from torch import Tensor

from keen_attn.kernels.launch import sparse
from keen_attn.kernels.launch.arguments import Launch, address_of, check_rows, dtype_name, ints
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.mailbox import mailbox
from keen_attn.kernels.launch.staging import addressable, readable, staged
from keen_attn.kernels.specs.attention import ANCHORED_CHUNK, MAX_ROWS
from keen_attn.kernels.specs.dense_mla import MOST_IDS, MOST_QUERIES, RECORD_BYTES, DenseMlaSpec
from keen_attn.kernels.specs.tuning import dsa_paged as tuning
from keen_attn.kernels.specs.wide import VALUE_DIM
from keen_attn.options import PagedOptions, Tensors, pick
from keen_attn.runtime.devices import Device

_PIECE_KEYS = 4 * ANCHORED_CHUNK  # the tensor cores would bias a longer sum
_PART_ROWS = 2**18  # pieces times heads, beyond which a launch takes fewer queries. Each is 1 KiB


@functools.cache
def make_spec(arch: str, dtype: torch.dtype, head_dim: int, heads: int) -> DenseMlaSpec:
    return tuning.dense(dtype_name(dtype), head_dim, heads, arch)


def may_serve(tensors: Tensors, options: PagedOptions) -> bool:
    """Whether it serves those calls with these layouts in which both caches start at the same address."""
    q, k, v, lengths = pick(tensors, "q k_cache v_cache seqlens_k")
    if k.shape[2] != 1 or k.shape[3] not in sparse.HEAD_SIZES or v.shape[3] != VALUE_DIM:
        return False
    if k.dtype != q.dtype or (options.scoring is not None and options.scoring.expression):
        return False
    if k.stride() != v.stride() or not addressable(k):
        return False
    _, page_ids, key_ids = _ids(k)
    is_empty = not q.numel() * k.numel() * tensors.get("block_table", lengths).numel()
    return not is_empty and (len(k) - 1) * page_ids + (k.shape[1] - 1) * key_ids < MOST_IDS


def _ids(cache: Tensor) -> tuple[int, int, int]:
    """The bytes from one id to the next, and the cache's strides in ids."""
    strides = [stride * (size > 1) for size, stride in zip(cache.shape[:2], cache.stride(), strict=False)]
    unit = math.gcd(*strides) or 1
    return unit * cache.itemsize, strides[0] // unit, strides[1] // unit


def _table(tensors: Tensors) -> Tensor:
    if "block_table" in tensors:
        return tensors["block_table"].contiguous()
    return torch.arange(len(tensors["seqlens_k"]), device=tensors["q"].device)[:, None]


def prepare(device: Device, tensors: Tensors, options: PagedOptions) -> Launch:
    (rows, heads, head_dim), cache, table = tensors["q"].shape, tensors["k_cache"], _table(tensors)
    check_rows(max(rows, table.numel()))
    spec = make_spec(device.arch, cache.dtype, head_dim, heads)
    tiling, kernel, scale = spec.tiling, load(spec, device), options.scale_for(head_dim)
    left, right = (reach if 0 <= reach < MAX_ROWS else MAX_ROWS for reach in (options.left, options.right))
    room = min(table.shape[1] * cache.shape[1], MAX_ROWS - 1)
    page_size = cache.shape[1] if "block_table" in tensors else MAX_ROWS

    shares = max(device.sm_count * tiling.residents // -(-heads // tiling.rows), 1)
    most_steps = _PIECE_KEYS // tiling.columns
    cost = -(-min(room, left + right + 1) // tiling.columns) + spec.overhead  # of a query, at most
    queries = max(min(rows, MOST_QUERIES, _PART_ROWS // (heads * (-(-cost // most_steps) + 1))), 1)
    pieces = queries + shares * (queries * cost // (shares * most_steps) + 1)  # one more for each unit
    plan_words = (shares + 1 + queries + pieces) * RECORD_BYTES // 4
    numbers = (  # in the order of `DenseMlaNumbers`, after a launch's own two
        *(shares, most_steps, int(options.deterministic), left, right, len(table)),
        *(ints(x)[1] for x in (tensors["cu_seqlens_q"], tensors["seqlens_k"], table.new_empty(1))),
        *(table.shape[1], room, len(cache), page_size.bit_length() - 1, *_ids(cache)),
    )
    launches = [(first, min(queries, rows - first), *numbers) for first in range(0, rows, queries)]

    def launch(tensors: Tensors) -> None:
        mailbox.check()
        q, factor = sparse.with_positive_scale(tensors["q"].detach(), scale)
        parts = q.new_empty(pieces, heads, VALUE_DIM)
        plan, stats = (q.new_empty(words, dtype=torch.int32) for words in (plan_words, pieces * heads * 2))
        addressed = (  # in the order of `DenseMlaAddresses`
            *pick(tensors, "k_cache cu_seqlens_q seqlens_k"),
            *(_table(tensors), sparse.plain_floats(tensors.get("sink")), tensors.get("lse"), plan, stats),
        )
        addresses = *map(address_of, addressed), mailbox.open()
        for each in launches:
            kernel(q, tensors["out"], parts, (factor * math.log2(math.e), factor), each, addresses)

    return staged(launch, tensors, readable, (), ("out",))
