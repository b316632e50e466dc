"""What the compiler makes of the HSTU kernels for Hopper."""

import itertools
from dataclasses import replace

import pytest
import torch

import sass
from attention_specs import HEAD_SIZES, hstu_spec
from exhaustive import ALL
from keen_attn.kernels.specs.attention import Sweep
from keen_attn.runtime.compile import missing_toolchain

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

BF16, FP16 = torch.bfloat16, torch.float16

# Equal head sizes need the most registers, and more with these masks.
PASSES = [(BF16, dim, dim, "targets") for dim in (128, 256)]
PASSES += [(BF16, 128, 128, "band"), (FP16, 256, 256, "intervals")]

if ALL:
    PASSES += [(BF16, dim, dim, "targets") for dim in (64, 96)] + [(BF16, 192, 128, "band")]
    pairs = [(BF16, *dims, "band") for dims in itertools.product(HEAD_SIZES, repeat=2)]
    PASSES += [description for description in pairs if description not in PASSES]
    PASSES += [(FP16, dim, dim, "intervals") for dim in (64, 128)]

SPECS = [hstu_spec(*description, backward) for description in PASSES for backward in (False, True)]
SPECS += [
    hstu_spec(dtype, dim, dim, mask, False, page_size, beside)
    for dtype, dim, mask, page_size, beside in [
        (BF16, 256, "targets", 32, True),
        (BF16, 256, "band", 256, False),
        (FP16, 128, "targets", 16, True),
        (BF16, 128, "intervals", 64, False),
        (BF16, 64, "band", 16, False),
        (FP16, 32, "targets", 128, False),
    ]
]


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_kernels_are_sound(spec):
    kernels = sass.kernels(spec, "sm_90a")
    assert sum("GMMA" in kernel.sass for kernel in kernels) == len(spec.sweeps + spec.long)
    for kernel in kernels:
        sass.assert_sound(kernel)


@pytest.mark.parametrize(
    ("fault", "dim", "sweep"),
    [
        ("overwritten_operands", 64, Sweep(("dq",), 2, 64, (4, 4), held=(64, 64))),
        ("serialises_products", 256, Sweep(("out",), 2, 128, (2, 2), held=(256, 0))),
    ],
)
def test_the_checks_notice_a_bad_tuning(fault, dim, sweep):
    kernels = sass.kernels(
        replace(hstu_spec(BF16, dim, dim, "band", sweep.differentiates), sweeps=(sweep,), long=()), "sm_90a"
    )
    assert any(getattr(kernel, fault) for kernel in kernels)
