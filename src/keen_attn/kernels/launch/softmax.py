"""Launching softmax kernels on validated tensors: `[T, H, D]` with offsets, or `[B, H, S, D]` without."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from keen_attn.expressions import parse
from keen_attn.kernels.launch import attention
from keen_attn.kernels.launch.arguments import Launch, dtype_name, sign_of
from keen_attn.kernels.launch.attention import Choices, Extent, make_spec, mask_kind, tallies
from keen_attn.kernels.launch.staging import readable_in_eights
from keen_attn.kernels.specs.attention import ANCHORED_CHUNK, ROW_STATS_BYTES, AttentionSpec
from keen_attn.kernels.specs.scoring import Changes, anchored_slots, distance_indices, index_at
from keen_attn.kernels.specs.variant import MaskKind, Variant
from keen_attn.kernels.specs.wide import VALUE_DIM
from keen_attn.masks import FlatMask
from keen_attn.options import Scoring, SoftmaxOptions, Tensors
from keen_attn.runtime.devices import Device
from keen_attn.runtime.targets import BLACKWELL, HOPPER, WARP_LEVEL

# Other sums feed no difference of large numbers, so they may be longer.
_CHUNK = 4 * ANCHORED_CHUNK
_LEAST_SCALE = 2.0**-60  # a bias is divided by the scale, and must stay within fp32
# The decoding sweep takes a forward with up to so many queries in a mean sequence, and from so many keys.
_FEW_QUERIES, _MANY_KEYS = 4, 256


@contextlib.contextmanager
def tally_verdicts(device: torch.device | str) -> Iterator[Tensor]:
    """For tests and benchmarks: count the heads of anchored backwards, in each sequence, by their verdict."""
    tallies.append(torch.zeros(3, dtype=torch.int32, device=device))
    try:
        yield tallies[-1]
    finally:
        tallies.pop()


def unsupported(
    target: str,
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    changes: Changes | None = None,
    repeats: bool = False,
) -> list[str]:
    return attention.unsupported(target, dtype, head_dim, value_dim, changes, repeats, VALUE_DIM)


@functools.cache
def variant_of(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    mask: MaskKind,
    backward: bool = False,
    anchored: bool = False,
    changes: Changes | None = None,
) -> Variant:
    """One kernel serves padded and packed tensors."""
    dtypes, widths = (dtype_name(dtype), dtype_name(dtype)), (head_dim, value_dim)
    more = (changes or Changes()).of_pass(backward)
    return Variant("softmax", dtypes, widths, mask, backward, True, anchored=anchored, **more)


def mask_of(options: SoftmaxOptions) -> MaskKind:
    if options.scoring is not None and options.scoring.block_size[0]:
        return "blocks"
    return mask_kind(options.mask) if options.allowed is None else "boolean"


def stats_width(head_dim: int, value_dim: int, centered: bool) -> int:
    """How many words the forward saves for each query and head. The anchored backward needs more than 2."""
    return 8 + (value_dim + 63) // 64 * 16 if head_dim % 8 == 0 and not centered else 2


def _splits_groups(waves: float, features: int, extent: Extent, mask: FlatMask) -> bool:
    """Whether the five-product sweep gives each query head its own work, at the price of `GroupSums`.

    It does if whole groups would fill the GPU too few times, or would make pieces of work that are long, of
    very uneven lengths, and have many `features` of queries. Elsewhere it costs up to 20%.
    """
    batch, rows_q, rows_k = extent[:3]
    reach = rows_q // batch if mask.left < 0 else min(rows_q // batch, mask.left)
    is_uneven = mask.right >= 0 and rows_k <= 2 * rows_q
    return waves < 3 or (is_uneven and reach >= 1024 and features >= 512)


def _sums_bytes(spec: AttentionSpec, queries: int, keys: int, verdicts: int) -> int:
    """Of what `passes.softmax` lays out for a backward. Rows count once for each head."""
    leak_sums = (
        queries * (spec.dq_width + 2) * 4 + keys * (spec.dq_width + 1) * 4 * spec.anchored + verdicts * 4
    )
    parts = (
        leak_sums * (spec.anchored or spec.wide),
        queries * (ROW_STATS_BYTES + (ROW_STATS_BYTES + 16) * spec.anchored),
    )
    return sum(-(-part // 16) * 16 for part in parts)


def warp_level(arch: str) -> str:
    """Whose tiles a GPU takes for the kernels of that family."""
    return WARP_LEVEL if arch in (HOPPER, *BLACKWELL) else arch


def may_anchor(variant: Variant, arch: str) -> bool:
    """That scheme takes every slope to be 1, and sums rounded weights, which would show in an LSE.

    Nor is it exact enough for a table's gradient, in which the errors of many scores add up. Hopper's sweeps
    can correct it for a soft cap alone, and for the gradient of a dense bias or a table by distance.
    """
    if variant.bends:
        return arch == HOPPER and variant.is_capped and not variant.extras and max(variant.widths) <= 256
    corrects = arch == HOPPER and max(variant.widths) <= 128
    corrected = anchored_slots(variant.expression) if corrects else set()
    return not ({*variant.learned} - corrected or "lse" in variant.extras)


def has_every_distance(variant: Variant, tensors: Tensors, mask: FlatMask, scoring: Scoring) -> bool:
    """Whether each table that learns by distance has an element of its own for any that may be seen.

    Past a table's end keys share an element, as in a bucket. A packed sequence may have all the rows.
    """
    queries, keys = Extent.of(tensors).lengths
    low, high = 1 - queries, keys - 1
    if "cu_seqlens_q" not in tensors:
        low = low if mask.left < 0 else max(low, keys - queries - mask.left)
        high = high if mask.right < 0 else min(high, keys - queries + mask.right)

    def has_all(slot: int, axis: int, place: int) -> bool:
        ends = (index_at(parse(variant.expression), place, scoring.integers, x) for x in (low, high))
        (first, last), size = sorted(ends), tensors[f"table{slot}"].shape[axis]
        return -size <= first and last < size and high - low <= last - first < size

    indices = distance_indices(variant.expression)
    return all(has_all(slot, *indices[slot]) for slot in variant.learned if slot in indices)


def may_decode(variant: Variant) -> bool:
    return variant.mask == "band" and not variant.backward and "dropout" not in variant.extras


def prepare(
    device: Device,
    variant: Variant,
    tensors: Tensors,
    options: SoftmaxOptions,
    most_decoded: int = 0,
    splits: bool = True,
) -> Launch:
    """`variant` is made anchored here, which both passes decide alike, or made to decode."""
    extent, mask = Extent.of(tensors), options.mask
    stats = None if variant.tabled else tensors.get("stats")  # which a backward will read
    if not extent.batch * extent.rows_q * (variant.page_size or extent.rows_k):
        return attention.zeros(variant)
    can_anchor = stats is not None and stats.shape[-1] > 2 and not options.centered
    if (
        can_anchor
        and may_anchor(variant, device.arch)
        and extent.is_long(min(extent.rows_q, extent.rows_k), mask)
    ):
        variant = dataclasses.replace(variant, anchored=True)
    is_few = extent.rows_q <= _FEW_QUERIES * extent.batch and extent.rows_k >= _MANY_KEYS * extent.batch
    if is_few and stats is None and not variant.tabled and may_decode(variant):
        variant = dataclasses.replace(variant, decodes=True)
    device = device._replace(arch=warp_level(device.arch)) if variant.decodes else device
    spec, scale = make_spec(variant, device.arch), options.scale_for(variant.head_dim)
    sign, long = sign_of(scale), extent.takes_long(spec, mask)
    scale = abs(scale) if sign else 1.0
    if scale < _LEAST_SCALE and variant.modifies:
        raise ValueError(
            f"with modified scores, the kernels need a scale of 0 or at least 2 ** -60, got {scale}"
        )
    factors = scale * math.log2(math.e), scale
    choices = Choices(
        factors, long, (_CHUNK if stats is None else ANCHORED_CHUNK, _CHUNK), most_decoded=most_decoded
    )
    if spec.backward:
        choices = _with_sums(choices, spec, device, extent, mask)
    elif stats is None and splits:
        choices = choices._replace(sums_bytes=extent.split_bytes(spec, long, device))
    if sign > 0 and not (spec.backward and variant.value_dim % 4):
        return attention.prepare(
            spec, device, tensors, extent, mask, choices, options.scoring, options.allowed
        )

    # `q` takes the scale's sign, and the deltas are found from four features at once.
    def changed(tensors: Tensors) -> Tensors:
        padded = {name: readable_in_eights(tensors[name]) for name in ("dout", "out") if spec.backward}
        return tensors | padded | ({"q": tensors["q"].detach() * sign} if sign < 1 else {})

    launch = attention.prepare(
        spec, device, changed(tensors), extent, mask, choices, options.scoring, options.allowed
    )

    def changing(tensors: Tensors) -> None:
        launch(changed(tensors))
        if spec.backward and sign < 1:
            tensors["dq"].mul_(sign)

    return changing


def _with_sums(
    choices: Choices, spec: AttentionSpec, device: Device, extent: Extent, mask: FlatMask
) -> Choices:
    queries, keys = extent.rows_q * extent.heads, extent.rows_k * extent.key_heads
    members, sweep = extent.heads // extent.key_heads, spec.sweeps[0]
    sums_bytes = _sums_bytes(spec, queries, keys, extent.batch * (extent.heads + 1))
    if sweep.adds_dq and sweep.family == "sm90" and members > 1:
        if _splits_groups(keys / (sweep.tile_rows * device.sm_count), members * spec.head_dim, extent, mask):
            members, sums_bytes = 1, sums_bytes + keys * (spec.head_dim + spec.value_dim) * 4
    gains_bytes = (queries + keys) * 4 * (spec.dtypes[0] == "float16")
    return choices._replace(sums_bytes=sums_bytes, gains_bytes=gains_bytes, members=members)
