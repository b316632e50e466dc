"""Launching softmax attention over a paged cache, on validated tensors.

The decoding sweep serves any request. Where a GPU family's own forward can read the cache, that takes the
requests with many queries. The choice is made on the device, from a request's own length. Dense MLA has
kernels of its own.
"""

import dataclasses

import torch

from keen_attn.kernels.launch import attention, dense_mla, softmax
from keen_attn.kernels.launch.arguments import Launch
from keen_attn.kernels.launch.scoring import changes_of
from keen_attn.kernels.launch.staging import readable, staged, writable
from keen_attn.kernels.specs.attention import MAX_ROWS
from keen_attn.kernels.specs.decoding import WIDEST_KEYS
from keen_attn.kernels.specs.scoring import Changes
from keen_attn.kernels.specs.variant import Variant
from keen_attn.kernels.specs.wide import PANEL, VALUE_DIM
from keen_attn.masks import FlatMask
from keen_attn.options import PagedOptions, Scoring, SoftmaxOptions, Tensors
from keen_attn.runtime import targets
from keen_attn.runtime.devices import Device

_DECODED = 32  # a request with more queries is a prefill
# Decoding has small tiles, but splits the keys. Where a request may have many, it is faster than the forward
# with up to this many rows for each SM over an e4m3 cache, and half as many over a 16-bit one.
_FEW_ROWS, _MANY_KEYS = 32, 2048
_LEAST_BOX = 16  # the fewest keys that Hopper's loaders copy from a page at once


def unsupported(
    target: str, dtype: torch.dtype, cache_dtype: torch.dtype, head_dim: int, value_dim: int, expression: str
) -> list[str]:
    """Every reason why no kernel serves such a call."""
    narrowed = VALUE_DIM if VALUE_DIM < head_dim <= WIDEST_KEYS else head_dim
    reasons = attention.unsupported(target, dtype, narrowed, value_dim, Changes(expression), False, VALUE_DIM)
    if (head_dim | value_dim) * cache_dtype.itemsize % 16:
        sizes = f"{head_dim} and {value_dim} values of {cache_dtype}"
        reasons.append(f"the kernels need cached heads of a multiple of 16 bytes, not {sizes}")
    return reasons


def variants_of(
    arch: str,
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    widths: tuple[int, int],
    page_size: int,
    changes: Changes,
) -> tuple[Variant, Variant | None]:
    """For decoding, and for prefills if a family's forward serves them."""
    plain = softmax.variant_of(dtype, *widths, "band", changes=changes)
    prefill = dataclasses.replace(
        plain, padded=False, page_size=page_size, tabled=True, quantised=cache_dtype != dtype
    )
    decoding, has_prefill = dataclasses.replace(prefill, decodes=True), "scales" not in changes.extras
    if prefill.quantised:  # only Hopper's forward widens codes, and only into whole panels
        has_prefill = prefill_arch(arch, page_size) == targets.HOPPER
        prefill = dataclasses.replace(prefill, widths=(max(widths[0], PANEL), max(widths[1], PANEL)))
    return decoding, prefill if has_prefill and max(widths) <= 256 else None


def prefill_arch(arch: str, page_size: int) -> str:
    """Blackwell's own forward has no first-use check for this layout."""
    return arch if arch == targets.HOPPER and page_size >= _LEAST_BOX else softmax.warp_level(arch)


def prepare(device: Device, tensors: Tensors, options: PagedOptions) -> Launch:
    if not dense_mla.may_serve(tensors, options):
        return _prepare_separate(device, tensors, options)
    launches: dict[bool, Launch] = {}

    def launch(tensors: Tensors) -> None:
        """Layouts do not show whether the values are a view of the keys, so each call finds that out."""
        is_view = tensors["v_cache"].data_ptr() == tensors["k_cache"].data_ptr()
        if is_view not in launches:
            launches[is_view] = (dense_mla.prepare if is_view else _prepare_separate)(
                device, tensors, options
            )
        launches[is_view](tensors)

    return launch


def _prepare_separate(device: Device, tensors: Tensors, options: PagedOptions) -> Launch:
    """For kernels that load keys and values apart."""
    q, k, v = tensors["q"], tensors["k_cache"], tensors["v_cache"]
    scoring, batch = options.scoring or Scoring(), len(tensors["seqlens_k"])
    changes = changes_of(scoring, tensors)
    if k.dtype != q.dtype or options.v_scale != 1 or tensors.keys() & {"k_scales", "v_scales"}:
        changes = changes._replace(extras=(*changes.extras, "scales"))
        scoring = scoring._replace(reals=(*scoring.reals, options.v_scale))
    page_size = k.shape[1] if "block_table" in tensors else MAX_ROWS
    widths = q.shape[2], v.shape[3]
    decoding, prefill = variants_of(device.arch, q.dtype, k.dtype, widths, page_size, changes)

    scale = options.scale_for(q.shape[2]) * options.k_scale
    mask = FlatMask(options.left, options.right)
    own = SoftmaxOptions(None, None, None, mask, scale, False, options.backend, scoring)
    launches, limit, like = [], MAX_ROWS, _named(tensors) | {"out": writable(tensors["out"])}
    most_keys = attention.Extent.of(like).lengths[1]
    is_few = len(q) * q.shape[1] * k.itemsize <= _FEW_ROWS * device.sm_count and most_keys >= _MANY_KEYS
    may_prefill = len(q) > _DECODED and (options.deterministic or not (is_few or _looks_even(len(q), batch)))
    if prefill is not None and may_prefill and k.numel():
        limit, own_device = _DECODED, device._replace(arch=prefill_arch(device.arch, page_size))
        launches.append(softmax.prepare(own_device, prefill, like, own, limit, False))
    launches.append(softmax.prepare(device, decoding, like, own, limit, not options.deterministic))

    def launch(tensors: Tensors) -> None:
        tensors = _named(tensors)
        for each in launches:
            each(tensors)

    # Each launch writes only its own rows, so they must share any stand-in for `out`.
    return staged(launch, tensors, readable, (), ("out",))


def _looks_even(queries: int, batch: int) -> bool:
    """Whether every request seems to have the same few queries, so a second launch would find no work.

    The guess may be wrong, so it is made only where a prefill among decoding requests would be short.
    """
    return batch > 0 and queries % batch == 0 and queries - batch <= min(7 * batch, 256)


def _named(tensors: Tensors) -> Tensors:
    """As the launcher of all attention kernels knows them. It takes an e4m3 cache as half as many fp16."""
    named = tensors | {"cu_seqlens_k": tensors["seqlens_k"]}
    for name in "kv":
        cache = tensors[f"{name}_cache"]
        named[name] = readable(cache).view(torch.float16) if cache.itemsize == 1 else cache
    if "block_table" in tensors:
        named["page_ids"] = tensors["block_table"].contiguous()
    if "lse" in tensors:  # both launches save their rows here
        named["stats"] = tensors["lse"].new_empty(tensors["lse"].numel(), 2)
    return named
