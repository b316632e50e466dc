"""What only the torch backend offers: wide dtypes, any head size, and bounded work in plain PyTorch."""

import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import keen_attn as ka
from hstu_problems import MASKS, Problem
from keen_attn.eager import hstu as eager
from keen_attn.masks import FlatMask
from keen_attn.options import HstuOptions
from oracles.hstu import hstu as oracle
from sites import CPU, matmul_precision, offsets
from watcher import Watcher, both_passes_of


@pytest.mark.parametrize("mask", MASKS)
def test_fp64_across_many_blocks(mask):
    Problem(
        CPU, [700, 30, 200], [1300, 40, 200], mask, heads=(4, 2), dims=(5, 3), dtype=torch.float64
    ).check()


def test_fp32_with_wide_heads_ignores_autocast_inside():
    problem = Problem(CPU, [100, 30], dims=(300, 520), dtype=torch.float32)
    problem.check()
    with torch.autocast("cpu"):  # a given output opts out of the cast
        out, grads = (
            problem.forward(out=torch.empty_like(problem.dout)),
            problem.backward(dq=problem.q.clone()),
        )
    problem.verify(out, *grads)


@pytest.mark.parametrize("seed", range(6))
def test_targets_show_exactly_the_oracles_keys(seed):
    """With equal scores and one-hot values, an output row spells out the keys that it saw."""
    rng = random.Random(seed)
    for _ in range(25):
        len_q, len_k = ([rng.randint(0, 12) for _ in range(8)] for _ in range(2))
        targets = [rng.randint(0, n) for n in len_k]
        contexts = [rng.randint(0, n - t) for n, t in zip(len_k, targets, strict=True)]
        rule = rng.choice([(rng.randint(1, 4), 0, 0), (1, rng.randint(1, 6), rng.randint(0, 4))])
        options = {
            "scaling_seqlen": 1,
            "mask": ka.Targets(torch.tensor(targets), torch.tensor(contexts), *rule),
        }
        q, k, v = torch.ones(sum(len_q), 1, 1), torch.ones(sum(len_k), 1, 1), torch.eye(sum(len_k))[:, None]
        inputs = q, k, v, offsets(len_q, "cpu"), offsets(len_k, "cpu")
        assert torch.equal(ka.hstu_attention(*inputs, **options) != 0, oracle(*inputs, **options) != 0)


def test_gradients_match_finite_differences():
    problem = Problem(CPU, [3, 4], [5, 4], "groups", heads=(2, 1), dims=(3, 2), dtype=torch.float64)
    leaves = [x.requires_grad_() for x in problem.inputs[:3]]
    assert torch.autograd.gradcheck(
        lambda *x: ka.hstu_attention(*x, *problem.inputs[3:], **problem.keywords), leaves
    )


def both_passes(mode, lengths, mask):
    x, cu = torch.ones(sum(lengths), 1, 4), offsets(lengths, "cpu")
    return both_passes_of(eager, mode, x, HstuOptions(cu, cu, mask, 1.0, 1.0, False, "torch"))


@pytest.mark.parametrize(("precision", "dtype"), [("highest", torch.float32), ("medium", torch.float64)])
def test_a_lower_matmul_precision_does_not_reach_the_products(precision, dtype):
    with matmul_precision(precision):
        watcher = both_passes(Watcher(), [20], FlatMask(right=0))
        Problem(CPU, [100, 30], dtype=torch.float32).check()
    assert watcher.product_dtypes == {dtype}  # few CPUs would show it in the result


def test_no_tensor_grows_with_the_square_of_the_length():
    sizes = [both_passes(Watcher(), [n], FlatMask(right=0)).largest for n in (3000, 6000)]
    assert sizes[0] == sizes[1] < 3000**2 / 10


def test_hidden_blocks_cost_nothing():
    def flops(mask):
        return both_passes(FlopCounterMode(display=False), [4096], mask).get_total_flops()

    both_ends = torch.tensor([[0, 64], [4032, 4096]]).expand(4096, 2, 2)
    full = flops(FlatMask())
    assert flops(FlatMask(right=0)) < 0.55 * full
    assert flops(FlatMask(left=128, right=0)) < 0.1 * full
    assert flops(FlatMask(bounds=both_ends)) == full / 32


def test_short_sequences_share_steps():
    assert both_passes(Watcher(), [10, 12, 9, 11] * 500, FlatMask(right=0)).calls < 2000
