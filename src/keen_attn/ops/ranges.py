"""`causal_ranges`: its validation and its PyTorch operator."""

import torch
from torch import Tensor

from keen_attn.eager import ranges as eager
from keen_attn.kernels.launch import ranges as kernels
from keen_attn.ops.arguments import MOST_KEYS, check_int, check_offsets
from keen_attn.ops.backends import choose
from keen_attn.ops.metadata import check_rising, checks_requested
from keen_attn.ops.registrar import Operator
from keen_attn.ops.repeats import repeatable
from keen_attn.options import Tensors, pick
from keen_attn.runtime import targets


@repeatable
def causal_ranges(cu_seqlens: Tensor, num_queries: int, *, offset: int = 0) -> tuple[Tensor, Tensor]:
    """The keys that each query of a packed batch sees: its own document, up to and including itself.

    Args:
        cu_seqlens: `[B + 1]` offsets; document `b` owns keys `cu_seqlens[b]` up to `cu_seqlens[b + 1]`.
        num_queries: how many queries there are. Query `t` stands at key `offset + t`.
        offset: where a sequence-parallel shard starts.

    Returns:
        `(starts, ends)`, both int32 `[num_queries]`, for `dsa_topk`. They are equal for a query outside every
        document.
    """
    check_offsets("cu_seqlens", cu_seqlens)
    num_queries = check_int("num_queries", num_queries, 0, cap=None)
    offset = check_int("offset", offset, 0, cap=None)
    return _operator(cu_seqlens, num_queries, offset)


def _run(tensors: Tensors, num_queries: int, offset: int) -> None:
    cu_seqlens, starts, ends = pick(tensors, "cu_seqlens starts ends")
    device = choose("auto", cu_seqlens, targets.unsupported)
    # A shard holds only some of the queries, so no offset can be said to pass the end.
    if device is None or checks_requested(cu_seqlens):
        check_rising("cu_seqlens", cu_seqlens)
    if device is None:
        return eager.causal_ranges(cu_seqlens, starts, ends, offset)
    return kernels.causal_ranges(device, cu_seqlens, starts, ends, offset)


def _empty_results(cu_seqlens: Tensor, num_queries: int, offset: int) -> tuple[Tensor, Tensor]:
    if isinstance(end := offset + num_queries, int) and end > MOST_KEYS:  # a traced length gets no bound
        raise ValueError(f"offset + num_queries must fit in int32, got {offset} + {num_queries}")
    starts = cu_seqlens.new_empty(num_queries, dtype=torch.int32)
    return starts, torch.empty_like(starts)


_operator = Operator("causal_ranges_v1", _run, _empty_results, starts=None, ends=None)
