"""The DSA indexer and sparse MLA over FP8 caches, in plain PyTorch. Both read only the keys they need."""

import torch
from torch import Tensor

from keen_attn.eager import fp8_cache, indexer, sparse
from keen_attn.eager.selection import Block
from keen_attn.options import SparseOptions, Tensors, pick


def select(tensors: Tensors, longest: list[int]) -> None:
    """`longest` has the most keys that a query of each request sees."""
    q, cache, weights, lengths, table, out = pick(tensors, "q k_cache weights seqlens_k block_table out")
    page_size = cache.shape[1]
    out.fill_(-1)
    for b, count in enumerate(longest):
        if count:
            positions = torch.arange(count, device=q.device)
            slots = table[b, positions // page_size].long() * page_size + positions % page_size
            (k, scales, _), ids = fp8_cache.read_parts(cache, slots), torch.empty_like(out[b])
            indexer.select(q[b], k, weights[b], scales[:, 0], torch.zeros_like(lengths[b]), lengths[b], ids)
            out[b] = slots[ids].masked_fill_(ids < 0, -1)


def attend(tensors: Tensors, options: SparseOptions) -> None:
    given = tuple(pick(tensors, "kv_cache slots")), tuple(pick(tensors, "extra_cache extra_slots"))
    sources = [(cache, slots) for cache, slots in given if cache is not None and cache.numel()]
    # The ids number the slots of both caches in turn.
    ids, count = tensors["slots"][:, :0].long(), 0
    for cache, slots in sources:
        slots, own = slots.long(), fp8_cache.slot_count(cache)
        ids, count = torch.cat([ids, (slots + count).where((slots >= 0) & (slots < own), -1)], 1), count + own

    def gather(block: Block) -> Tensor:
        keys = torch.cat([_keys(cache, slots[block.rows], block.dtype) for cache, slots in sources], 1)
        return keys.masked_fill_(block.skipped[..., None], 0)

    sparse.attend(tensors, options, ids, count, gather)


def _keys(cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    inside = slots.long().clamp(0, fp8_cache.slot_count(cache) - 1)
    return fp8_cache.read(cache, inside.flatten(), dtype).unflatten(0, slots.shape)
