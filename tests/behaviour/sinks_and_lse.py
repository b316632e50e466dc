"""Sinks, a returned log-sum-exp, and merging by it."""

import pytest
import torch

import keen_attn as ka
from scored_problems import (
    assert_near,
    check,
    compare,
    expected,
    learn,
    normal,
    packed,
    padded,
    run,
)
from softmax_oracle import BF16, FP16
from softmax_problems import Padded, precisions

layouts = pytest.mark.parametrize("make", [padded, packed])


@layouts
@pytest.mark.parametrize("return_lse", [False, True])
def test_a_sink(site, make, return_lse):
    sink = (normal(site, 4, learns=False) + 3).requires_grad_()
    for precision in precisions(site):
        check(make(site, precision=precision), sink=sink, return_lse=return_lse)


def test_a_sink_in_bf16_beside_frozen_operands(site):
    assert check(padded(site), frozen=True, sink=normal(site, 8, dtype=BF16)[::2])["dsink"].dtype == BF16


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize(
    ("keys", "height"), [(128, 100), (0, 100), (0, -torch.inf), (128, -torch.inf), (128, -200)]
)
def test_extreme_sinks(site, keys, height, return_lse):
    q = torch.zeros(1, 2, 40, 64, dtype=BF16, device=site.device, requires_grad=True)
    k, sink = normal(site, 1, 2, keys, 64, dtype=BF16), torch.full((2,), float(height), device=site.device)
    out = ka.attention(q, k, k, sink=sink.requires_grad_(), return_lse=return_lse, backend=site.backend)
    out = out[0] if return_lse else out
    grads = torch.autograd.grad(out.sum(), (q, k, sink))
    assert all(x.isfinite().all() for x in grads) and grads[2].abs().max() < 1e-30
    if keys and height < 0:
        assert_near(out, k.double().mean(2, keepdim=True).expand_as(out), BF16)
    else:
        assert out.abs().max() < 1e-30


@layouts
@pytest.mark.parametrize("mask", ["causal", "intervals"])
def test_a_gradient_through_the_lse(site, make, mask):
    check(make(site, mask, dtype=FP16), return_lse=True)


def test_an_lse_without_gradients(site):
    check(packed(site), frozen=True, return_lse=True)


def test_a_gradient_through_the_lse_alone(site):
    problem = learn(padded(site, "full", heads=(2, 2)))
    q, k, v = problem.q, problem.k, problem.v
    truth = (q.double() @ k.double().mT / 8).logsumexp(3)
    grads = torch.autograd.grad(problem.forward(return_lse=True)[1].sum(), (q, k, v))
    for got, want in zip(grads, torch.autograd.grad(truth.sum(), (q, k)), strict=False):
        assert_near(got, want, BF16)
    assert not grads[2].any()


def test_rows_without_keys_merge_as_nothing(site):
    lone, other = learn(Padded(site, 1, 34, 1)), learn(Padded(site, 1, 34, 50, "full", seed=1))
    (out, lse), (other_out, other_lse) = lone.forward(return_lse=True), other.forward(return_lse=True)
    assert (
        not out[:, :, :33].any() and (lse[:, :, :33] == -torch.inf).all() and lse[:, :, 33].isfinite().all()
    )
    merged, merged_lse = ka.merge_attention([out, other_out], [lse, other_lse])
    assert torch.equal(merged[:, :, :33], other_out[:, :, :33])
    assert torch.equal(merged_lse[:, :, :33], other_lse[:, :, :33])
    grads = torch.autograd.grad(merged.sum() + merged_lse.sum(), (lone.q, lone.k, lone.v, other.q))
    assert all(x.isfinite().all() for x in grads) and not grads[0][:, :, :33].any()


def test_merged_parts_equal_the_whole(site):
    def in_parts(q, k, v, **keywords):
        cuts = slice(0, 70), slice(70, 70), slice(70, None)
        return ka.merge_attention(
            *zip(*(ka.attention(q, k[:, :, x], v[:, :, x], **keywords) for x in cuts), strict=True)
        )

    check(padded(site, "full"), in_parts, return_lse=True)


def test_merged_packed_parts_with_rows_that_no_part_sees(site):
    def in_parts(*inputs, **keywords):
        bounds = [problem.cu_q.new_tensor(x).expand(len(problem.q), 1, 2) for x in ([0, 20], [20, 999])]
        parts = [ka.attention_packed(*inputs, mask=ka.Intervals(x), **keywords) for x in bounds]
        return ka.merge_attention(*zip(*parts, strict=True))

    problem = learn(packed(site))
    got, want = run(problem, in_parts, return_lse=True), expected(problem, return_lse=True)
    assert (got["lse"] == -torch.inf).any()
    compare(got, want, BF16)
