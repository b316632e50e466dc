"""Launching HSTU kernels on validated tensors."""

import functools

import torch

from keen_attn.kernels.launch import attention
from keen_attn.kernels.launch.arguments import Launch, dtype_name
from keen_attn.kernels.launch.attention import Choices, Extent, make_spec, unsupported
from keen_attn.kernels.specs.scoring import Changes
from keen_attn.kernels.specs.variant import MaskKind, Variant
from keen_attn.options import HstuOptions, Tensors
from keen_attn.runtime.devices import Device

__all__ = ["prepare", "unsupported", "variant_of"]

# Sums of twice these many terms lose a tenth of the error limit, or less, to the tensor cores' cuts.
_CHUNKS = {"bfloat16": 2**16, "float16": 2**13}


@functools.cache
def variant_of(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    mask: MaskKind,
    backward: bool = False,
    page_size: int = 0,
    beside: bool = False,
    changes: Changes | None = None,
) -> Variant:
    dtypes = dtype_name(dtype), dtype_name(dtype)
    more = {"page_size": page_size, "beside": beside, **(changes or Changes()).of_pass(backward)}
    return Variant("silu", dtypes, (head_dim, value_dim), mask, backward, **more)


def prepare(device: Device, variant: Variant, tensors: Tensors, options: HstuOptions) -> Launch:
    spec, extent, mask = make_spec(variant, device.arch), Extent.of(tensors), options.mask
    if not extent.batch * extent.rows_q * (spec.page_size or extent.rows_k):
        return attention.zeros(spec)
    if spec.backward:
        long = bool(spec.long) and not options.deterministic and extent.is_long(extent.rows_q, mask)
        sums_bytes = extent.rows_q * extent.heads * spec.dq_width * 4 * long
    else:
        long = extent.takes_long(spec, mask)
        is_invariant = options.deterministic and spec.page_size  # how a request is split depends on its batch
        sums_bytes = 0 if is_invariant else extent.split_bytes(spec, long, device)
    chunk, factors = _CHUNKS[spec.dtypes[1]], (options.alpha, 1 / options.scaling_seqlen)
    return attention.prepare(
        spec,
        device,
        tensors,
        extent,
        mask,
        Choices(factors, long, (chunk, chunk), sums_bytes),
        options.scoring,
    )
