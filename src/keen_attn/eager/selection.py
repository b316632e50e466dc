"""The keys that ids select, a block of queries at a time: gathering, weighing, and adding up gradients."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

# Elements in a block's temporaries: a CPU wants them in its cache, and a GPU wants few launches.
_CPU_BLOCK, _GPU_BLOCK = 1 << 20, 1 << 26


class Block:
    """Some queries' ids. Nothing at a skipped id reaches a result, not even as a NaN times zero."""

    def __init__(self, ids: Tensor, rows: slice, keys: int, dtype: torch.dtype) -> None:
        self.rows, self.dtype = rows, dtype
        self._ids = ids[rows].long()
        self.skipped = (self._ids < 0) | (self._ids >= keys)  # [rows, ids]
        self.empty = self.skipped.all(1)[:, None, None]

    def take(self, x: Tensor) -> Tensor:
        """The block's rows of a tensor with one for each query. A view's address could change a product."""
        return x[self.rows].to(self.dtype, copy=True, memory_format=torch.contiguous_format)

    def gather(self, k: Tensor) -> Tensor:
        """`[rows, ids, D]`, with zeros at skipped ids."""
        picked = k.index_select(0, self._ids.masked_fill(self.skipped, 0).flatten())
        return picked.unflatten(0, self._ids.shape).masked_fill_(self.skipped[..., None], 0).to(self.dtype)

    def scatter(self, total: Tensor, terms: Tensor, deterministic: bool) -> None:
        """Add `[rows, ids, D]` terms to a `new_total`."""
        ids = self._ids.masked_fill(self.skipped, len(total) - 1).flatten()
        # On a GPU only the first adds in a fixed order, and on a CPU only the second.
        if deterministic and not total.is_cpu:
            total.index_put_((ids,), terms.flatten(0, 1), accumulate=True)
        else:
            total.index_add_(0, ids, terms.flatten(0, 1))

    def log_softmax(self, scores: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Normalise `[rows, heads, ids]` scores, times `scale`, in place. Return them and their lse.

        Both are -inf where there is no key. Scaling large scores first would round away their differences.
        """
        skipped, limit = self.skipped[:, None], torch.finfo(self.dtype).max
        if scale >= 0:
            row_max = scores.masked_fill_(skipped, -limit).amax(2, keepdim=True)
        else:
            row_max = scores.masked_fill_(skipped, limit).amin(2, keepdim=True)
        logits = scores.sub_(row_max).mul_(scale).masked_fill_(skipped, -math.inf)
        log_total = logits.exp().sum(2, keepdim=True).clamp_(min=1).log_()
        return logits.sub_(log_total), (row_max * scale + log_total).masked_fill_(self.empty, -math.inf)

    def attend(self, q: Tensor, keys: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The attention weights of the block's queries over their gathered keys, and the lse."""
        log_weights, lse = self.log_softmax(self.take(q) @ keys.mT, scale)
        return log_weights.exp_(), lse


def blocks(
    ids: Tensor, keys: int, dtype: torch.dtype, *queries: Tensor, alone: bool = False
) -> Iterator[Block]:
    """Blocks that cover the rows of `[Q, H, D]` queries, or none if no id can select a key.

    Rows that go `alone` share no block, so that no product's shape depends on the batch.
    """
    rows, count = ids.shape
    if not count * keys:
        return
    per_row = sum(count * (x.shape[1] + x.shape[2]) + x.shape[1] * x.shape[2] for x in queries)
    height = 1 if alone else max((_CPU_BLOCK if ids.is_cpu else _GPU_BLOCK) // per_row, 1)
    for first in range(0, rows, height):
        yield Block(ids, slice(first, first + height), keys, dtype)


def new_total(k: Tensor, dtype: torch.dtype) -> Tensor:
    """Zeros for the gradient of `k`, and a last row that takes the terms of skipped ids."""
    return k.new_zeros(len(k) + 1, k.shape[1], dtype=dtype)
