"""The DSA indexer in plain PyTorch: blocks of queries sweep the keys, and keep their best as they go.

Rounding in a matrix product depends on its shape. So every product here has one shape, padded where needed,
and tiles of keys start at fixed places. A score's bits then do not depend on the other rows of the call.
"""

import torch
from torch import Tensor

from keen_attn.eager.precision import accumulating, product_dtype, sum_dtype

_SPAN = 16384  # keys scored between two selections; a multiple of every tile's width
_FILL = 1 << 20  # ids written at once for the rows that need no scores


def select(
    q: Tensor, k: Tensor, weights: Tensor, k_scale: Tensor | None, starts: Tensor, ends: Tensor, out: Tensor
) -> None:
    topk = out.shape[1]
    with accumulating(q):
        starts, ends = (x.long().clamp(0, len(k)) for x in (starts, ends))
        _take_first(starts, ends, out)
        crowded = (ends - starts > topk).nonzero()[:, 0]
        height = _block_shape(q)[0]
        for first in range(0, len(crowded), height):
            rows = crowded[first : first + height]
            block = _padded(q[rows], height, product_dtype(q)), _padded(weights[rows], height, sum_dtype(q))
            out[rows] = _sweep(*block, k, k_scale, starts[rows, None], ends[rows, None], topk).int()


def _sweep(
    q: Tensor, weights: Tensor, k: Tensor, k_scale: Tensor | None, start: Tensor, end: Tensor, topk: int
) -> Tensor:
    """The ids of a block of queries. Each sees more than `topk` keys, so no hidden key lasts to the end."""
    width = _block_shape(q)[1]
    low, high = int(start.min()) // width * width, int(end.max())
    best_ranks, best_ids = start[:, :0].int(), start[:, :0]
    for first in range(low, high, _SPAN):
        stop = min(first + _SPAN, high)
        tiles = (_padded(k[key : key + width], width, q.dtype) for key in range(first, stop, width))
        scores = torch.cat([_scores(q, tile, weights) for tile in tiles], 1)[: len(start), : stop - first]
        if k_scale is not None:
            scores *= k_scale[first:stop]
        ids = torch.arange(first, stop, device=q.device).expand_as(scores)
        ranks = _ranks(scores, hidden=(ids < start) | (ids >= end))
        best_ranks, best_ids = _keep(torch.cat([best_ranks, ranks], 1), torch.cat([best_ids, ids], 1), topk)
    return best_ids


def _take_first(starts: Tensor, ends: Tensor, out: Tensor) -> None:
    """Give each row the first keys of its range, which is the answer where the whole range fits."""
    slots = torch.arange(out.shape[1], device=out.device)
    height = max(_FILL // len(slots), 1)
    for first in range(0, len(out), height):
        rows = slice(first, first + height)
        ids = starts[rows, None] + slots
        out[rows] = ids.masked_fill_(ids >= ends[rows, None], -1)


def _block_shape(q: Tensor) -> tuple[int, int]:
    """Queries and keys in a product: a CPU wants it in its cache, and a GPU wants few launches."""
    height = 16 * min(max(32 // q.shape[1], 1), 4)
    return (height, 1024) if q.is_cpu else (8 * height, 4096)


def _padded(x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """A dense copy of `x`, followed by rows of zeros."""
    padded = x.new_zeros(rows, *x.shape[1:], dtype=dtype)
    padded[: len(x)] = x
    return padded


def _scores(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    terms = (q @ k.T).to(weights.dtype).relu_().mul_(weights[:, :, None])
    # Adding halves sums every score in one order, which `sum` does not promise. Equal keys then tie.
    while (heads := terms.shape[1]) > 2:
        half = heads // 2
        terms[:, :half].add_(terms[:, heads - half :])
        terms = terms[:, : heads - half]
    return terms.sum(1)


def _ranks(scores: Tensor, hidden: Tensor) -> Tensor:
    """Integers in the order of the scores. -0 equals 0, NaN is below -inf, and hidden keys are below NaN."""
    bits = scores.view(torch.int64 if scores.dtype == torch.float64 else torch.int32)
    limits = torch.iinfo(bits.dtype)
    magnitude = bits & limits.max
    ranks = torch.where(bits < 0, -magnitude, magnitude)
    return ranks.masked_fill_(scores.isnan(), limits.min + 1).masked_fill_(hidden, limits.min)


def _keep(ranks: Tensor, ids: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """The `topk` best columns of each row, in their order. Ties go to the earliest."""
    if ranks.shape[1] <= topk:
        return ranks, ids
    bar = ranks.topk(topk, sorted=False).values.amin(1, keepdim=True)
    above, level = ranks > bar, ranks == bar
    kept = above | (level & (level.cumsum(1) <= topk - above.sum(1, keepdim=True)))
    columns = kept.nonzero()[:, 1].view(-1, topk)
    return ranks.gather(1, columns), ids.gather(1, columns)
