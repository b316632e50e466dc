"""Other libraries' serving kernels. A rival maps a batch to a call that does the same work as ours."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

import serving_cases as cases
from measure import Call

Rival = Callable[[Any], Call]


def flash_attention_3() -> Rival:
    """With an e4m3 cache it also takes e4m3 queries, and rounds its weights to e4m3."""
    from flash_attn_interface import flash_attn_with_kvcache

    def prepare(batch: cases.Paged) -> Call:
        operands = batch.q.to(batch.k.dtype), batch.k, batch.v
        options = {"cache_seqlens": batch.lengths, "page_table": batch.table, "causal": True}
        return lambda: flash_attn_with_kvcache(*operands, **options)

    return prepare


def flashmla() -> Rival:
    """From sgl-flash-mla, whose legacy kernels are Hopper's. The sparse one needs heads padded to 64."""
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    def prepare(batch: cases.DenseMla | cases.Sparse) -> Call:
        plan, heads, options = get_mla_metadata()[0], batch.q.shape[2], {"use_legacy": True}
        if isinstance(batch, cases.DenseMla):
            operands = batch.q, batch.k, batch.table, batch.lengths
        else:
            operands = F.pad(batch.q, (0, 0, 0, -heads % 64)), batch.cache, None, None
            options |= {"is_fp8_kvcache": True, "indices": batch.slots}
        return lambda: flash_mla_with_kvcache(*operands, 512, plan, **options)[0][:, :, :heads]

    return prepare


def deepgemm() -> Rival:
    """Its scores and `torch.topk`. That gives positions in no order, and not yet slots."""
    import deep_gemm

    def prepare(batch: cases.Indexer) -> Call:
        plan = deep_gemm.get_paged_mqa_logits_metadata(batch.lengths, cases.DSA_PAGE, deep_gemm.get_num_sms())
        operands = batch.q, batch.cache, batch.weights.flatten(0, 1), batch.lengths, batch.table, plan
        longest = int(batch.lengths.max())

        def run() -> Any:
            scores = deep_gemm.fp8_paged_mqa_logits(*operands, longest, clean_logits=False)
            return scores.topk(cases.TOPK, sorted=False).indices

        return run

    return prepare
