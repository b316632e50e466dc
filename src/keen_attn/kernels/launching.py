"""What the launchers of all operators share."""

from typing import Any

import torch
from torch import Tensor

from keen_attn.kernels.specs import MAX_ROWS


def needs_hopper(target: str) -> list[str]:
    return [] if target == "sm_90a" else [f"the kernels need a Hopper GPU (sm_90), and this one is {target}"]


def check_rows(rows: int) -> None:
    if rows >= MAX_ROWS:
        raise ValueError(f"the kernels take fewer than {MAX_ROWS} tokens in a call, got {rows}")


def dtype_name(dtype: torch.dtype) -> Any:
    return str(dtype).removeprefix("torch.")


def ints(x: Tensor | int) -> tuple[int, int]:
    """The address and step of `Ints`."""
    if isinstance(x, int):
        return 0, x
    size = x.itemsize
    return x.data_ptr(), x.stride()[0] * size + (size >> 3)
