"""Launching HSTU kernels on validated tensors: choose the spec, stage, allocate scratch, call.

Every element of each output is written. Work goes to the current stream of the tensors' device.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keen_attn.kernels.launching import check_rows, dtype_name, ints, needs_hopper
from keen_attn.kernels.sm90 import tuning
from keen_attn.kernels.specs import (
    ITEM_BYTES,
    MAX_RESIDENTS,
    MAX_ROWS,
    MIN_TILE,
    TABLE_ROW_BYTES,
    AttentionSpec,
    MaskKind,
    Sweep,
)
from keen_attn.kernels.staging import readable, writable, write_back
from keen_attn.masks import FlatMask
from keen_attn.runtime.compile import load
from keen_attn.runtime.devices import Device

HEAD_SIZES = (32, 64, 128, 256)

# A forward pass may split its keys when it has this many, twice as many as queries, and too few queries
# to fill the GPU. That costs scratch and a launch, but no compilation.
_SPLIT_KEYS = 1024

# From this many columns for each row, a spec's sweep for long sequences is the faster one.
_LONG_COLUMNS = 512

_NO_TARGETS: tuple[int, ...] = (0,) * 7
_NO_INTERVALS: tuple[int, ...] = (0,) * 6
_NO_PAGES: tuple[int, ...] = (0,) * 6


def unsupported(target: str, dtype: torch.dtype, head_dim: int, value_dim: int) -> list[str]:
    """Every reason why no kernel serves such a call."""
    reasons = needs_hopper(target)
    if dtype not in (torch.float16, torch.bfloat16):
        reasons.append(f"the kernels need float16 or bfloat16, not {dtype}")
    if max(head_dim, value_dim) > HEAD_SIZES[-1]:
        reasons.append(f"the kernels need head sizes up to {HEAD_SIZES[-1]}, not {max(head_dim, value_dim)}")
    return reasons


def make_spec(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    mask: MaskKind,
    backward: bool = False,
    page_size: int = 0,
    beside: bool = False,
) -> AttentionSpec:
    head_dim, value_dim = (min(size for size in HEAD_SIZES if size >= x) for x in (head_dim, value_dim))
    if backward:
        sweeps, long = tuning.backward(head_dim, value_dim), tuning.fused_backward(head_dim, value_dim, mask)
    elif page_size:
        sweeps, long = (tuning.value_sweep("out", head_dim, value_dim),), None
    else:
        sweeps, long = tuning.forward(head_dim, value_dim)
    page_rows = math.gcd(page_size, sweeps[0].tile_columns) if page_size else 0
    return AttentionSpec(dtype_name(dtype), head_dim, value_dim, mask, sweeps, long, page_rows, beside)


@functools.cache
def _kernel(target: str, *description: Any) -> tuple[AttentionSpec, Callable[..., None]]:
    spec = make_spec(*description)
    return spec, load(spec, target)


def _kind(mask: FlatMask) -> MaskKind:
    return "targets" if mask.targets else "band" if mask.bounds is None else "intervals"


def _call(
    kernel: Callable[..., None],
    spec: AttentionSpec,
    device: Device,
    tensors: tuple[Tensor | None, ...],
    rows: tuple[int, int],
    cu_q: Tensor,
    cu_k: Tensor,
    mask: FlatMask,
    alpha: float,
    scale: float,
    sums_bytes: int,
    long: bool,
    pages: tuple[int, ...] = _NO_PAGES,
) -> None:
    rows_q, rows_k = rows
    longest, batch = rows_q if spec.page_rows or rows_q > rows_k else rows_k, cu_q.numel() - 1
    check_rows(longest)
    left, right, bounds = mask.left, mask.right, mask.bounds
    # A ragged tile for each sequence and the spare rows, the header, and a part for each block, twice.
    plan_bytes = (longest // MIN_TILE + batch + 3 + 2 * MAX_RESIDENTS * device.sm_count) * ITEM_BYTES
    table_bytes = 0 if bounds is None else (rows_q // MIN_TILE + batch) * TABLE_ROW_BYTES
    sweep_bytes = table_bytes + plan_bytes
    # Naming no dtype and no device makes this allocation a third faster.
    scratch = cu_q.new_empty((sums_bytes + len(spec.sweeps) * sweep_bytes) // cu_q.itemsize)
    sums = scratch.data_ptr()
    table = sums + sums_bytes

    targets, intervals = _NO_TARGETS, _NO_INTERVALS
    if mask.targets:
        widths = (min(x, MAX_ROWS) for x in (mask.group_size, mask.max_attn_len, mask.min_full_attn_len))
        targets = (*ints(mask.num_targets), *ints(mask.num_contexts), *widths)
    if bounds is not None:
        steps = (stride * bounds.itemsize for stride in bounds.stride()[1:])
        intervals = (*ints(bounds), bounds.shape[1], *steps, table)
    offsets = ints(cu_q)
    numbers = (  # in the order of `Numbers`, which takes a microsecond to build
        table + table_bytes,
        sweep_bytes,
        sums if sums_bytes else 0,
        1 if long else 0,
        device.sm_count,
        batch,
        rows_k,
        *offsets,
        *(offsets if cu_k is cu_q else ints(cu_k)),
        left if 0 <= left < MAX_ROWS else MAX_ROWS,
        right if 0 <= right < MAX_ROWS else MAX_ROWS,
        *targets,
        *intervals,
        *pages,
    )
    kernel(*tensors, alpha, scale, numbers)


def _is_long(columns: int, batch: int, mask: FlatMask) -> bool:
    """Judged by the mean length and the mask's reach, which the host knows without reading an offset."""
    return (
        columns >= _LONG_COLUMNS * batch
        and (mask.left < 0 or mask.right < 0 or mask.left + mask.right >= _LONG_COLUMNS)
        and not 0 < mask.max_attn_len < _LONG_COLUMNS
    )


