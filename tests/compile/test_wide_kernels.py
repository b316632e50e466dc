"""What the compiler makes of the kernels for wide heads, sparse MLA and the indexer's loss on Hopper."""

import pytest
import torch

import sass
from attention_specs import softmax_spec
from exhaustive import ALL
from keen_attn.kernels.launch import indexer_loss, softmax, sparse
from keen_attn.kernels.specs.wide import DivergenceSpec
from keen_attn.runtime.compile import missing_toolchain

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

BF16, FP16 = torch.bfloat16, torch.float16

# Each with how many of its kernels use the tensor cores. Intervals need the most registers of any mask.
SPECS = {
    softmax_spec(BF16, 512, 512, "band"): 1,
    softmax_spec(BF16, 512, 512, "band", anchored=True): 1,
    softmax_spec(BF16, 512, 512, "intervals", backward=True, anchored=True): 6,
    sparse.make_spec(BF16, 576): 1,
    sparse.make_spec(BF16, 576, saves=True): 1,
    sparse.make_spec(BF16, 576, backward=True): 1,
    sparse.make_spec(FP16, 576, backward=True): 1,
    sparse.make_spec(FP16, 512, backward=True, exact=True): 1,
    indexer_loss.head_sums_spec(BF16, 576): 1,
    indexer_loss.head_sums_spec(FP16, 128): 1,
    DivergenceSpec(): 0,
    indexer_loss.gradients_spec(BF16, exact=False): 1,
}
if ALL:
    SPECS[softmax_spec(FP16, 512, 512, "intervals", backward=True)] = 4


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_kernels_are_sound(spec):
    kernels = sass.kernels(spec, "sm_90a")
    assert sum("GMMA" in kernel.sass for kernel in kernels) == SPECS[spec]
    for kernel in kernels:
        sass.assert_sound(kernel)


def test_all_wide_head_sizes_share_their_kernels():
    sizes = [(257, 257), (320, 64), (8, 400), (512, 512)]
    assert len({softmax_spec(BF16, *dims, "band") for dims in sizes}) == 1
    assert softmax.unsupported("sm_90a", BF16, 513, 64) and not softmax.unsupported("sm_90a", BF16, 512, 512)
