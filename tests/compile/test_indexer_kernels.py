"""What the compiler makes of the indexer's kernels for Hopper."""

import pytest

import sass
from keen_attn.kernels.specs.indexer import IndexerSpec
from keen_attn.runtime.compile import missing_toolchain

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

# The full widths of a product, with and without scales, and head counts that leave columns unused.
SPECS = [IndexerSpec("bfloat16", heads) for heads in (1, 16, 21, 32, 64)]
SPECS += [IndexerSpec("float8_e4m3fn", heads, scaled=True) for heads in (16, 32, 64)]
SPECS += [IndexerSpec("float16", 47)]


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_kernels_are_sound(spec):
    kernels = sass.kernels(spec, "sm_90a")
    assert sum("GMMA" in kernel.sass for kernel in kernels) == 1
    for kernel in kernels:
        sass.assert_sound(kernel)