def _part_bytes(sweep: Sweep, device: Device, rows_q: int, rows_k: int, heads: int, width: int) -> int:
    if rows_k < _SPLIT_KEYS or rows_k < 2 * rows_q:
        return 0
    rows = device.sm_count * sweep.residents * sweep.tile_rows
    return rows * width * 4 if rows_q * heads <= rows else 0


def forward(
    device: Device,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    mask: FlatMask,
    alpha: float,
    scale: float,
) -> None:
    (rows_q, heads, head_dim), (rows_k, _, value_dim) = q.shape, v.shape
    if not rows_q * heads * head_dim * rows_k * value_dim or cu_q.numel() < 2:
        out.detach().zero_()
        return
    spec, kernel = _kernel(device.target, q.dtype, head_dim, value_dim, _kind(mask))
    written = writable(out)
    tensors = readable(q), readable(k), readable(v), written
    long = spec.long if spec.long and _is_long(rows_k, cu_q.numel() - 1, mask) else None
    sums_bytes = _part_bytes(long or spec.sweeps[0], device, rows_q, rows_k, heads, spec.value_dim)
    _call(
        kernel,
        spec,
        device,
        tensors,
        (rows_q, rows_k),
        cu_q,
        cu_k,
        mask,
        alpha,
        scale,
        sums_bytes,
        bool(long),
    )
    write_back(out, written)


def paged(
    device: Device,
    q: Tensor,
    kv_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    out: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    page_ids: Tensor,
    page_indptr: Tensor,
    mask: FlatMask,
    alpha: float,
    scale: float,
) -> None:
    (rows_q, heads, head_dim), page_size = q.shape, kv_cache.shape[2]
    id_count = page_ids.shape[0] if kv_cache.shape[0] else 0
    if not rows_q * heads * head_dim or cu_q.numel() < 2 or (k is None and not id_count):
        out.detach().zero_()
        return
    if not id_count:  # targets alone; the kernel still wants a page to clamp to
        kv_cache, page_ids, id_count = kv_cache.new_zeros(1, *kv_cache.shape[1:]), cu_q[:1], 1
    beside = k is not None and v is not None
    spec, kernel = _kernel(device.target, q.dtype, head_dim, head_dim, _kind(mask), False, page_size, beside)
    written = writable(out)
    tensors = readable(q), readable(kv_cache), *(x if x is None else readable(x) for x in (k, v)), written
    rows_k = min(id_count * page_size + rows_q * beside, MAX_ROWS - 1)
    pages = *ints(page_ids), min(id_count, MAX_ROWS), *ints(page_indptr), page_size.bit_length() - 1
    sums_bytes = _part_bytes(spec.sweeps[0], device, rows_q, rows_k, heads, spec.value_dim)
    _call(
        kernel,
        spec,
        device,
        tensors,
        (rows_q, rows_k),
        cu_q,
        cu_k,
        mask,
        alpha,
        scale,
        sums_bytes,
        False,
        pages,
    )
    write_back(out, written)


def backward(
    device: Device,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    mask: FlatMask,
    alpha: float,
    scale: float,
    deterministic: bool,
) -> None:
    (rows_q, heads, head_dim), (rows_k, _, value_dim) = q.shape, v.shape
    if not rows_q * heads * head_dim * rows_k * value_dim or cu_q.numel() < 2:
        for gradient in (dq, dk, dv):
            gradient.detach().zero_()
        return
    spec, kernel = _kernel(device.target, q.dtype, head_dim, value_dim, _kind(mask), True)
    written = writable(dq), writable(dk), writable(dv)
    tensors = readable(dout), readable(q), readable(k), readable(v), *written
    fuses = bool(spec.long) and not deterministic and _is_long(rows_q, cu_q.numel() - 1, mask)
    sums_bytes = rows_q * heads * spec.head_dim * 4 if fuses else 0
    _call(kernel, spec, device, tensors, (rows_q, rows_k), cu_q, cu_k, mask, alpha, scale, sums_bytes, fuses)
    for gradient, result in zip((dq, dk, dv), written, strict=True):
        write_back(gradient, result)
