"""Which sweeps make up each HSTU pass on Hopper, and their tiles. Head sizes here are the padded ones.

The percentages compare a choice with its nearest alternative on an H200, on the shapes in `benchmarks/`.
"""

import functools
from dataclasses import replace

from keen_attn.kernels.specs.attention import AttentionSpec, Output, Sweep, padded_size
from keen_attn.kernels.specs.variant import MaskKind, Variant
from keen_attn.runtime.targets import Limits

Sweeps = tuple[Sweep, ...]


def padded(head_dim: int, value_dim: int) -> tuple[int, int]:
    """Powers of two, but for the sizes of real models that those would waste most on."""
    widths = padded_size(head_dim), padded_size(value_dim)
    finer = (80, 80), (96, 96), (192, 128), (192, 192)
    fits = (x for x in finer if head_dim <= x[0] <= widths[0] and value_dim <= x[1] <= widths[1])
    return next(fits, widths)


def attention(variant: Variant, limits: Limits) -> AttentionSpec:
    widths = padded(*variant.widths)
    sweeps: tuple[Sweeps, Sweeps]
    if variant.backward:
        sweeps = backward(*widths), fused_backward(*widths, mask_for(variant))
    else:
        sweeps = (
            ((value_sweep("out", *widths),), ()) if variant.page_size else forward(*widths, mask_for(variant))
        )
    return AttentionSpec.tuned(variant, *(lightened(x, variant) for x in sweeps), widths=widths)


def mask_for(variant: Variant) -> MaskKind:
    """The choices for intervals leave the most registers."""
    return "intervals" if variant.adds_work else variant.mask


def lightened(sweeps: Sweeps, variant: Variant) -> Sweeps:
    """With registers for an expression or dropout. Other choices that were timed gained at most 2%."""
    if not variant.adds_work:
        return sweeps

    def lighten(sweep: Sweep) -> Sweep:
        sweep = replace(sweep, plain_loop=False, held=(0, 0))
        if sweep.residents == 1 and sweep.warpgroups < 3:
            sweep = replace(sweep, producer_registers=24)
        if sweep.differentiates and variant.bends:
            return replace(sweep, overlap=0)
        sweep = replace(sweep, head_by_head=variant.shares_bias)
        stages_bias = variant.has_narrow_bias and not (variant.bends or variant.page_size)
        return with_bias(sweep, max(variant.widths)) if stages_bias else sweep

    return tuple(map(lighten, sweeps))


def with_bias(sweep: Sweep, width: int) -> Sweep:
    """With room in shared memory for tiles of a dense bias, if that can be found."""
    if width > 128:
        return sweep
    sweep = replace(sweep, finds_deltas=False)
    if sweep.adds_dq:
        return replace(sweep, exchange_stages=1, bias_stages=1)
    if sweep.residents == 2:
        return replace(sweep, column_stages=(3, 3), bias_stages=2)
    if sweep.residents == 3:
        return replace(sweep, column_stages=(sweep.column_stages[0], 2), bias_stages=1)
    if width <= 64:
        return replace(sweep, bias_stages=2 if sweep.warpgroups < 3 else 1)
    stages = (3, 2) if sweep.tile_columns == 128 or sweep.row_stages == (2, 2) else sweep.column_stages
    return replace(sweep, column_stages=stages, bias_stages=1)


def value_sweep(output: Output, head_dim: int, value_dim: int) -> Sweep:
    sweep = functools.partial(Sweep, (output,), 2, take_turns=True, overlap=64, looks_ahead=True)
    if max(head_dim, value_dim) <= 64:
        return sweep(128, (4, 4), (2, 1), held=(head_dim, 0), take_turns=False)
    if max(head_dim, value_dim) <= 128:
        return sweep(128, (3, 3), held=(head_dim, 0))
    if head_dim == 192:
        return sweep(128 if value_dim == 128 else 96, (2, 2), held=(128, 0))
    return sweep(80, (2, 2), overlap=80)  # the most columns that fit in shared memory twice, beside the rows


