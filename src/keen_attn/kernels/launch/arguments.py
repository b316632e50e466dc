"""What the launchers of all operators share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keen_attn.kernels.specs.attention import MAX_ROWS
from keen_attn.options import Tensors

Launch = Callable[[Tensors], None]

_LEAST_SCALE = 2.0**-126  # a smaller one is no normal fp32 number


def check_rows(rows: int) -> None:
    if rows >= MAX_ROWS:
        raise ValueError(f"the kernels take fewer than {MAX_ROWS} tokens in a call, got {rows}")


def dtype_name(dtype: torch.dtype) -> Any:
    return str(dtype).removeprefix("torch.")


def sign_of(scale: float) -> int:
    """Kernels need a scale above 0, to find a row maximum and hide a score. So the queries take its sign."""
    return 1 if scale >= _LEAST_SCALE else -1 if scale <= -_LEAST_SCALE else 0


def address_of(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def ints(x: Tensor | int) -> tuple[int, int]:
    """The address and step of `Ints`."""
    if isinstance(x, int):
        return 0, x
    size = x.itemsize
    return x.data_ptr(), x.stride()[0] * size + (size >> 3)
