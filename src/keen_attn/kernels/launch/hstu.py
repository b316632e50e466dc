"""Launching HSTU kernels on validated tensors: choose the spec, stage, allocate scratch, call.

Every element of each output is written. Work goes to the current stream of the tensors' device.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keen_attn.kernels.launch.arguments import dtype_name, ints
from keen_attn.kernels.launch.attention import (
    Launch,
    chunk,
    is_long,
    mask_kind,
    padded_size,
    prepare,
    reader,
    takes_long,
    unsupported,
)
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.staging import addressable, writable, write_back
from keen_attn.kernels.specs.attention import MAX_ROWS, AttentionSpec, MaskKind, Tiling
from keen_attn.kernels.specs.tuning import sm80 as warp_tuning
from keen_attn.kernels.specs.tuning import sm90 as tuning
from keen_attn.kernels.specs.tuning import sm100 as blackwell_tuning
from keen_attn.masks import FlatMask
from keen_attn.options import HstuOptions
from keen_attn.runtime.devices import Device
from keen_attn.runtime.targets import BLACKWELL, HOPPER, LIMITS, is_warp_level

__all__ = ["backward", "forward", "make_spec", "paged", "repeatable_forward", "unsupported"]

# A forward pass may split its keys when it has this many, twice as many as queries, and too few queries
# to fill the GPU. That costs scratch and a launch, but no compilation.
_SPLIT_KEYS = 1024
# Sums of twice these many terms lose a tenth of the error limit, or less, to the tensor cores' cuts.
_CHUNKS = {torch.bfloat16: 2**16, torch.float16: 2**13}


@functools.cache
def make_spec(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    mask: MaskKind,
    backward: bool = False,
    page_size: int = 0,
    beside: bool = False,
    *,
    arch: str = HOPPER,
) -> AttentionSpec:
    head_dim, value_dim = padded_size(head_dim), padded_size(value_dim)
    sweeps: tuple[Tiling, ...]
    long: tuple[Tiling, ...] = ()
    if arch in BLACKWELL:
        head_dim, value_dim = sizes = blackwell_tuning.widths(head_dim, value_dim)
        sweeps = blackwell_tuning.backward(sizes, False)[0] if backward else blackwell_tuning.forward(sizes)
    elif arch != HOPPER:
        head_dim, value_dim = sizes = warp_tuning.widths(head_dim, value_dim)
        sweeps, long = (warp_tuning.backward if backward else warp_tuning.forward)(LIMITS[arch], sizes, False)
    elif backward:
        sweeps, long = tuning.backward(head_dim, value_dim), tuning.fused_backward(head_dim, value_dim, mask)
    elif page_size:
        sweeps = (tuning.value_sweep("out", head_dim, value_dim),)
    else:
        sweeps, long = tuning.forward(head_dim, value_dim, mask)
    long = () if page_size else long
    page_rows = math.gcd(page_size, sweeps[0].tile_columns) if page_size else 0
    if is_warp_level(arch):  # each key looks up its own page
        page_rows = min(page_rows, 1)
    return AttentionSpec(dtype_name(dtype), head_dim, value_dim, mask, sweeps, long, page_rows, beside)


@functools.cache
def _kernel(device: Device, *description: Any) -> tuple[AttentionSpec, Callable[..., None]]:
    spec = make_spec(*description, arch=device.arch)
    return spec, load(spec, device)


def _split_bytes(sweep: Tiling, device: Device, rows_q: int, rows_k: int, heads: int, width: int) -> int:
    if rows_k < _SPLIT_KEYS or rows_k < 2 * rows_q:
        return 0
    rows = device.sm_count * sweep.residents * sweep.tile_rows
    return rows * width * 4 if rows_q * heads <= rows else 0


def _chunks(q: Tensor, keys: int, queries: int = 0) -> tuple[int, int]:
    return chunk(_CHUNKS[q.dtype], keys), chunk(_CHUNKS[q.dtype], queries)


def _common(options: HstuOptions) -> tuple[Tensor, Tensor, FlatMask, float, float]:
    """The offsets, the mask and the two factors, as `prepare` takes them."""
    return options.cu_seqlens_q, options.cu_seqlens_k, options.mask, options.alpha, 1 / options.scaling_seqlen


def forward(device: Device, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: HstuOptions) -> None:
    launch = _prepare_forward(device, q, v, options)
    if launch is None:
        out.detach().zero_()
        return
    written, read = writable(out), reader(device)
    launch((read(q), read(k), read(v), written))
    write_back(out, written)


def repeatable_forward(
    device: Device, q: Tensor, k: Tensor, v: Tensor, options: HstuOptions
) -> Callable[..., Tensor] | None:
    """The forward for any tensors with these layouts, unless they need copies. The mask holds no tensor."""
    (rows, heads, _), width = q.shape, v.shape[2]
    if width & 7 or not (addressable(q) and addressable(k) and addressable(v)):
        return None
    if (launch := _prepare_forward(device, q, v, options)) is None:
        return None

    def repeat(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor | None = None) -> Tensor:
        out, address = q.new_empty(rows, heads, width), cu_q.data_ptr()
        launch((q, k, v, out), address, address if cu_k is None else cu_k.data_ptr())
        return out

    if device.arch == HOPPER:
        return repeat
    read = reader(device)  # the other families copy some addressable tensors too
    return lambda q, k, v, *offsets: repeat(read(q), read(k), read(v), *offsets)


def _prepare_forward(device: Device, q: Tensor, v: Tensor, options: HstuOptions) -> Launch | None:
    """None if the output is empty or all zeros."""
    (rows_q, heads, head_dim), (rows_k, _, value_dim) = q.shape, v.shape
    batch = options.cu_seqlens_q.numel() - 1
    if not rows_q * heads * head_dim * rows_k * value_dim or not batch:
        return None
    spec, kernel = _kernel(device, q.dtype, head_dim, value_dim, mask_kind(options.mask))
    sizes = batch, rows_q, rows_k
    long = takes_long(spec, sizes, options.mask)
    sweep = (spec.long if long else spec.sweeps)[0]
    sums_bytes = _split_bytes(sweep, device, rows_q, rows_k, heads, spec.value_dim)
    return prepare(kernel, spec, device, sizes, *_common(options), sums_bytes, long, _chunks(q, rows_k))


def paged(
    device: Device,
    q: Tensor,
    kv_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    out: Tensor,
    page_ids: Tensor,
    page_indptr: Tensor,
    options: HstuOptions,
) -> None:
    (rows_q, heads, head_dim), page_size = q.shape, kv_cache.shape[2]
    id_count = page_ids.shape[0] if kv_cache.shape[0] else 0
    batch = options.cu_seqlens_q.numel() - 1
    if not rows_q * heads * head_dim or not batch:
        out.detach().zero_()
        return
    if not id_count:  # the kernel still wants a page to clamp to
        kv_cache, page_ids = kv_cache.new_zeros(1, *kv_cache.shape[1:]), options.cu_seqlens_q[:1]
    beside = k is not None and v is not None
    spec, kernel = _kernel(
        device, q.dtype, head_dim, head_dim, mask_kind(options.mask), False, page_size, beside
    )
    written, read = writable(out), reader(device)
    tensors = read(q), read(kv_cache), *(x if x is None else read(x) for x in (k, v)), written
    rows_k = min(id_count * page_size + rows_q * beside, MAX_ROWS - 1)
    pages = *ints(page_ids), min(id_count, MAX_ROWS), *ints(page_indptr), page_size.bit_length() - 1
    sums_bytes = _split_bytes(spec.sweeps[0], device, rows_q, rows_k, heads, spec.value_dim)
    sizes = batch, rows_q, rows_k
    numbers = sums_bytes, False, _chunks(q, rows_k), pages
    prepare(kernel, spec, device, sizes, *_common(options), *numbers)(tensors)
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
    options: HstuOptions,
) -> None:
    (rows_q, heads, head_dim), (rows_k, _, value_dim) = q.shape, v.shape
    batch = options.cu_seqlens_q.numel() - 1
    if not rows_q * heads * head_dim * rows_k * value_dim or not batch:
        for gradient in (dq, dk, dv):
            gradient.detach().zero_()
        return
    spec, kernel = _kernel(device, q.dtype, head_dim, value_dim, mask_kind(options.mask), True)
    written = writable(dq), writable(dk), writable(dv)
    tensors = *map(reader(device), (dout, q, k, v)), *written
    fuses = bool(spec.long) and not options.deterministic and is_long(rows_q, batch, options.mask)
    sums_bytes = rows_q * heads * spec.head_dim * 4 if fuses else 0
    sizes = batch, rows_q, rows_k
    chunks = _chunks(q, rows_k, rows_q * (heads // k.shape[1]))
    prepare(kernel, spec, device, sizes, *_common(options), sums_bytes, fuses, chunks)(tensors)
    for gradient, result in zip((dq, dk, dv), written, strict=True):
        write_back(gradient, result)
