"""What the compiler makes of DSA's kernels over FP8 caches. The simulated tests check those that they run."""

import itertools

import pytest
import torch

import sass
from exhaustive import ALL
from keen_attn.kernels.launch import indexer_paged, sparse_paged
from keen_attn.runtime.compile import missing_toolchain

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

# The simulator cannot run Hopper's indexer, whose merge has clusters.
SPECS = [(indexer_paged.make_spec("sm_90a", 32, 2), "sm_90a")]
for arch in ("sm_90a", "sm_80", "sm_89", "sm_120a") if ALL else ():
    sizes = itertools.product((torch.bfloat16, torch.float16), (512, 576), (8, 16, 64))
    SPECS += [(sparse_paged.make_spec(arch, *each), arch) for each in sizes]
    SPECS += [(indexer_paged.make_spec(arch, *each), arch) for each in ((64, 1), (32, 1), (31, 2), (16, 4))]


@pytest.mark.parametrize(("spec", "target"), SPECS, ids=str)
def test_kernels_are_sound(spec, target):
    kernels = sass.kernels(spec, target)
    assert sum("HMMA" in kernel.sass or "HGMMA" in kernel.sass for kernel in kernels) == 1
    for kernel in kernels:
        sass.assert_sound(kernel)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_few_numbers_of_heads_and_of_queries_compile(arch):
    specs = {heads: sparse_paged.make_spec(arch, torch.bfloat16, 576, heads) for heads in range(1, 200)}
    assert len(set(specs.values())) == 3 and specs[8].tiling.rows == 16
    assert {indexer_paged.make_spec(arch, 32, rows).group for rows in range(1, 9)} == {1, 2}
