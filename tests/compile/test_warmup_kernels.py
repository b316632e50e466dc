"""What the compiler makes of the warm-up loss. The simulated tests check a whole set for each family."""

import pytest
import torch

import sass
from exhaustive import ALL
from keen_attn.kernels.launch.warmup_loss import MOST_HEAD_DIM, make_spec
from keen_attn.runtime.compile import missing_toolchain
from keen_attn.runtime.targets import HOPPER, LIMITS

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

JOBS, SIZES = ("norms", "scores", "targets", "dq", "dk"), range(64, MOST_HEAD_DIM + 1, 64)


def specs(arch):
    """The sample has those that are shortest of registers."""
    sizes = [(job, size) for job in JOBS for size in SIZES] if ALL else [("targets", 256), ("dk", 256)]
    return list(dict.fromkeys(make_spec(job, torch.float16, size, arch=arch) for job, size in sizes))


@pytest.mark.parametrize("spec", specs(HOPPER), ids=str)
def test_hoppers_kernels_are_sound(spec):
    (kernel,) = sass.kernels(spec, HOPPER)
    sass.assert_sound(kernel)
    assert "GMMA" in kernel.sass and not kernel.stack_bytes


@pytest.mark.parametrize("spec", specs("sm_86"), ids=str)
def test_warp_level_kernels_are_sound(spec):
    (kernel,) = sass.warp_level_kernels(spec, "sm_86")
    assert not kernel.spills_in_mma_loops


def test_head_sizes_share_their_kernels():
    assert len({make_spec(job, torch.bfloat16, size) for job in JOBS for size in (129, 160, 192)}) == len(
        JOBS
    )
    assert len({make_spec("dq", torch.bfloat16, size, arch=arch) for size in SIZES for arch in LIMITS}) == 2
