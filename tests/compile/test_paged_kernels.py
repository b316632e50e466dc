"""What the compiler makes of Hopper's forward over an e4m3 cache. The simulated tests check two more."""

import pytest
import torch

import sass
from exhaustive import ALL
from keen_attn.kernels.launch import paged
from keen_attn.kernels.launch.attention import make_spec
from keen_attn.kernels.specs.scoring import Changes
from keen_attn.runtime.compile import missing_toolchain

SIZES = [(torch.bfloat16, (128, 128))]
if ALL:
    SIZES += [(torch.bfloat16, (size, size)) for size in (64, 80, 192, 256)]
    SIZES += [(torch.float16, (size, size)) for size in (96, 128)]


def prefill(arch, dtype, widths, page_size):
    changes = Changes(extras=("scales",))
    return paged.variants_of(arch, dtype, torch.float8_e4m3fn, widths, page_size, changes)[1]


@pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))
@pytest.mark.parametrize(("dtype", "widths"), SIZES, ids=str)
def test_kernels_are_sound(dtype, widths):
    for kernel in sass.kernels(make_spec(prefill("sm_90a", dtype, widths, 16), "sm_90a"), "sm_90a"):
        sass.assert_sound(kernel)


@pytest.mark.parametrize(
    ("arch", "size", "page_size"),
    [("sm_90a", 128, 8), ("sm_90a", 512, 16), ("sm_80", 128, 16), ("sm_100a", 128, 16)],
)
def test_other_prompts_are_left_to_the_decoding_kernel(arch, size, page_size):
    assert prefill(arch, torch.bfloat16, (size, size), page_size) is None
