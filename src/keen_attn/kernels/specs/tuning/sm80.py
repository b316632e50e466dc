"""Which sweeps make up each pass in the warp-level family, and their tiles.

An SM gets eight warps with 255 registers each. A band of rows loads one matrix for every two products, which
is all that shared memory can give an A100, so a warp has two bands where they do not spill. The percentages
compare a choice with the next best, on an H200 with sm_120's limits. No other GPU has been timed.
"""

from dataclasses import replace

from keen_attn.kernels.specs.attention import AttentionSpec, Output, padded_size
from keen_attn.kernels.specs.sm80 import WarpSweep
from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime.targets import Limits

Sweeps = tuple[WarpSweep, ...]
Widths = tuple[int, int]

_TWO: tuple[tuple[Output, ...], ...] = ("dq",), ("dk", "dv")
_ALL: tuple[Output, ...] = "dq", "dk", "dv"
_ANCHORED = (64, 64), (128, 128), (256, 256)  # the sizes at which softmax has its five-product backward
_WARPS = 8
_SLICE = 128  # the most features of which a warp can hold two accumulators


def attention(variant: Variant, limits: Limits) -> AttentionSpec:
    """The narrower size is padded further, so that a crew can share it out."""
    least = {256: 64, 512: 512}.get(padded_size(max(variant.widths)), 0)
    sizes = max(padded_size(variant.head_dim), least), max(padded_size(variant.value_dim), least)
    sweeps = (backward if variant.backward else forward)(
        limits, sizes, variant.softmax, _pairs_up(sizes) and not variant.bends
    )
    anchored = variant.anchored and sizes in _ANCHORED
    if anchored and variant.backward:
        return AttentionSpec.tuned(
            variant, _fused_backward(limits, sizes, 2, _pairs_up(sizes)), redo=sweeps[0], widths=sizes
        )
    return AttentionSpec.tuned(variant, *sweeps, widths=sizes, anchored=anchored)


def _fitted(limits: Limits, sizes: Widths, row_stats_count: int, sweep: WarpSweep) -> WarpSweep:
    """`sweep`, with as many of its columns and stages as leave room for all the warps of an SM."""
    residents, lean = _WARPS * 32 // sweep.threads, (2, 1) if sweep.differentiates else (1, 1)
    for columns in (sweep.tile_columns, sweep.tile_columns // 2):
        for stages in (sweep.column_stages, lean):
            choice = replace(sweep, tile_columns=columns, column_stages=stages, residents=residents)
            if limits.residents(sweep.threads, 255, choice.layout(sizes, row_stats_count).end) >= residents:
                return choice
    raise AssertionError(f"{sweep} does not fit in {limits}")


def _pairs_up(sizes: Widths) -> bool:
    return sizes in ((128, 128), (256, 256))


def _paired(outputs: tuple[Output, ...], width: int) -> WarpSweep:
    """For two accumulators: 13% faster at 128 features, and about 30% at 256. More held would spill."""
    bands, held = (2, 64) if width == 128 else (1, 192)
    return WarpSweep(outputs, _WARPS // 2, bands, 32, (2, 2), (held, held), paired=True)


def forward(limits: Limits, sizes: Widths, softmax: bool, pairs: bool) -> tuple[Sweeps, Sweeps]:
    """The sweeps, and any that replace them on long sequences."""
    width, long = max(sizes), []
    if width <= 64:
        sweep = WarpSweep(("out",), 4, 2, 64, (2, 2), (sizes[0], 0))
    elif width <= _SLICE:
        sweep = WarpSweep(("out",), 4, 2, 32, (2, 2))
        if not softmax:  # 13% faster, but softmax would spill
            long.append(WarpSweep(("out",), 8, 2, 64, (1, 1)))
    elif pairs:
        sweep = WarpSweep(("out",), 8, 1, 64, (1, 1), (128, 0))
    else:
        # Softmax needs the very scores that its backward will find, and so the same slices.
        size, slices = width // 256, 2 if softmax else 1
        sweep = WarpSweep(("out",), _WARPS // size, 1, 32, (2, 2), (min(sizes[0], 192), 0), size, slices)
    return (_fitted(limits, sizes, 0, sweep),), tuple(_fitted(limits, sizes, 0, x) for x in long)


def _gradients(outputs: tuple[Output, ...], sizes: Widths, held: Widths) -> WarpSweep:
    """One band for each warp. `held` is the most that a warp holds of each row operand."""
    size = max(max(sizes) // _SLICE, 1)
    held = min(held[0], sizes[0] // size), min(held[1], sizes[1] // size)
    return WarpSweep(outputs, _WARPS // size, 1, 32, (2, 2), held, size)


def backward(limits: Limits, sizes: Widths, softmax: bool, pairs: bool) -> tuple[Sweeps, Sweeps]:
    """Sweeps with no atomics, and any that replace them on long sequences.

    The one by queries comes first, as softmax needs.
    """
    if max(sizes) <= 64:
        by_queries, by_keys = (WarpSweep(x, 4, 1, 64, (2, 2), sizes) for x in _TWO)
    elif pairs:
        by_queries, by_keys = (_paired(x, sizes[0]) for x in _TWO)
    elif max(sizes) == 512:  # held rows and fewer columns make room for a second stage, which is 8% faster
        by_queries, by_keys = (replace(_gradients(x, sizes, (64, _SLICE)), tile_columns=16) for x in _TWO)
    else:
        # Beside two accumulators and 32 columns, more than 64 features spill. Crews get fewer columns.
        held = 0, 64 if max(sizes) == _SLICE else _SLICE
        by_queries, by_keys = (_gradients(x, sizes, held) for x in _TWO)
        if max(sizes) == _SLICE:  # without the barrier of a single stage, sm_120 spills sums
            by_queries = replace(by_queries, column_stages=(2, 1))
    if not softmax and max(sizes) > 64:  # which has one accumulator there
        by_queries = _gradients(_TWO[0], sizes, (_SLICE, _SLICE))
    sweeps = _fitted(limits, sizes, 0, by_queries), _fitted(limits, sizes, 2 * softmax, by_keys)
    return sweeps, () if softmax else _fused_backward(limits, sizes, 0, pairs)


def _fused_backward(limits: Limits, sizes: Widths, row_stats_count: int, pairs: bool) -> Sweeps:
    """Five products in place of seven or eight. Each warp needs at least 16 by 16 of a step's `dq`."""
    if sizes[0] != max(sizes) or sizes[0] < 64:
        return ()
    if sizes[0] == 64:  # with two bands, 18% faster
        # Holding values saves shared memory. Softmax then spills a little, which is still 8% faster.
        held = 0 if row_stats_count and limits.shared_bytes > 2**17 else 32
        sweep = WarpSweep(_ALL, 4, 2, 32, (2, 2), (0, held))
    else:
        sweep = _paired(_ALL, sizes[0]) if pairs else _gradients(_ALL, sizes, (0, _SLICE))
    return (_fitted(limits, sizes, row_stats_count, replace(sweep, vector_adds=limits.vector_adds)),)
