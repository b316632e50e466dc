"""Reading and writing the serving engines' FP8 caches, which are uint8 `[pages, P, 1, bytes]`.

A page holds one or two planes. Each has some bytes of every token, and side by side they make its record.
Nothing here reads a tensor on the host.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from keen_attn.eager.kept_rows import repeat_kept

E4M3 = torch.float8_e4m3fn

_FRACTION_BITS, _INFINITY = 23, 0x7F800000  # of fp32


class Format(NamedTuple):
    """A key is some e4m3 codes, in equal groups with a scale each, and then any columns in bf16."""

    planes: tuple[int, ...]  # the bytes of a token in each
    groups: int
    scale_dtype: torch.dtype
    codes: slice  # these three are bytes of the record
    scales: slice
    plain: slice

    @property
    def width(self) -> int:
        return self.codes.stop + (self.plain.stop - self.plain.start) // 2


FORMATS = {
    656: Format((656,), 4, torch.float32, slice(0, 512), slice(512, 528), slice(528, 656)),
    584: Format((576, 8), 7, torch.float8_e8m0fnu, slice(0, 448), slice(576, 583), slice(448, 576)),
    132: Format((128, 4), 1, torch.float32, slice(0, 128), slice(128, 132), slice(132, 132)),
}


def slot_count(cache: Tensor) -> int:
    return cache.shape[0] * cache.shape[1]


def read_parts(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, fp32 scales and bf16 columns of the keys at `[T]` slots, which are all in the cache."""
    form, place = FORMATS[cache.shape[3]], (slots // cache.shape[1], slots % cache.shape[1])
    records = torch.cat([plane[place] for plane in _planes(cache)], 1)
    scales = records[:, form.scales].view(form.scale_dtype).float()
    return records[:, form.codes].view(E4M3), scales, records[:, form.plain].view(torch.bfloat16)


def read(cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """Those keys, as `[T, width]`."""
    codes, scales, plain = read_parts(cache, slots)
    scaled = codes.to(dtype).unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None])
    return torch.cat([scaled.flatten(1), plain.to(dtype)], 1)


def write(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Slots outside the cache are skipped. If all are, slot 0 is written with what it holds."""
    if not len(slots) or not slot_count(cache):
        return
    form, slots = FORMATS[cache.shape[3]], slots.long()
    is_kept = (slots >= 0) & (slots < slot_count(cache))
    rows = repeat_kept(is_kept)
    slots, any_kept = (slots * is_kept)[rows], is_kept.any()
    place = slots // cache.shape[1], slots % cache.shape[1]
    for plane, part in zip(_planes(cache), _records(values[rows], form).split(form.planes, 1), strict=True):
        plane[place] = part.where(any_kept, plane[0, 0])


def _planes(cache: Tensor) -> list[Tensor]:
    """Views of `[pages, P, bytes]`."""
    (pages, page_size, _, size), widths = cache.shape, FORMATS[cache.shape[3]].planes
    parts = cache.view(pages, page_size * size).split([page_size * width for width in widths], 1)
    return [part.view(pages, page_size, width) for part, width in zip(parts, widths, strict=True)]


def _records(values: Tensor, form: Format) -> Tensor:
    groups = values[:, form.codes].float().unflatten(1, (form.groups, -1))
    scales = _scales(groups.abs().amax(2))
    # Some versions of PyTorch would make 448 of an infinity.
    codes = (groups / scales[..., None]).nan_to_num_(math.nan, math.nan, math.nan).flatten(1)
    records = values.new_zeros(len(values), sum(form.planes), dtype=torch.uint8)
    records[:, form.codes].view(E4M3).copy_(codes)
    records[:, form.scales].view(form.scale_dtype).copy_(scales)
    records[:, form.plain].view(torch.bfloat16).copy_(values[:, form.codes.stop :])
    return records


def _scales(largest: Tensor) -> Tensor:
    """The least normal power of two that brings each within 448, which is `1.75 * 2 ** 8`.

    A fraction above 0.75 carries into the exponent. A quotient or a logarithm might round the wrong way.
    """
    bits = largest.view(torch.int32).clamp(0, _INFINITY) + (1 << _FRACTION_BITS) // 4 - 1
    return (((bits >> _FRACTION_BITS) - 8).clamp_(min=1) << _FRACTION_BITS).view(torch.float32)
