"""What the compiler makes of HSTU and softmax attention in the warp-level family."""

import itertools

import pytest
import torch

import sass
from attention_specs import HEAD_SIZES, hstu_spec, softmax_spec
from keen_attn.runtime.compile import missing_toolchain
from keen_attn.runtime.targets import BLACKWELL, HOPPER, LIMITS

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

BF16, FP16 = torch.bfloat16, torch.float16

# Every shape of a warp's work, with each mask and each target. The first six are also simulated.
PASSES = [
    ("sm_120a", hstu_spec, BF16, (128, 128), "targets"),
    ("sm_80", hstu_spec, FP16, (64, 64), "intervals"),
    ("sm_120a", softmax_spec, BF16, (128, 128), "band"),
    ("sm_86", softmax_spec, BF16, (256, 256), "boolean"),
    ("sm_120a", softmax_spec, BF16, (512, 512), "band"),
    ("sm_89", hstu_spec, BF16, (256, 256), "band"),
    ("sm_121a", softmax_spec, FP16, (64, 64), "intervals"),
    ("sm_107a", softmax_spec, BF16, (256, 128), "band"),
]
SPECS = [
    (make_spec(dtype, *dims, mask, backward, arch=target), target)
    for target, make_spec, dtype, dims, mask in PASSES
    for backward in (False, True)
]
SPECS += [
    (softmax_spec(BF16, dim, dim, mask, backward, True, arch=target), target)
    for target, dim, mask in [
        ("sm_120a", 128, "band"),
        ("sm_80", 64, "band"),
        ("sm_86", 256, "band"),
    ]
    for backward in (False, True)
]
SPECS += [(hstu_spec(BF16, 128, 128, "targets", False, 16, True, arch="sm_120a"), "sm_120a")]


@pytest.mark.parametrize(("spec", "target"), SPECS, ids=str)
def test_kernels_are_sound(spec, target):
    kernels = sass.warp_level_kernels(spec, target)
    assert sum("LDSM" in kernel.sass for kernel in kernels) == len(spec.all_sweeps)


def test_the_narrow_five_product_sweep_spills_little():
    """With 99 KiB of shared memory, every tile that does not spill is slower."""
    kernels = sass.kernels(softmax_spec(BF16, 64, 64, "band", True, True, arch="sm_120a"), "sm_120a")
    assert sum(len(kernel.spills_in_main_loops) for kernel in kernels) <= 20


@pytest.mark.parametrize("arch", [arch for arch in LIMITS if arch not in (HOPPER, *BLACKWELL)])
def test_every_pair_of_head_sizes_fits_and_has_the_same_scores_in_each_sweep(arch):
    for dims in itertools.product((*HEAD_SIZES, 512), repeat=2):
        for make_spec in (softmax_spec, hstu_spec)[: 1 + (max(dims) < 512)]:
            specs = [make_spec(BF16, *dims, "band", backward, arch=arch) for backward in (False, True)]
            sweeps = [sweep for spec in specs for sweep in spec.sweeps + spec.long]
            for sweep in sweeps:
                row_stats = 2 * (make_spec is softmax_spec and sweep.by_keys)
                size = sweep.layout((specs[0].head_dim, specs[0].value_dim), row_stats).end
                assert sweep.residents * (size + 1024) <= LIMITS[arch].shared_bytes + 1024
                assert sweep.residents * sweep.threads == 256
            assert make_spec is hstu_spec or len({sweep.score_parts for sweep in sweeps}) == 1
