"""Launching softmax kernels on validated tensors: choose the spec, stage, allocate scratch, call.

Tensors are `[T, H, D]` with offsets, or `[B, S, H, D]` without. Every element of each output is written.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.kernels.launch import attention
from keen_attn.kernels.launch.arguments import address_of, dtype_name, float_bits, sign_of
from keen_attn.kernels.launch.attention import (
    HEAD_SIZES,
    chunk,
    is_long,
    mask_kind,
    padded_size,
    prepare,
    reader,
    takes_long,
)
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.staging import writable, write_back
from keen_attn.kernels.specs.attention import ANCHORED_CHUNK, ROW_STATS_BYTES, AttentionSpec, MaskKind, Tiling
from keen_attn.kernels.specs.tuning import sm80 as warp_tuning
from keen_attn.kernels.specs.tuning import sm90_softmax as tuning
from keen_attn.kernels.specs.tuning import sm100 as blackwell_tuning
from keen_attn.kernels.specs.tuning.sm90_wide import dense_redo, dense_sweeps
from keen_attn.kernels.specs.wide import VALUE_DIM
from keen_attn.masks import FlatMask
from keen_attn.options import SoftmaxOptions
from keen_attn.runtime.devices import Device
from keen_attn.runtime.targets import BLACKWELL, HOPPER, LIMITS

__all__ = ["backward", "forward", "make_spec", "mask_of", "stats_width", "tally_verdicts", "unsupported"]

# Other sums feed no difference of large numbers, so they may be longer.
_CHUNK = 4 * ANCHORED_CHUNK

_tallies: list[Tensor] = []


@contextlib.contextmanager
def tally_verdicts(device: torch.device | str) -> Iterator[Tensor]:
    """For tests and benchmarks: count the heads of anchored backwards, in each sequence, by their verdict."""
    _tallies.append(torch.zeros(3, dtype=torch.int32, device=device))
    try:
        yield _tallies[-1]
    finally:
        _tallies.pop()


def unsupported(
    target: str, dtype: torch.dtype, head_dim: int, value_dim: int, *differentiated: str
) -> list[str]:
    """Every reason why no kernel serves such a call, which needs gradients through those modifications."""
    reasons = attention.unsupported(target, dtype, head_dim, value_dim, VALUE_DIM)
    return reasons + [f"the kernels have no backward for {name}" for name in differentiated]


@functools.cache
def make_spec(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    mask: MaskKind,
    backward: bool = False,
    anchored: bool = False,
    modifications: tuple[str, ...] = (),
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
    redo = (dense_redo() if is_wide else tuning.redo(*sizes)) if anchored and backward else ()
    return AttentionSpec(
        dtype_name(dtype),
        *sizes,
        mask,
        sweeps,
        long,
        softmax=True,
        anchored=anchored,
        redo=redo,
        modifications=modifications,
    )


def mask_of(options: SoftmaxOptions) -> MaskKind:
    return mask_kind(options.mask) if options.allowed is None else "boolean"


def stats_width(head_dim: int, value_dim: int, centered: bool) -> int:
    """How many words the forward saves for each query and head. The anchored backward needs more than 2."""
    return 8 + (value_dim + 63) // 64 * 16 if head_dim % 8 == 0 and not centered else 2


@functools.cache
def _kernel(device: Device, *description: Any) -> tuple[AttentionSpec, Callable[..., None]]:
    spec = make_spec(*description, arch=device.arch)
    return spec, load(spec, device)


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


def _sums_bytes(spec: AttentionSpec, queries: int, keys: int, verdicts: int) -> int:
    """Of what `passes.softmax` lays out for a backward. Rows count once for each head."""
    leak_sums = (
        queries * (spec.head_dim + 2) * 4 + keys * (spec.head_dim + 1) * 4 * spec.anchored + verdicts * 4
    )
    parts = (
        leak_sums * (spec.anchored or spec.wide),
        queries * (ROW_STATS_BYTES + (ROW_STATS_BYTES + 16) * spec.anchored),
    )
    return sum(-(-part // 16) * 16 for part in parts)


def _run(
    device: Device,
    qkv: tuple[Tensor, Tensor, Tensor],
    others: tuple[Tensor, ...],
    stats: Tensor | None,
    options: SoftmaxOptions,
) -> None:
    """`others` are `out` for the forward, and `dout`, `out`, `dq`, `dk` and `dv` for the backward."""
    (q, k, v), backward, scale = qkv, len(others) > 1, options.scale_for(qkv[0].shape[-1])
    cu_q, cu_k, mask, allowed = options.cu_seqlens_q, options.cu_seqlens_k, options.mask, options.allowed
    sign = sign_of(scale)
    if sign < 1:
        q, scale = q.detach() * sign, abs(scale) if sign else 1.0
    tensors = *map(reader(device), (q, k, v)), *others

    shape_q, shape_k = q.shape, k.shape
    heads, key_heads = shape_q[-2], shape_k[-2]
    offsets: tuple[Tensor | int, Tensor | int]
    bounds_skew = 0
    if cu_q is None or cu_k is None:
        batch, offsets = shape_q[0], (shape_q[1], shape_k[1])
        sizes = batch, batch * shape_q[1], batch * shape_k[1]
        if (bounds := mask.bounds) is not None:
            bounds_skew = (bounds.stride(0) - bounds.shape[1] * bounds.stride(1)) * bounds.itemsize
            mask = mask._replace(bounds=bounds[0])
    else:
        sizes, offsets = (cu_q.numel() - 1, shape_q[0], shape_k[0]), (cu_q, cu_k)
        tensors = tuple(x.unsqueeze(0) for x in tensors)

    # Both passes decide this alike, so an anchored backward finds what it needs.
    can_anchor = stats is not None and stats.shape[-1] > 2 and not options.centered
    anchored = can_anchor and is_long(min(sizes[1:]), sizes[0], mask)
    kind, changes = mask_of(options), options.modifications()
    spec, kernel = _kernel(
        device, q.dtype, shape_q[-1], v.shape[-1], kind, backward, anchored, tuple(changes)
    )
    long = takes_long(spec, sizes, mask)
    booleans, table_bytes = (0, 0, 0, 0, 0), 0
    if allowed is not None:
        booleans = allowed.data_ptr(), *allowed.stride()  # type: ignore[assignment]
        sweeps = (spec.long if long else spec.sweeps) + spec.redo
        table_bytes = max(_boolean_table_bytes(sweep, allowed) for sweep in sweeps)
    keys, members = sizes[2] * key_heads, heads // key_heads
    verdicts = sizes[0] * (heads + 1)
    sums_bytes = _sums_bytes(spec, sizes[1] * heads, keys, verdicts) if backward else 0
    if spec.sweeps[0].adds_dq and members > 1:
        waves = keys / (spec.sweeps[0].tile_rows * device.sm_count)
        if _splits_groups(waves, members * spec.head_dim, sizes, mask):
            members, sums_bytes = 1, sums_bytes + keys * (spec.head_dim + spec.value_dim) * 4
    # The most terms that a sum over keys, and one over queries, can have.
    terms = shape_k[-3], shape_q[-3] * (heads // key_heads) * backward
    chunks = chunk(_CHUNK if stats is None else ANCHORED_CHUNK, terms[0]), chunk(_CHUNK, terms[1])
    needs_gains = backward and q.dtype == torch.float16
    gains = q.new_empty((sizes[1] * heads + keys) * 2) if needs_gains else None
    tally = _tallies[-1].data_ptr() if _tallies else 0
    more = (
        address_of(stats),
        members,
        address_of(gains),
        tally,
        bounds_skew,
        *booleans,
        *map(float_bits, changes.values()),
    )
    factor, (start_q, start_k) = scale * math.log2(math.e), offsets
    numbers = factor, scale, sums_bytes, long, chunks, more, table_bytes
    prepare(kernel, spec, device, sizes, start_q, start_k, mask, *numbers)(tensors)


def _is_empty(q: Tensor, v: Tensor, cu_q: Tensor | None) -> bool:
    return not q.numel() or not v.numel() or (cu_q is not None and cu_q.numel() < 2)


def forward(
    device: Device,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor | None,
    options: SoftmaxOptions,
) -> None:
    if _is_empty(q, v, options.cu_seqlens_q):
        out.detach().zero_()
        if stats is not None:
            stats.zero_()
        return
    written = writable(out)
    _run(device, (q, k, v), (written,), stats, options)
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
    options: SoftmaxOptions,
) -> None:
    if _is_empty(q, v, options.cu_seqlens_q):
        for gradient in (dq, dk, dv):
            gradient.detach().zero_()
        return
    # The deltas are found from four features at once. The other families' readers pad further.
    if device.arch == HOPPER and (padding := -out.shape[-1] % 4):
        dout, out = (F.pad(x.detach(), (0, padding)) for x in (dout, out))
    written = writable(dq), writable(dk), writable(dv)
    _run(device, (q, k, v), (*map(reader(device), (dout, out)), *written), stats, options)
    for gradient, result in zip((dq, dk, dv), written, strict=True):
        write_back(gradient, result)
    if options.scale is not None and sign_of(options.scale) < 1:
        dq.mul_(sign_of(options.scale))
