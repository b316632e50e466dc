"""The two passes that Meta's fused Triton layer makes by hand, as does TorchEasyRec's copy of it."""

from typing import Any

from torch import Tensor

from keen_attn.compat._shared import check_divisor
from keen_attn.compat.meta import mask_of, window_of
from keen_attn.ops.hstu import hstu_attention_backward, hstu_attention_forward


def causal_options(
    q: Tensor,
    divisor: int,
    alpha: float,
    num_targets: Tensor | None,
    max_attn_len: int,
    contextual_seq_len: int,
) -> dict[str, Any]:
    mask = mask_of(num_targets, contextual_seq_len, max_attn_len, 0)
    seen = {"mask": mask} if (window := window_of(mask, True)) is None else {"window": window}
    return {"scaling_seqlen": check_divisor("N", divisor, q), "alpha": alpha, **seen}


def forward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, options: dict[str, Any]) -> Tensor:
    """A given output keeps autocast away, so the backward gets a gradient of the operands' dtype."""
    return hstu_attention_forward(q, k, v, offsets, out=v.new_empty(v.shape), **options)


def backward(
    dout: Tensor,
    operands: tuple[Tensor, Tensor, Tensor],
    gradients: tuple[Tensor, Tensor, Tensor],
    offsets: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    """It overwrites `gradients`, which are columns of the gradient of the layer's projection."""
    dq, dk, dv = gradients
    return hstu_attention_backward(dout, *operands, offsets, dq=dq, dk=dk, dv=dv, **options)
