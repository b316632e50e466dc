"""Checks of types, shapes and devices. None reads a tensor's values or builds a message unless it fails."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)

# No sequence is this long, so a larger width or count means the same. Kernels can add a position to it
# without leaving int32.
LONGEST = 2**30

MOST_KEYS = 2**31 - 1  # ids and ranges of keys are int32


def check_tensor(
    name: str,
    x: object,
    axes: tuple[str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
) -> torch.Size:
    """Check that `x` is a tensor with these axes, one of these dtypes, on this device. Return its shape."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    shape = x.shape
    if len(shape) != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(shape)}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, got {x.device}")
    return shape


def check_shaped(
    name: str,
    x: object,
    axes: tuple[str, ...],
    shape: tuple[int, ...],
    like: Tensor,
    dtypes: tuple[torch.dtype, ...] | None = None,
) -> None:
    """Check that `x` has exactly this shape, the device of `like`, and its dtype unless others are given."""
    got = check_tensor(name, x, axes, dtypes or (like.dtype,), like.device)
    if got != shape:
        raise ValueError(f"{name} must have shape [{', '.join(axes)}] = {list(shape)}, got {list(got)}")


def check_offsets(name: str, x: object, device: torch.device | None = None, batch: int | None = None) -> int:
    """Check a tensor of `B + 1` offsets, and return `B`."""
    count = check_tensor(name, x, ("B + 1",), INTEGERS, device)[0]
    if batch is not None and count != batch + 1:
        raise ValueError(f"{name} must have B + 1 = {batch + 1} offsets as cu_seqlens_q has, got {count}")
    if count < 1:
        raise ValueError(f"{name} must have B + 1 offsets, so at least one, got none")
    return count - 1


def broadcasts_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    if len(shape) > len(full):
        return False
    for axis in range(-len(shape), 0):
        if shape[axis] != full[axis] and shape[axis] != 1:
            return False
    return True


def check_offset_pair(cu_q: Tensor, cu_k: Tensor | None, device: torch.device) -> tuple[int, Tensor]:
    """Check the offsets of packed queries and keys. Return `B`, and the keys', which default to `cu_q`."""
    batch = check_offsets("cu_seqlens_q", cu_q, device)
    if cu_k is None or cu_k is cu_q:
        return batch, cu_q
    check_offsets("cu_seqlens_k", cu_k, device, batch)
    return batch, cu_k


def check_int(name: str, x: Any, least: int, cap: int | None = LONGEST) -> int:
    """Return `x` as an int, lowered to `cap` if it is larger."""
    if type(x) is not int and not isinstance(x, torch.SymInt):
        if isinstance(x, bool) or not isinstance(x, Integral):
            raise TypeError(f"{name} must be an int, got {type(x).__name__}")
        x = int(x)
    if x < least:
        raise ValueError(f"{name} must be at least {least}, got {x}")
    return x if cap is None or x < cap else cap


def check_real(name: str, x: Any, positive: bool = False) -> float:
    """Return `x` as a finite Python number. An int stays one, so that a symbolic length stays symbolic."""
    if type(x) is not int and not isinstance(x, torch.SymInt):
        if type(x) is not float and not isinstance(x, torch.SymFloat):
            if isinstance(x, bool) or not isinstance(x, Real):
                raise TypeError(f"{name} must be a number, got {type(x).__name__}")
            x = float(x)
        # A named float would turn symbolic, and torch 2.11 cannot share one between checkpointed layers.
        if not -1.7976931348623157e308 <= x <= 1.7976931348623157e308:
            raise ValueError(f"{name} must be finite, got {x}")
    if positive and x <= 0:
        raise ValueError(f"{name} must be above 0, got {x}")
    return x


def check_flag(name: str, x: object) -> None:
    if x is not True and x is not False:
        raise TypeError(f"{name} must be a bool, got {type(x).__name__}")
