"""FlashAttention's rotary embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from keen_attn.compat._flash import flag
from keen_attn.ops.arguments import FLOATS, check_shaped, check_tensor

_AXES = ("positions", "rotary_dim / 2")


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool  # whether a pair is two neighbours, or one column from each half
    starts: Tensor | None  # each sequence's first position, if that is not its count of cached keys

    def turn(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turn the first columns of `x [T, H, D]`. The caller answers for positions outside the tables."""
        (length, pairs), dtype = self.cos.shape, torch.promote_types(x.dtype, torch.float32)
        positions = positions.clamp(0, length - 1)
        cos, sin = (table[positions, None].to(dtype) for table in (self.cos, self.sin))
        shape, axis = ((pairs, 2), 3) if self.interleaved else ((2, pairs), 2)
        a, b = x[..., : 2 * pairs].unflatten(2, shape).unbind(axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(2)
        return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], 2)


def check_rotary(
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, starts: Tensor | None, k: object
) -> Rotary | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin go together, got None for one")
    if not isinstance(k, Tensor):
        raise ValueError(f"rotary_cos and rotary_sin need the new keys k, got {type(k).__name__}")
    shape = check_tensor("rotary_cos", cos, _AXES, FLOATS, k.device)
    check_shaped("rotary_sin", sin, _AXES, shape, cos)
    interleaved = flag("rotary_interleaved", interleaved)
    if shape[0] < 1 or 2 * shape[1] > k.shape[-1]:
        raise ValueError(
            f"rotary_cos must have a row or more, and at most half of the head size {k.shape[-1]} as "
            f"columns, got shape {list(shape)}"
        )
    return Rotary(cos, sin, interleaved, starts)
