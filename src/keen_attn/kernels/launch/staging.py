"""Copies for the tensors that kernels cannot address as they are."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.kernels.launch.arguments import Launch
from keen_attn.options import Tensors

_PROBED_BYTES = 128 << 10


def addressable(x: Tensor) -> bool:
    """Whether a tensor has a unit last stride, and rows that are aligned to 16 bytes."""
    *strides, last = x.stride()
    return last == 1 and not (math.gcd(*strides) * x.itemsize | x.data_ptr()) & 15


def _padded_like(x: Tensor) -> Tensor:
    return torch.empty(*x.shape[:-1], -(-x.shape[-1] // 8) * 8, dtype=x.dtype, device=x.device)


def readable(x: Tensor) -> Tensor:
    """`x`, or a copy. The copy's padding is outside its shape, so it is never read."""
    return x if addressable(x) else _padded_like(x)[..., : x.shape[-1]].copy_(x.detach())


def readable_in_eights(x: Tensor) -> Tensor:
    """The same for kernels that read 8 features at once: zeros fill up the last eight."""
    return readable(F.pad(x.detach(), (0, padding)) if (padding := -x.shape[-1] % 8) else x)


def readable_with_room(x: Tensor) -> Tensor:
    """The same for Blackwell, whose TMA may probe 128 KiB from where a tensor starts, and fault if it can't.

    It does so for maps that claim to be that large, as ours all do. In a paged cache, which has five
    dimensions, the values start after the first page's keys.
    """
    x, room = readable_in_eights(x), _PROBED_BYTES // x.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    if span >= room + (x.stride(1) if x.ndim == 5 else 0):
        return x
    buffer = x.new_empty(span + 2 * room)
    start = -buffer.data_ptr() % _PROBED_BYTES // x.itemsize
    buffer[start : start + span] = x.detach().as_strided((span,), (1,))
    return buffer.as_strided(x.shape, x.stride(), start)


def readable_pages(cache: Tensor) -> Tensor:
    """An FP8 cache as `[pages, bytes]`, or a copy of it, in which each page is aligned to 16 bytes."""
    pages = cache.flatten(1)
    if not (pages.data_ptr() | pages.stride(0) * (len(pages) > 1)) & 15:
        return pages
    return F.pad(pages, (0, 16 - pages.shape[1] % 16))


def writable(x: Tensor) -> Tensor:
    """`x`, or a stand-in to pass to `write_back`. Kernels store 8 features at once."""
    return x if addressable(x) and not x.shape[-1] & 7 else _padded_like(x)


def write_back(x: Tensor, written: Tensor) -> None:
    if written is not x:
        x.detach().copy_(written[..., : x.shape[-1]])


def staged(
    launch: Launch,
    like: Tensors,
    read: Callable[[Tensor], Tensor],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
) -> Launch:
    """`launch`, with any copies that 16-bit tensors like these need."""
    needed = int(read is readable_with_room)
    for name in inputs + outputs:
        strides = (x := like[name]).stride()
        needed |= strides[-1] != 1 or (math.gcd(x.shape[-1], *strides[:-1]) * 2 | x.data_ptr()) & 15
    if not needed:
        return launch

    def copying(tensors: Tensors) -> None:
        copies = {name: read(tensors[name]) for name in inputs} | {
            name: writable(tensors[name]) for name in outputs
        }
        launch(tensors | copies)
        for name in outputs:
            write_back(tensors[name], copies[name])

    return copying
