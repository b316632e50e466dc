"""Which sweeps make up each softmax pass on Hopper, where they differ from HSTU's in `tuning`.

The percentages compare a choice with HSTU's on an H200, at length 4,096 with no mask.
"""

import functools
from dataclasses import replace

from keen_attn.kernels.specs.attention import AttentionSpec, Output, Sweep
from keen_attn.kernels.specs.tuning import sm90 as tuning
from keen_attn.kernels.specs.tuning.sm90 import Sweeps
from keen_attn.kernels.specs.tuning.sm90_wide import dense_redo, dense_sweeps
from keen_attn.kernels.specs.variant import MaskKind, Variant
from keen_attn.kernels.specs.wide import VALUE_DIM
from keen_attn.runtime.targets import Limits

_TWO: tuple[tuple[Output, ...], ...] = ("dq",), ("dk", "dv")
_WIDE_DV = Sweep(("dv",), 2, 64, (2, 2), take_turns=True, overlap=64, looks_ahead=True)
_WIDE_DK = Sweep(("dk",), 2, 64, (2, 1), take_turns=True, overlap=64)


def attention(variant: Variant, limits: Limits) -> AttentionSpec:
    widths, tuned = tuning.padded(*variant.widths), functools.partial(AttentionSpec.tuned, variant)
    checks = variant.anchored and variant.backward
    if max(widths) == VALUE_DIM:
        sweeps = dense_sweeps(variant.backward, variant.anchored)
        return tuned(sweeps, redo=dense_redo() * checks, widths=(VALUE_DIM, VALUE_DIM))
    mask = tuning.mask_for(variant)
    if checks:
        sweeps = anchored_backward(*widths, mask)
        if widths == (64, 64) and variant.dtypes[0] == "bfloat16" and not variant.adds_work:
            # 5% faster. Wider heads gain nothing, and fp16 would spill.
            sweeps = (replace(sweeps[0], reads_ahead=True),)
        choices = sweeps, (), redo(*widths)
        return tuned(*(tuning.lightened(x, variant) for x in choices), widths=widths)
    if variant.only_adds_bias and variant.mask == "band" and max(widths) <= 64 and not variant.page_size:
        mask = variant.mask  # a third warpgroup makes its forward 8% faster
    sweeps, long = (centered_backward(*widths), ()) if variant.backward else forward(*widths, mask)
    if variant.backward and max(widths) <= 128:  # shared memory has room for `out`
        sweeps = replace(sweeps[0], finds_deltas=True), *sweeps[1:]
    if variant.anchored or variant.tabled:  # which only long sequences are
        sweeps, long = long or sweeps, ()
    if max(widths) <= (64 if variant.backward else 128):  # 3% to 5% faster on long sequences
        sweeps, long = (tuple(replace(x, plain_loop=True) for x in each) for each in (sweeps, long))
    return tuned(tuning.lightened(sweeps, variant), tuning.lightened(long, variant), widths=widths)


def forward(head_dim: int, value_dim: int, mask: MaskKind) -> tuple[Sweeps, Sweeps]:
    """The sweeps, and any that replace them on long sequences."""
    (sweep,), long = tuning.forward(head_dim, value_dim, mask)
    if long:
        return (sweep,), long
    # What is weighed after the wait hides the rounding and the sums behind its exponentials: 3% faster.
    if max(head_dim, value_dim) > 192:
        held = 32 if head_dim == 256 and mask != "intervals" else 0
        return (replace(sweep, overlap=0, held=(held, 0)),), ()
    return (replace(sweep, overlap=0 if head_dim == 192 else 32),), ()


def centered_backward(head_dim: int, value_dim: int) -> Sweeps:
    """The sweeps by queries come first, and accumulate the mean key beside `dq`."""
    if max(head_dim, value_dim) > 128:
        slices = ((first, min(head_dim - first, 128)) for first in range(0, head_dim, 128))
        by_queries = (Sweep(("dq",), 2, 64, (2, 1), take_turns=True, overlap=32, features=x) for x in slices)
        return *by_queries, _WIDE_DV, _WIDE_DK
    if max(head_dim, value_dim) > 64:  # without turns, 5% faster
        return tuple(Sweep(x, 2, 64, (3, 3), (2, 1), overlap=32, looks_ahead=True) for x in _TWO)
    return tuple(Sweep(x, 1, 64, (4, 4), (2, 2), looks_ahead=True, residents=2) for x in _TWO)


def anchored_backward(head_dim: int, value_dim: int, mask: MaskKind) -> Sweeps:
    """One sweep where the registers allow. Row statistics leave no room for a second stage of rows."""
    if (head_dim, value_dim) == (192, 128) and mask != "intervals":
        (sweep,) = tuning.fused_backward(128, 128, mask)
        sweep = replace(sweep, column_stages=(2, 1), exchange_stages=1)  # for want of shared memory
        return (
            replace(
                sweep, held=(0, 0), overlap=32, plain_loop=False, gradient_parts=2, producer_registers=24
            ),
        )
    if head_dim == 192:
        columns = 128 if value_dim == 128 else 64
        by_values = replace(tuning.value_sweep("dv", head_dim, value_dim), tile_columns=columns, overlap=32)
        sweeps = tuning.middling_sweep("dq", value_dim), by_values, tuning.middling_sweep("dk", value_dim)
        return tuple(replace(x, plain_loop=True) for x in sweeps)
    fused = tuning.fused_backward(head_dim, value_dim, mask)
    if not fused:
        if max(head_dim, value_dim) > 128:
            # With an overlap, the search for anchors would make the last sweep spill.
            return replace(_WIDE_DK, outputs=("dq",)), _WIDE_DV, replace(_WIDE_DK, overlap=0)
        return centered_backward(head_dim, value_dim)
    if head_dim == 128:  # 2% faster than HSTU's choice, and 2% more with values held
        if value_dim == 128 and mask == "band":
            return (replace(fused[0], held=(0, 48), overlap=64, producer_registers=24),)
        return (replace(fused[0], held=(0, 0), overlap=64),)
    if head_dim > 64:
        return fused
    # Taking the producers' registers costs 7%. It keeps the other cases from spilling in the main loop.
    registers = 40 if head_dim == value_dim == 64 and mask in ("band", "boolean") else 24
    overlap = 32 if head_dim == value_dim else 0
    sweep = replace(fused[0], row_stages=(2, 1), plain_loop=False)
    return (replace(sweep, overlap=overlap, producer_registers=registers),)


def redo(head_dim: int, value_dim: int) -> Sweeps:
    """For the heads that fail the anchored backward's check: `dq` and `dk` again, then the mean key."""
    if max(head_dim, value_dim) > 128:
        gradients = replace(_WIDE_DK, outputs=("dq",)), _WIDE_DK
    else:
        by_queries, by_keys = centered_backward(head_dim, value_dim)
        gradients = by_queries, replace(by_keys, outputs=("dk",))
    sweeps, long = forward(head_dim, head_dim, "intervals")
    (mean_key,) = long or sweeps
    if head_dim > 128:  # where the forward's own choice would spill here
        mean_key = replace(mean_key, held=(0, 0)) if head_dim == 192 else replace(mean_key, tile_columns=64)
    return *gradients, mean_key
