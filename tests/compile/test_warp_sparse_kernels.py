"""What the compiler makes of sparse MLA and the indexer's loss in the warp-level family."""

import pytest
import torch

import sass
from keen_attn.cli.catalog import KERNELS, Sizes
from keen_attn.kernels.launch import indexer_loss, sparse
from keen_attn.runtime.compile import missing_toolchain
from keen_attn.runtime.targets import HOPPER, LIMITS

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

BF16, FP16 = torch.bfloat16, torch.float16


def specs_of(arch):
    return [spec for name in ("sparse-mla", "indexer-loss") for spec in KERNELS[name].specs(arch, Sizes())]


# The simulated tests run all but the last, which is the shortest of registers.
SAMPLE = [
    *((spec, "sm_120a") for spec in specs_of("sm_120a")),
    *((sparse.make_spec(FP16, 512, backward, arch="sm_80"), "sm_80") for backward in (False, True)),
    (sparse.make_spec(BF16, 576, arch="sm_89"), "sm_89"),
]


@pytest.mark.parametrize(("spec", "target"), SAMPLE, ids=str)
def test_kernels_are_sound(spec, target):
    for kernel in sass.warp_level_kernels(spec, target):
        assert not kernel.spills_in_mma_loops, kernel


def test_equal_choices_are_one_spec():
    assert specs_of("sm_86") == specs_of("sm_89") and specs_of("sm_120a") == specs_of("sm_121a")
    assert len({sparse.make_spec(BF16, 576, arch=arch) for arch in LIMITS if arch != HOPPER}) == 1
    assert len({indexer_loss.gradients_spec(BF16, True, arch=arch) for arch in LIMITS if arch != HOPPER}) == 1


@pytest.mark.parametrize("arch", LIMITS)
def test_vector_additions_are_used_where_they_exist(arch):
    for spec in (
        sparse.make_spec(BF16, 576, True, arch=arch),
        indexer_loss.gradients_spec(BF16, False, arch=arch),
    ):
        assert spec.vector_adds == LIMITS[arch].vector_adds
