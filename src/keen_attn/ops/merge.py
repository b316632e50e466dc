"""Joining results of softmax attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from keen_attn.ops.arguments import FLOATS, check_shaped, check_tensor

_LSE_DTYPES = torch.float32, torch.float64


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The attention over all keys, from that over each of some disjoint sets of them, with autograd.

    A part whose `lse` is -inf for a row adds nothing to it, whatever its output holds there.

    Args:
        outs: each part's output, all `[B, H, Sq, Dv]` or all `[Tq, H, Dv]`. No part may have had a sink.
        lses: each part's log-sum-exp, `[B, H, Sq]` or `[Tq, H]`, as `return_lse=True` gives it.

    Returns:
        `(out, lse)`, with the shapes and dtypes of one part.
    """
    _check(outs, lses)
    stacked = torch.stack(list(lses))
    place = stacked.detach().argmax(0, keepdim=True)
    top = stacked.gather(0, place)
    is_empty = top == -math.inf
    # The top part's gap is a constant, so its gradient is the others' sum, and no difference of large terms.
    is_top = torch.stack([place[0] == i for i in range(len(lses))])
    weights = (stacked - top.masked_fill(is_empty, 0)).masked_fill(is_top, 0).exp()
    total = weights.sum(0)
    weights = weights / total
    merged = sum(
        weights[i, ..., None] * out.masked_fill(lses[i][..., None] == -math.inf, 0)
        for i, out in enumerate(outs)
    )
    assert isinstance(merged, Tensor)
    return merged.to(outs[0].dtype), (top[0] + total.log()).masked_fill(is_empty[0], -math.inf)


def with_sink(out: Tensor, lse: Tensor, sink: Tensor) -> Tensor:
    """The output after a merge with one more part, whose `lse` is the sink and whose output is zero.

    It has the dtype of `lse`.
    """
    sink, is_empty = sink.to(lse.dtype), lse == -math.inf
    lead = lse.masked_fill(is_empty, 0) - (sink if lse.ndim == 2 else sink[:, None])
    # Unlike the slope of `sigmoid`, that of `logsigmoid` keeps its digits where the keys take nearly all.
    return out * logsigmoid(lead).exp()[..., None]


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise TypeError(f"{name} must be a list or tuple of tensors, got {type(parts).__name__}")
    if len(outs) != len(lses) or not outs:
        raise ValueError(f"outs and lses must have one tensor for each part, got {len(outs)} and {len(lses)}")
    first = outs[0]
    axes = ("Tq", "H", "Dv") if isinstance(first, Tensor) and first.ndim == 3 else ("B", "H", "Sq", "Dv")
    shape = check_tensor("outs[0]", first, axes, FLOATS)
    for i in range(len(outs)):
        check_shaped(f"outs[{i}]", outs[i], axes, shape, first)
        check_shaped(f"lses[{i}]", lses[i], axes[:-1], shape[:-1], first, _LSE_DTYPES)
