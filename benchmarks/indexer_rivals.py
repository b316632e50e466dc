"""Other ways to run the indexer. A rival maps a batch to its calls by name, or to none that it can serve."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import indexer_cases as cases
from indexer_cases import Batch
from measure import Call

Rival = Callable[[Batch], dict[str, Call]]

_PRODUCTS = 1 << 29  # in one of PyTorch's chunks: 1 GiB of bf16
_DEEPGEMM_ROWS = 2112  # 16 queries for each SM of an H100 or H200


def product_and_topk(q: Tensor, k: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Causal top keys, from every score at once in the inputs' dtype. Ids are in no order."""
    scores = (weights.to(q.dtype)[:, None] @ (q @ k.T).relu_())[:, 0]
    return _best(scores, ends)


def pytorch() -> Rival:
    def run(batch: Batch) -> Tensor:
        queries, keys = len(batch.q), len(batch.k)
        ids = batch.ends.new_empty(queries, cases.TOPK)
        height = max(_PRODUCTS // (cases.HEADS * keys), 1)
        for first in range(0, queries, height):
            rows, seen = slice(first, first + height), max(keys - queries + first + height, cases.TOPK)
            ids[rows] = product_and_topk(batch.q[rows], batch.k[:seen], batch.weights[rows], batch.ends[rows])
        return ids

    return lambda batch: {"PyTorch in chunks": partial(run, batch)} if batch.k_scale is None else {}


def deepgemm() -> Rival:
    """DeepSeek's FP8 kernel, which stores the scores and selects nothing."""
    from deep_gemm import fp8_mqa_logits

    def run(batch: Batch, select: bool) -> Tensor:
        queries, keys = len(batch.q), len(batch.k)
        ids = batch.ends.new_empty(queries, cases.TOPK if select else 0)
        for first in range(0, queries, _DEEPGEMM_ROWS):
            rows = slice(first, first + _DEEPGEMM_ROWS)
            ranges = batch.starts[rows], batch.ends[rows]
            scores = fp8_mqa_logits(
                batch.q[rows], (batch.k, batch.k_scale), batch.weights[rows], *ranges, clean_logits=False
            )
            if select:
                ids[rows] = _best(scores[:, : max(keys - queries + rows.stop, cases.TOPK)], batch.ends[rows])
        return ids

    names = {"DeepGEMM, scores alone": False, "DeepGEMM and topk": True}
    return lambda batch: (
        {} if batch.k_scale is None else {name: partial(run, batch, select) for name, select in names.items()}
    )


def _best(scores: Tensor, ends: Tensor) -> Tensor:
    # In a causal chunk, only the last keys can be hidden from any row.
    first = max(scores.shape[1] - max(len(ends), cases.TOPK), 0)
    hidden = torch.arange(first, scores.shape[1], device=ends.device) >= ends[:, None]
    scores[:, first:].masked_fill_(hidden, -torch.inf)
    ids = scores.topk(cases.TOPK, sorted=False).indices
    return ids.masked_fill_(ids >= ends[:, None], -1)
