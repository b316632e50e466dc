"""What the compiler makes of the softmax kernels for Hopper."""

import pytest
import torch

import sass
from attention_specs import HEAD_SIZES, softmax_spec
from exhaustive import ALL
from keen_attn.cli import scores
from keen_attn.runtime.compile import missing_toolchain

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

BF16, FP16 = torch.bfloat16, torch.float16

# The commonest head sizes, and a mask where registers are scarce.
PASSES = [(BF16, dim, dim, "band") for dim in HEAD_SIZES[1:]]
PASSES += [(BF16, 128, 128, "boolean")]
ANCHORED = [(BF16, *dims, "band") for dims in [(64, 64), (128, 128), (192, 128), (256, 256)]]

if ALL:  # each unequal pair takes another path through the tuning
    sizes = [(32, 32), (32, 64), (64, 128)]
    PASSES += [(BF16, *dims, "band") for dims in [*sizes, (128, 32), (64, 256), (192, 192)]]
    PASSES += [(BF16, dim, dim, "boolean") for dim in (64, 256)]
    PASSES += [(FP16, dim, dim, "intervals") for dim in (64, 128, 256)]
    ANCHORED += [(BF16, *dims, "band") for dims in [*sizes, (80, 80), (128, 64), (32, 256)]]
    ANCHORED += [(BF16, dim, dim, mask) for dim in (64, 128) for mask in ("boolean", "targets")]
    ANCHORED += [(FP16, dim, dim, "intervals") for dim in (64, 96, 128)]

SPECS = [
    softmax_spec(*description, backward, anchored)
    for anchored, descriptions in ((False, PASSES), (True, ANCHORED))
    for description in descriptions
    for backward in (False, True)
]
SPECS += [softmax_spec(BF16, 128, 128, "band", changes=scores.parse("softcap"))]
if ALL:
    SPECS += [softmax_spec(BF16, 64, 64, "band", True, True, changes=scores.parse("sink"))]


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_kernels_are_sound(spec):
    kernels = sass.kernels(spec, "sm_90a")
    assert sum("GMMA" in kernel.sass for kernel in kernels) == len(spec.all_sweeps)
    for kernel in kernels:
        # The one sweep at 192 / 128 has no registers for six addresses, which it reads in each step.
        sass.assert_sound(kernel, reloads=6 * (spec.sweeps[0].gradient_parts > 1))
