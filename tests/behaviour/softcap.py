"""Softmax attention with a soft cap on its scores."""

import pytest
import torch

import keen_attn as ka
from scored_problems import assert_near, check, packed, padded
from softmax_oracle import BF16, FP16


@pytest.mark.parametrize(("softcap", "logits"), [(2, 1), (50, 1), (50, 60), (1e6, 3), (3, -4)])
def test_caps_below_and_above_the_logits(site, softcap, logits):
    check(padded(site, dims=(128, 128), dtype=FP16, scale=logits * 128**-0.5), softcap=softcap)


@pytest.mark.parametrize("softcap", [128, 129])
def test_small_logits_keep_their_lse_under_the_largest_cheap_cap_and_the_next(site, softcap):
    check(padded(site, dims=(128, 128), dtype=FP16, scale=1e-3), softcap=softcap, return_lse=True)


@pytest.mark.parametrize(("softcap", "logits"), [(30, -1e4), (1e-3, 1)])
def test_a_cap_that_nearly_all_logits_reach(site, softcap, logits):
    check(padded(site, dims=(128, 128), dtype=FP16, scale=logits * 128**-0.5), frozen=True, softcap=softcap)


@pytest.mark.parametrize("dim", [64, 256, 512])
def test_a_cap_on_packed_sequences(site, dim):
    check(packed(site, dims=(dim, dim), scale=4 * dim**-0.5), softcap=5)


def test_a_capped_pair_of_logits(site):
    q, k, v = torch.zeros(3, 1, 1, 2, 64, dtype=FP16, device=site.device)
    q[..., 0], k[0, 0, :, 0], v[0, 0, 0, 0] = 1, k.new_tensor([4, 1]), 1
    out = ka.attention(q[:, :, :1], k.requires_grad_(), v, scale=1, softcap=2, backend=site.backend)[
        0, 0, 0, 0
    ]
    assert_near(out, torch.tensor(0.731809), FP16)
    for got, want in zip(torch.autograd.grad(out, k)[0][0, 0, :, 0], (0.013866, -0.154352), strict=True):
        assert_near(got, torch.tensor(want), FP16)


def test_a_cap_does_not_show_hidden_keys(site):
    """Its tanh would make -inf finite."""
    check(padded(site, "boolean", dtype=BF16), softcap=0.5)
