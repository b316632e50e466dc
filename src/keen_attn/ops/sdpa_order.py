"""The order in memory of the result of PyTorch's SDPA, on which a caller's `view` may rely.

It depends on the kernel that PyTorch picks. The compiler cannot trace a call that asks which, so the rules of
`sdp_utils.cpp` are stated here. Our result follows the query, which is copied if its order is another.
"""

import contextlib
import functools

import torch
from torch import Tensor

from keen_attn.ops.modes import constant_to_dynamo
from keen_attn.runtime import targets
from keen_attn.runtime.devices import describe

# Operands without a batch, a head that all queries share, and grouped heads in the efficient kernel.
_FUSES_MORE = torch.__version__ >= "2.14"

FLASH, EFFICIENT, CUDNN = 1, 2, 4


def enabled_kernels() -> int:
    """Those that `sdpa_kernel` allows, as a sum."""
    flags = torch._C  # the compiler cannot follow their public forms
    flash, efficient = flags._get_flash_sdp_enabled(), flags._get_mem_efficient_sdp_enabled()
    return FLASH * flash + EFFICIENT * efficient + CUDNN * flags._get_cudnn_sdp_enabled()


def in_pytorchs_order(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
    enabled: int,
) -> Tensor:
    """`q` itself, or a copy. `enabled` is from `enabled_kernels`."""
    if _FUSES_MORE and q.ndim == k.ndim == v.ndim == 3:
        mask = mask[None] if mask is not None and mask.ndim == 3 else mask
        batched = q[None]
        found = in_pytorchs_order(batched, k[None], v[None], mask, dropout_p, is_causal, enable_gqa, enabled)
        return q if found is batched else found[0]
    kernel = 0
    if _suits_a_kernel(q, k, v, enable_gqa):
        if q.is_cuda:
            kernel = _gpu_kernel(q, k, v, mask, is_causal, enabled, _cudnns_widest(q.device))
        elif not q.is_cpu or _cpu_fuses(q, k, v, mask, dropout_p):
            kernel = enabled & FLASH
    if not kernel:
        return q.contiguous()
    batch_stride, head_stride, row_stride, _ = q.stride()
    if kernel == EFFICIENT:  # it keeps a token's heads together
        if batch_stride >= row_stride >= head_stride > 0 or (by_token := q.transpose(1, 2)).is_contiguous():
            return q
        return by_token.contiguous().transpose(1, 2)
    # `attention` finds no order in an expanded `q`.
    return q.clone() if batch_stride == 0 and head_stride < row_stride else q


def _suits_a_kernel(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    if q.ndim != 4 or k.ndim != 4 or v.ndim != 4 or not q.shape[0] == k.shape[0] == v.shape[0]:
        return False
    grouped = enable_gqa or (_FUSES_MORE and k.shape[1] == v.shape[1] == 1)
    if not (grouped or q.shape[1] == k.shape[1] == v.shape[1]):
        return False
    return q.stride(3) == k.stride(3) == v.stride(3) == 1


def _is_plain(mask: Tensor | None) -> bool:
    return mask is None or (mask.ndim in (2, 4) and not mask.requires_grad)


def _cpu_fuses(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    return dropout_p == 0 and q.shape[3] == v.shape[3] and k.shape[1] == v.shape[1] and _is_plain(mask)


def _gpu_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, enabled: int, cudnns_widest: int
) -> int:
    """The first that serves the call, or 0 for a contiguous result."""
    (_, heads, rows, size), (_, key_heads, keys, _), (_, value_heads, _, value_size) = (
        q.shape,
        k.shape,
        v.shape,
    )
    # Only the flash kernel takes other sizes, in a contiguous copy that is padded.
    if q.itemsize == 8 or (size * q.itemsize) % 16 != 0 or (value_size * q.itemsize) % 16 != 0:
        return 0
    if mask is not None and (mask.ndim == 0 or mask.stride(-1) != 1):
        return 0
    half, widest = q.itemsize == 2, max(size, value_size)
    if enabled & CUDNN and half and _is_plain(mask) and not torch.are_deterministic_algorithms_enabled():
        if widest <= cudnns_widest or (cudnns_widest > 0 and size == 192 and value_size == 128):
            return CUDNN
    if key_heads != value_heads:
        return 0
    if enabled & FLASH and half and mask is None and size == value_size <= 256:
        if not is_causal or rows == keys:
            return FLASH
    return enabled & EFFICIENT if _FUSES_MORE or heads == key_heads else 0


@constant_to_dynamo
def _cudnns_widest(device: torch.device) -> int:
    """The largest head for which PyTorch tries cuDNN first. That is 0 on most GPUs."""
    if not _has_recent_cudnn():
        return 0
    target = describe(device.index).target
    return 256 if target == targets.HOPPER else 128 if target in targets.BLACKWELL else 0


@functools.cache
def _has_recent_cudnn() -> bool:
    with contextlib.suppress(RuntimeError):  # a cuDNN that this PyTorch was not built for
        return torch.cuda.is_available() and (torch.backends.cudnn.version() or 0) > 91500
    return False
