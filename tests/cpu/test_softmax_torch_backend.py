"""What only the torch backend offers softmax attention: wide dtypes and heads, and bounded work."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import keen_attn as ka
from behaviour.softmax_precision import one_head
from hstu_problems import MASKS
from keen_attn.eager import softmax as eager
from keen_attn.masks import FlatMask
from keen_attn.options import SoftmaxOptions
from sites import CPU, matmul_precision, offsets
from softmax_oracle import BF16, CASES, errors, oracle
from softmax_problems import Packed, Padded
from watcher import Watcher, both_passes_of

FP64 = {"heads": (4, 2), "dims": (5, 3), "dtype": torch.float64}


@pytest.mark.parametrize("mask", MASKS)
def test_fp64_across_many_strips(mask):
    Packed(CPU, [300, 30, 200], [1100, 40, 200], mask, **FP64).check()


@pytest.mark.parametrize("mask", ["intervals", "boolean", "meta"])
def test_fp64_across_many_groups(mask):
    Padded(CPU, 7, 70, 700, mask, **FP64).check()


def test_fp32_with_wide_heads():
    Padded(CPU, 2, 100, dims=(512, 520), dtype=torch.float32).check()


def test_gradients_match_finite_differences():
    problem = Padded(CPU, 2, 3, 4, "boolean", heads=(2, 1), dims=(3, 2), dtype=torch.float64)
    assert torch.autograd.gradcheck(
        problem.call, [x.requires_grad_() for x in (problem.q, problem.k, problem.v)]
    )


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
@pytest.mark.parametrize("case", ["saturated_deep", "sink", "tied_same_kv", "equal_values"])
def test_wide_dtypes_keep_the_gradients_of_peaked_rows(case, dtype, limit):
    inputs = [x.to(dtype) for x in CASES[case](200, 64, BF16)]
    assert max(errors(one_head(CPU, *inputs)[1:], oracle(*inputs), dtype)) < limit


def test_a_scale_past_fp32_picks_the_top_key():
    problem = Padded(CPU, 1, 20, mask="full", dtype=torch.float32)
    top = (problem.q @ problem.k.mT).argmax(3, keepdim=True)
    assert torch.equal(problem.forward(scale=1e60), problem.v.take_along_dim(top, 2))


def both_passes(mode, x, cu=None, mask=None, allowed=None):
    options = SoftmaxOptions(cu, cu, allowed, mask or FlatMask(), scale=1.0, centered=True, backend="torch")
    return both_passes_of(eager, mode, x if x.ndim == 3 else x.transpose(1, 2), options)


@pytest.mark.parametrize(("precision", "dtype"), [("highest", torch.float32), ("medium", torch.float64)])
def test_neither_autocast_nor_a_lower_matmul_precision_rounds_the_weights(precision, dtype):
    with matmul_precision(precision), torch.autocast("cpu"):
        watcher = both_passes(Watcher(), torch.ones(1, 20, 2, 4, dtype=BF16))
    assert watcher.product_dtypes == {dtype}  # few CPUs would show it in the result


def test_no_tensor_grows_with_the_square_of_the_length():
    for n in (2048, 4096):
        allowed = (torch.arange(n) % 3 > 0).expand(1, 2, n, n)
        assert both_passes(Watcher(), torch.ones(1, n, 2, 4), allowed=allowed).largest == 2**19
    assert both_passes(Watcher(), torch.ones(1, 1024, 16, 4)).largest == 64 * 16 * 1024


def test_hidden_tiles_cost_nothing():
    def flops(**masks):
        return both_passes(
            FlopCounterMode(display=False), torch.ones(1, 2048, 1, 4), **masks
        ).get_total_flops()

    both_ends = (torch.arange(2048) + 64) % 2048 < 128
    full = flops()
    assert flops(mask=FlatMask(right=0)) < 0.6 * full
    assert flops(mask=FlatMask(left=128, right=0)) < 0.2 * full
    assert flops(allowed=both_ends.expand(1, 1, 2048, 2048)) == full / 16


def test_short_sequences_share_steps():
    cu = offsets([10, 12, 9, 11] * 500, "cpu")
    assert both_passes(Watcher(), torch.ones(21000, 1, 4), cu).calls < 2000
    assert both_passes(Watcher(), torch.ones(2000, 10, 1, 4)).calls < 2000


def test_auto_takes_the_torch_backend_on_the_cpu_in_silence(recwarn):
    problem = Padded(CPU, 1, 20)
    problem.verify(*problem.autograd(backend="auto"))
    assert not any(warning.category is ka.FallbackWarning for warning in recwarn)
