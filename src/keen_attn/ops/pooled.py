"""The ranges and ids of a layer that attends to a window and to pooled keys, as DeepSeek-V4's do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.ops.arguments import INTEGERS, MOST_KEYS, check_int, check_shaped, check_tensor
from keen_attn.ops.ranges import causal_ranges


def pooled_ranges(
    cu_seqlens: Tensor, num_queries: int, ratio: int, *, offset: int = 0
) -> tuple[Tensor, Tensor]:
    """`causal_ranges` among pooled keys: those of a query's document whose tokens it has all seen.

    A document of `n` tokens has `n // ratio` pooled keys, and those of the next document follow with no gap.

    Args:
        cu_seqlens: `[B + 1]` offsets of the documents' tokens.
        num_queries: how many queries there are. Query `t` stands at token `offset + t`.
        ratio: the tokens for each pooled key.
        offset: where a sequence-parallel shard starts.

    Returns:
        `(starts, ends)`, both int32 `[num_queries]`.
    """
    ratio = check_int("ratio", ratio, 1)
    starts, ends = causal_ranges(cu_seqlens, num_queries, offset=offset)
    cu = cu_seqlens.long().contiguous()
    lengths = cu[1:] - cu[:-1]
    documents = (torch.searchsorted(cu, starts.long(), right=True) - 1).clamp(min=0)
    first = F.pad((lengths // ratio).cumsum(0), (1, 0))[documents]
    # On a GPU nothing has been checked, and after one bad offset nobody can say whose a pooled key is.
    sound = (lengths >= 0).all() & (cu[0] >= 0)
    return first.int(), (first + (ends - starts) // ratio * sound).int()


def range_ids(starts: Tensor, ends: Tensor, count: int) -> Tensor:
    """The last `count` keys of each range, as ids for `sparse_mla`.

    Args:
        starts: `[Q]`; query `t` sees keys `starts[t] <= s < ends[t]`. Negative keys are left out.
        ends: `[Q]`.
        count: the size of a window, or at least the longest range to keep every key.

    Returns:
        int32 `[Q, count]`, ascending, then -1 where a range has fewer keys.
    """
    rows = check_tensor("starts", starts, ("Q",), INTEGERS)[0]
    check_shaped("ends", ends, ("Q",), (rows,), starts, INTEGERS)
    count = check_int("count", count, 0, cap=None)
    starts, ends = (x.clamp(0, MOST_KEYS).int()[:, None] for x in (starts, ends))
    first = torch.maximum(starts, ends - count)
    steps = torch.arange(count, dtype=torch.int32, device=starts.device)
    return (first + steps).masked_fill_(steps >= ends - first, -1)
