"""Which sweeps make up each pass on datacenter Blackwell. They follow from counting, and none has been timed.

Tensor memory holds two buffers of scores and the sums in 512 columns, and as much of the rows as then fits.
Shared memory holds the rows, and two or more stages of every column operand that is still needed when the
scores after the next are started.
"""

from dataclasses import replace

from keen_attn.kernels.specs.attention import AttentionSpec, Output, padded_size
from keen_attn.kernels.specs.sm100 import BlackwellSweep
from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime.targets import Limits

Sweeps = tuple[BlackwellSweep, ...]
Widths = tuple[int, int]


def attention(variant: Variant, limits: Limits) -> AttentionSpec:
    least = 512 if max(variant.widths) > 256 else 64  # every tile has the swizzle of 128 bytes
    sizes = max(padded_size(variant.head_dim), least), max(padded_size(variant.value_dim), least)
    sweeps = backward(sizes, variant.softmax) if variant.backward else ((_values("out", max(sizes)),), ())
    return AttentionSpec.tuned(variant, *sweeps, widths=sizes, anchored=False)


def _values(output: Output, width: int) -> BlackwellSweep:
    if width <= 64:
        return BlackwellSweep((output,), 256, 128, (4, 4), (2, 1))
    if width <= 128:  # with only 128 rows, L2 could not feed the tensor cores
        return BlackwellSweep((output,), 256, 128, (3, 2))
    if width <= 256:
        return BlackwellSweep((output,), 128, 64, (3, 2))
    return BlackwellSweep((output,), 128, 32, (2, 2), slices=2)


def backward(sizes: Widths, softmax: bool) -> tuple[Sweeps, Sweeps]:
    """The sweeps, and any that replace them on long sequences. None has atomics."""
    width = max(sizes)
    if width <= 128:
        by_queries = by_keys = BlackwellSweep(("dq",), 128, 64, (4, 4), (2, 2) if width <= 64 else (1, 1))
    elif width <= 256:
        # Products of 64 rows run at half speed, but leave room for both accumulators. With only two stages
        # of an operand that is summed, every step would wait for its copy.
        by_queries, by_keys = BlackwellSweep(("dq",), 64, 64, (3, 2)), BlackwellSweep(("dq",), 64, 32, (4, 4))
    else:
        sweep = BlackwellSweep(("dq",), 64, 32, (2, 1), slices=2)
        long = replace(sweep, sums_mean=True), _values("dv", width), replace(sweep, outputs=("dk",))
        # Each slice finds the scores again. Short inputs have SMs to spare for that.
        return tuple(replace(x, slices=4) for x in long), long
    return (replace(by_queries, sums_mean=softmax), replace(by_keys, outputs=("dk", "dv"))), ()
