"""Launching softmax kernels on validated tensors: choose the spec, stage, allocate scratch, call.

Tensors are `[T, H, D]` with offsets, or `[B, S, H, D]` without. Every element of each output is written.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.kernels import attention
from keen_attn.kernels.attention import (
    HEAD_SIZES,
    mask_kind,
    padded_size,
    prepare,
    reader,
    takes_long,
)
from keen_attn.kernels.launching import dtype_name, sign_of
from keen_attn.kernels.sm80 import tuning as warp_tuning
from keen_attn.kernels.sm90 import softmax_tuning as tuning
from keen_attn.kernels.sm90.wide_tuning import dense_sweeps
from keen_attn.kernels.sm100 import tuning as blackwell_tuning
from keen_attn.kernels.specs import NOTE_BYTES, AttentionSpec, MaskKind, Tiling
from keen_attn.kernels.staging import writable, write_back
from keen_attn.kernels.targets import BLACKWELL, HOPPER, LIMITS
from keen_attn.kernels.wide_specs import MEANS_ALIGNMENT, VALUE_DIM
from keen_attn.masks import FlatMask
from keen_attn.runtime.compile import load
from keen_attn.runtime.devices import Device

__all__ = ["backward", "forward", "make_spec", "stats_width", "unsupported"]


def unsupported(target: str, dtype: torch.dtype, head_dim: int, value_dim: int) -> list[str]:
    """Every reason why no kernel serves such a call."""
    return attention.unsupported(target, dtype, head_dim, value_dim, VALUE_DIM)


def make_spec(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    mask: MaskKind,
    backward: bool = False,
    anchored: bool = False,
    *,
    arch: str = HOPPER,
) -> AttentionSpec:
    is_wide = max(head_dim, value_dim) > HEAD_SIZES[-1]
    sizes = (VALUE_DIM, VALUE_DIM) if is_wide else (padded_size(head_dim), padded_size(value_dim))
    sweeps: tuple[Tiling, ...]
    long: tuple[Tiling, ...] = ()
    if arch in BLACKWELL:
        sizes, anchored = blackwell_tuning.widths(*sizes), False
        sweeps, long = (
            blackwell_tuning.backward(sizes, True) if backward else (blackwell_tuning.forward(sizes), ())
        )
    elif arch != HOPPER:
        sizes, anchored = warp_tuning.widths(*sizes), False
        sweeps, long = (warp_tuning.backward if backward else warp_tuning.forward)(LIMITS[arch], sizes, True)
    elif is_wide:
        sweeps = dense_sweeps(backward, anchored)
    elif backward:
        sweeps = tuning.anchored_backward(*sizes, mask) if anchored else tuning.centered_backward(*sizes)
    else:
        sweeps, long = tuning.forward(*sizes, mask)
        if anchored:  # which only long sequences are
            sweeps, long = long or sweeps, ()
    return AttentionSpec(dtype_name(dtype), *sizes, mask, sweeps, long, softmax=True, anchored=anchored)


def stats_width(head_dim: int, value_dim: int, centered: bool) -> int:
    """How many words the forward saves for each query and head. The anchored backward needs more than 2."""
    return 4 + (value_dim + 31) // 32 * 16 if head_dim % 8 == 0 and not centered else 2


@functools.cache
def _kernel(device: Device, *description: Any) -> tuple[AttentionSpec, Callable[..., None]]:
    spec = make_spec(*description, arch=device.arch)
    return spec, load(device.runnable(spec), device.target)


def _boolean_table_bytes(sweep: Tiling, allowed: Tensor) -> int:
    dimensions = zip(allowed.shape, allowed.stride(), (1, 1, *sweep.tile_shape), strict=True)
    return (
        math.prod(-(-size // tile) for size, stride, tile in dimensions if stride) * sweep.boolean_tile_bytes
    )


def _splits_groups(waves: float, features: int, sizes: tuple[int, int, int], mask: FlatMask) -> bool:
    """Whether the five-product sweep gives each query head its own work, at the price of `GroupSums`.

    It does if whole groups would fill the GPU too few times, or would make pieces of work that are long, of
    very uneven lengths, and have many `features` of queries. Elsewhere it costs up to 20%.
    """
    batch, rows_q, rows_k = sizes
    reach = rows_q // batch if mask.left < 0 else min(rows_q // batch, mask.left)
    is_uneven = mask.right >= 0 and rows_k <= 2 * rows_q
    return waves < 3 or (is_uneven and reach >= 1024 and features >= 512)


def _sums_bytes(spec: AttentionSpec, queries: int, keys: int) -> int:
    """Of any `LeakSums`, the centres and any mean keys, rounded up to 16. Rows count once for each head."""
    parts = (queries + keys) * (spec.head_dim + 1) * 4 * spec.anchored, queries * NOTE_BYTES
    mean_keys = (MEANS_ALIGNMENT + queries * VALUE_DIM * 4) * (spec.wide and not spec.anchored)
    return sum(-(-part // 16) * 16 for part in parts) + mean_keys


def _run(
    device: Device,
    qkv: tuple[Tensor, Tensor, Tensor],
    others: tuple[Tensor, ...],
    stats: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    mask: FlatMask,
    allowed: Tensor | None,
    scale: float,
    centered: bool = False,
) -> None:
    """`others` are `out` for the forward, and `dout`, `out`, `dq`, `dk` and `dv` for the backward."""
    (q, k, v), backward, sign = qkv, len(others) > 1, sign_of(scale)
    if sign < 1:
        q, scale = q.detach() * sign, abs(scale) if sign else 1.0
    tensors = *map(reader(device), (q, k, v)), *others

    offsets: tuple[Tensor | int, Tensor | int]
    bounds_skew = 0
    if cu_q is None or cu_k is None:
        batch, offsets = q.shape[0], (q.shape[1], k.shape[1])
        sizes = batch, batch * q.shape[1], batch * k.shape[1]
        if (bounds := mask.bounds) is not None:
            bounds_skew = (bounds.stride(0) - bounds.shape[1] * bounds.stride(1)) * bounds.itemsize
            mask = mask._replace(bounds=bounds[0])
    else:
        sizes, offsets = (cu_q.numel() - 1, q.shape[0], k.shape[0]), (cu_q, cu_k)
        tensors = tuple(x.unsqueeze(0) for x in tensors)

    anchored = False  # that backward is wrong on long inputs with offsets
    kind = mask_kind(mask) if allowed is None else "boolean"
    spec, kernel = _kernel(device, q.dtype, q.shape[-1], v.shape[-1], kind, backward, anchored)
    long = takes_long(spec, sizes, mask)
    booleans, table_bytes = (0, 0, 0, 0, 0), 0
    if allowed is not None:
        booleans = allowed.data_ptr(), *allowed.stride()  # type: ignore[assignment]
        table_bytes = max(
            _boolean_table_bytes(sweep, allowed) for sweep in (spec.long if long else spec.sweeps)
        )
    keys, members = sizes[2] * k.shape[-2], q.shape[-2] // k.shape[-2]
    sums_bytes = _sums_bytes(spec, sizes[1] * q.shape[-2], keys) if backward else 0
    if spec.sweeps[0].adds_dq and members > 1:
        waves = keys / (spec.sweeps[0].tile_rows * device.sm_count)
        if _splits_groups(waves, members * spec.head_dim, sizes, mask):
            members, sums_bytes = 1, sums_bytes + keys * (spec.head_dim + spec.value_dim) * 4
    more = 0 if stats is None else stats.data_ptr(), members, bounds_skew, *booleans
    factor, (start_q, start_k) = scale * math.log2(math.e), offsets
    launch = prepare(
        kernel,
        spec,
        device,
        sizes,
        start_q,
        start_k,
        mask,
        factor,
        scale,
        sums_bytes,
        long,
        more,
        table_bytes,
    )
    launch(tensors)


def _is_empty(q: Tensor, v: Tensor, cu_q: Tensor | None) -> bool:
    return not q.numel() or not v.numel() or (cu_q is not None and cu_q.numel() < 2)


def forward(
    device: Device,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    mask: FlatMask,
    allowed: Tensor | None,
    scale: float,
) -> None:
    if _is_empty(q, v, cu_q):
        out.detach().zero_()
        if stats is not None:
            stats.zero_()
        return
    written = writable(out)
    _run(device, (q, k, v), (written,), stats, cu_q, cu_k, mask, allowed, scale)
    write_back(out, written)


def backward(
    device: Device,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    mask: FlatMask,
    allowed: Tensor | None,
    scale: float,
    centered: bool,
) -> None:
    if _is_empty(q, v, cu_q):
        for gradient in (dq, dk, dv):
            gradient.detach().zero_()
        return
    # The centres are found from four features at once. The other families' readers pad further.
    if device.arch == HOPPER and (padding := -out.shape[-1] % 4):
        dout, out = (F.pad(x.detach(), (0, padding)) for x in (dout, out))
    written = writable(dq), writable(dk), writable(dv)
    _run(
        device,
        (q, k, v),
        (*map(reader(device), (dout, out)), *written),
        stats,
        cu_q,
        cu_k,
        mask,
        allowed,
        scale,
        centered,
    )
    for gradient, result in zip((dq, dk, dv), written, strict=True):
        write_back(gradient, result)
    if sign_of(scale) < 1:
        dq.mul_(sign_of(scale))
