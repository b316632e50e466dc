"""The serving engines' FP8 caches: their validation, and the public function that writes one."""

import torch
from torch import Tensor

from keen_attn.eager import fp8_cache as eager
from keen_attn.ops.arguments import FLOATS, INTEGERS, check_shaped, check_tensor
from keen_attn.ops.metadata import check_slots, checks_requested
from keen_attn.ops.modes import needs_operator


def write_cache(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Quantise keys into an FP8 cache, in plain PyTorch that a CUDA graph can capture. It has no autograd.

    Each group of codes takes the least power of two as its scale that keeps it in e4m3's range.

    Args:
        cache: uint8 `[pages, P, 1, bytes]`. 656, 584 and 132 bytes hold keys of 576, 512 and 128 columns.
        slots: `[T]`, each `page * P + offset`, or -1 to skip a key. One that comes twice holds neither key.
        values: `[T, width]`.
    """
    width = check_cache("cache", cache, tuple(eager.FORMATS))
    (count,) = check_tensor("slots", slots, ("T",), INTEGERS, cache.device)
    check_shaped("values", values, ("T", "width"), (count, width), cache, FLOATS)
    # A compiler that saw the writes into views might copy the whole cache.
    (_operator if needs_operator(cache, slots, values) else _write)(cache, slots, values.detach())


def check_cache(name: str, cache: Tensor, sizes: tuple[int, ...], device: torch.device | None = None) -> int:
    """Check a cache whose tokens have one of these sizes in bytes. Return the width of its keys."""
    shape = check_tensor(name, cache, ("pages", "P", "1", "bytes"), (torch.uint8,), device)
    for size in sizes:
        if shape[2] == 1 and shape[3] == size:
            if cache.numel() > 0 and (cache.stride(3) != 1 or (shape[1] > 1 and cache.stride(1) != size)):
                raise ValueError(f"{name} must have contiguous pages, got strides {cache.stride()}")
            return eager.FORMATS[size].width
    raise ValueError(
        f"{name} must have shape [pages, P, 1, bytes] with {' or '.join(map(str, sizes))} bytes, "
        f"got {list(shape)}"
    )


def _write(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    if cache.is_cpu or checks_requested(cache):
        check_slots(slots, cache)
    eager.write(cache, slots, values)


_operator = torch.library.custom_op("keen_attn::write_cache_v1", _write, mutates_args=["cache"])