def middling_sweep(output: Output, value_dim: int) -> Sweep:
    """For one gradient of 192 features."""
    stages = (3, 3) if value_dim == 128 else (3, 2)
    return Sweep((output,), 2, 64, stages, held=(0, 128), take_turns=True, overlap=32, looks_ahead=True)


def forward(head_dim: int, value_dim: int, mask: MaskKind) -> tuple[Sweeps, Sweeps]:
    """The sweeps, and any that replace them on long sequences."""
    wide = value_sweep("out", head_dim, value_dim)
    if max(head_dim, value_dim) > 64:
        return (wide,), ()
    if mask != "intervals":  # which needs more registers than three warpgroups have
        # A third hides more of the arithmetic: 4% faster for HSTU, and 10% for softmax.
        wide = replace(wide, warpgroups=3, take_turns=True, held=(0, 0), overlap=0, producer_registers=32)
    # Small tiles waste less on ragged edges, and three blocks on an SM hide each other's starts.
    # That is 12% faster up to length 256, and 10% slower at 2,048.
    small = Sweep(("out",), 1, 64, (3, 3), (2, 1), held=(head_dim, 0), residents=3, producer_registers=32)
    return (small,), (wide,)


def backward(head_dim: int, value_dim: int) -> Sweeps:
    """Sweeps with no atomics, which give the same bits on each run."""
    if head_dim == 192:
        dv = value_sweep("dv", head_dim, value_dim)
        return dv, middling_sweep("dk", value_dim), middling_sweep("dq", value_dim)
    if max(head_dim, value_dim) > 128:
        # The registers hold one accumulator of this width. Holding 48 features in the rest gains 9%.
        held = (48, 0) if head_dim == 256 else (0, 0)
        return (
            value_sweep("dv", head_dim, value_dim),
            Sweep(("dk",), 2, 64, (2, 1), held=held, take_turns=True, overlap=64),
            Sweep(("dq",), 2, 64, (2, 1), held=held, take_turns=True, overlap=64),
        )
    if max(head_dim, value_dim) <= 64:
        # Against two warpgroups in a block, 18% faster up to length 256, and 4% at 2,048.
        return (
            Sweep(("dk", "dv"), 1, 64, (4, 4), (2, 2), looks_ahead=True, residents=2),
            Sweep(("dq",), 1, 64, (2, 2), (2, 2), residents=3, producer_registers=32),
        )
    held = (128, 128) if head_dim == value_dim == 128 else (0, 0)
    return (
        Sweep(("dk", "dv"), 2, 64, (3, 3), (2, 2), take_turns=True, overlap=32, looks_ahead=True),
        Sweep(("dq",), 2, 64, (4, 4), held=held, take_turns=True, overlap=64, looks_ahead=True),
    )


def fused_backward(head_dim: int, value_dim: int, mask: MaskKind) -> Sweeps:
    """Five products in place of seven. On long sequences that pays for clearing and rounding an fp32 `dq`."""
    fused = functools.partial(Sweep, ("dq", "dk", "dv"), 2, take_turns=True, plain_loop=mask != "intervals")
    if max(head_dim, value_dim) <= 64:
        # Intervals need the producers' registers, whose spills then cost 3%.
        return (fused(128, (2, 2), (2, 2), producer_registers=24 if mask == "intervals" else 40),)
    if head_dim <= 64 or max(head_dim, value_dim) > 128:
        return ()
    # A third stage of queries is 3% faster than a second of keys. Held values gain 2%, or 4% at 96.
    if (head_dim, value_dim) == (128, 128) and mask != "intervals":
        return (fused(64, (3, 2), (1, 1), held=(0, 32)),)
    return (fused(64, (3, 2), (1, 1), held=(0, value_dim * (head_dim < 128)), overlap=32),)
