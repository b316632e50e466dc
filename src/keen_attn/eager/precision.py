"""Keeping PyTorch's global modes from lowering the precision of the torch backend."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def accumulating(q: Tensor) -> Iterator[torch.dtype]:
    """The dtype to compute in, with autograd off, and autocast too since it would lower that dtype.

    Weights and their gradients enter products too, and must not be rounded there, whatever `q` is.
    """
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        yield product_dtype(q.new_empty(0, dtype=sum_dtype(q)))


def sum_dtype(q: Tensor) -> torch.dtype:
    """The dtype that suffices for work outside matrix products."""
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def product_dtype(q: Tensor) -> torch.dtype:
    """The narrowest dtype, fp32 or wider, whose matrix products leave operands like `q` unrounded.

    A program may let fp32 products round their operands to TF32 or bf16. That switch is shared by all
    threads, so this goes round it instead of turning it off.
    """
    if q.dtype == torch.float64:
        return torch.float64
    if q.dtype in (torch.float32, torch.float16) and (q.is_cuda or q.is_cpu):
        library = torch.backends.cuda if q.is_cuda else torch.backends.mkldnn
        if library.matmul.fp32_precision in ("tf32", "bf16"):
            return torch.float64
    return torch.float32
