"""Dropout's rate and seed."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from keen_attn.expressions import DROPOUT_STEPS
from keen_attn.ops.arguments import check_real
from keen_attn.ops.modes import is_exporting


def check_dropout(dropout_p: float) -> int:
    """The rate, in `DROPOUT_STEPS`."""
    share = check_real("dropout_p", dropout_p)
    if not 0 <= share <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {share}")
    return round(share * DROPOUT_STEPS)


def draw_seed(like: Tensor) -> Tensor:
    """On the device, so that each replay of a CUDA graph has its own."""
    device = like.device

    def draw() -> Tensor:
        blank = torch.empty(2, dtype=torch.int32, device=device)
        # Inductor would replace `randint` by a generator of its own, which a checkpoint does not restore.
        return torch.ops.aten.random.default(blank) if is_compiling() else blank.random_()

    # Under a memory budget the compiler may draw again in the backward. Only in a checkpoint does it first
    # restore the generator.
    if is_dynamo_compiling() and torch.is_grad_enabled() and not is_exporting():
        return checkpoint(draw, use_reentrant=False)
    return draw()


def rescaled(out: Tensor, rate: int) -> Tensor:
    """The operator leaves this factor out, so that a saturated row of what it saves equals its value."""
    return out * (DROPOUT_STEPS / (DROPOUT_STEPS - rate)) if 0 < rate < DROPOUT_STEPS else out
