"""What the compiler makes of dense MLA's kernels. The simulated tests check those that they run."""

import itertools

import pytest
import torch

import sass
from exhaustive import ALL
from keen_attn.kernels.launch import dense_mla
from keen_attn.runtime.compile import missing_toolchain

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

EVERY = ("sm_90a", "sm_80", "sm_89", "sm_120a"), (torch.bfloat16, torch.float16), (512, 576), (16, 64)


@pytest.mark.parametrize(
    "sizes", [*itertools.product(*EVERY)] if ALL else [("sm_89", torch.float16, 576, 64)], ids=str
)
def test_kernels_are_sound(sizes):
    kernels = sass.kernels(dense_mla.make_spec(*sizes), sizes[0])
    assert sum("HMMA" in kernel.sass or "HGMMA" in kernel.sass for kernel in kernels) == 1
    for kernel in kernels:
        sass.assert_sound(kernel)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_two_kernels_serve_any_number_of_heads(arch):
    assert len({dense_mla.make_spec(arch, torch.bfloat16, 576, heads) for heads in range(1, 200)}) == 2
