"""Running validated DSA calls over FP8 caches on a backend. `select` and `attention` do that."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from keen_attn.eager import dsa_paged as eager
from keen_attn.eager.fp8_cache import slot_count
from keen_attn.kernels.launch import indexer, indexer_paged, sparse, sparse_paged
from keen_attn.ops.arguments import MOST_KEYS
from keen_attn.ops.backends import choose
from keen_attn.ops.metadata import check_block_table, checks_requested
from keen_attn.ops.registrar import Operator
from keen_attn.options import SparseOptions, Tensors, pick


def _select(
    q: Tensor,
    k_cache: Tensor,
    weights: Tensor,
    seqlens_k: Tensor,
    block_table: Tensor,
    topk: int,
    backend: str,
) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1], topk), dtype=torch.int32)


def _run_select(tensors: Tensors, topk: int, backend: str) -> None:
    q, cache, seqlens_k, block_table = pick(tensors, "q k_cache seqlens_k block_table")
    # Checked on real tensors, where it puts no bound on a traced size.
    if (count := slot_count(cache)) > MOST_KEYS:
        raise ValueError(f"k_cache must have at most {MOST_KEYS} slots, since they are int32, got {count}")
    device = choose(backend, q, indexer.unsupported, q.dtype, q.shape[3], q.shape[2], topk)
    if device is None or checks_requested(q):
        least, longest = pad(seqlens_k.to("cpu", torch.int64), (1, 0)).aminmax(dim=1)
        check_block_table(torch.zeros_like(longest), longest.where(least >= 0, least), block_table, cache)
    if device is None:
        eager.select(tensors, longest.tolist())
    else:
        indexer_paged.select(device, tensors, topk)


def _attention(
    q: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    sink: Tensor | None,
    extra_cache: Tensor | None,
    extra_slots: Tensor | None,
    options: SparseOptions,
) -> tuple[Tensor, Tensor]:
    rows, heads, _ = q.shape
    return q.new_empty(rows, heads, options.value_dim), q.new_empty(rows, heads, dtype=torch.float32)


def _run_attention(tensors: Tensors, options: SparseOptions) -> None:
    q = tensors["q"]
    device = choose(options.backend, q, sparse.unsupported, q.dtype, q.shape[2], options.value_dim)
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    return eager.attend(tensors, options) if device is None else sparse_paged.attend(device, tensors, options)


select = Operator("dsa_topk_paged_v1", _run_select, _select, out=None)
attention = Operator("sparse_mla_paged_v1", _run_attention, _attention, out=None, lse=None)
