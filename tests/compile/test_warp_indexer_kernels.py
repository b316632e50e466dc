"""What the compiler makes of the warp-level indexer."""

import pytest

import sass
from keen_attn.kernels.specs.indexer import WarpIndexerSpec
from keen_attn.runtime.compile import missing_toolchain

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

# Each way to share a query among lanes, and both runs of keys. The first two are also simulated.
SPECS = {
    "sm_120a": WarpIndexerSpec("bfloat16", 32),
    "sm_80": WarpIndexerSpec("float8_e4m3fn", 47, scaled=True),
    "sm_86": WarpIndexerSpec("float16", 64),
    "sm_89": WarpIndexerSpec("float8_e4m3fn", 16),
    "sm_121a": WarpIndexerSpec("bfloat16", 30),
    "sm_90a": WarpIndexerSpec("float8_e4m3fn", 32, scaled=True),
}


@pytest.mark.parametrize(("target", "spec"), SPECS.items(), ids=str)
def test_kernels_are_sound(target, spec):
    assert sum("HMMA" in kernel.sass for kernel in sass.warp_level_kernels(spec, target)) == 1
