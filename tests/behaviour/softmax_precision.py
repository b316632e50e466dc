"""Softmax attention's gradients on the inputs that flash kernels get wrong."""

import pytest
import torch

import keen_attn as ka
from sites import offsets
from softmax_oracle import BF16, CASES, FP16, LIMITS, errors, oracle
from softmax_problems import Packed, Padded, precisions

dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


def one_head(site, q, k, v, dout, **keywords):
    """The output and gradients, on the CPU, for `[S, D]` operands."""
    leaves = [x.to(site.device)[None, None].requires_grad_() for x in (q, k, v)]
    out = ka.attention(*leaves, backend=site.backend, **keywords)
    grads = torch.autograd.grad(out, leaves, dout.to(site.device)[None, None])
    return [x.detach()[0, 0].cpu() for x in (out, *grads)]


def assert_within_limits(results, truth, dtype):
    out, *grads = results
    assert (out - truth["o"]).norm() <= LIMITS[dtype] * truth["o"].norm()
    assert max(errors(grads, truth, dtype)) <= LIMITS[dtype]


@dtypes
@pytest.mark.parametrize("case", CASES)
def test_hard_inputs(site, case, dtype):
    inputs = CASES[case](512, 128, dtype)
    truth = oracle(*inputs)
    for precision in precisions(site):
        assert_within_limits(one_head(site, *inputs, precision=precision), truth, dtype)


@dtypes
@pytest.mark.parametrize("case", CASES)
def test_hard_inputs_packed_and_causal_with_grouped_heads(site, case, dtype):
    """Two sequences of odd lengths. The second query head holds the first one's rows in reverse."""
    lengths = [131, 193]
    sequences = [CASES[case](length, 128, dtype, seed) for seed, length in enumerate(lengths)]
    q, dout = (torch.cat([torch.stack([x[i], x[i].flip(0)], 1) for x in sequences]) for i in (0, 3))
    k, v = (torch.cat([x[i] for x in sequences])[:, None] for i in (1, 2))
    truths = []
    for operands in zip(*(x.split(lengths) for x in (q, k, v, dout)), strict=True):
        rows, keys, values, douts = (x.transpose(0, 1).flatten(0, 1) for x in operands)
        visible = torch.ones(len(keys), len(keys), dtype=torch.bool).tril().repeat(2, 1)
        truths.append(oracle(rows, keys, values, douts, visible=visible))

    for precision in precisions(site):
        leaves = [x.to(site.device).detach().requires_grad_() for x in (q, k, v)]
        cu = offsets(lengths, site.device)
        out = ka.attention_packed(*leaves, cu, causal=True, precision=precision, backend=site.backend)
        results = out.detach(), *torch.autograd.grad(out, leaves, dout.to(site.device))
        for truth, *parts in zip(truths, *(x.cpu().split(lengths) for x in results), strict=True):
            assert_within_limits([x.transpose(0, 1).flatten(0, 1) for x in parts], truth, dtype)


@dtypes
@pytest.mark.parametrize("length", [513, 2049])
def test_zero_covariance_gives_a_dq_of_exactly_zero(site, length, dtype):
    _, dq, _, _ = one_head(site, *CASES["zero_covariance"](length, 128, dtype), precision="highest")
    assert not dq.any()


@pytest.mark.parametrize("case", ["logits_1e7_exact", "saturated_deep", "sink"])
def test_a_negative_scale_centres_on_the_lowest_score(site, case):
    q, k, v, dout = CASES[case](200, 64, BF16)
    truth = oracle(-q, k, v, dout, -0.125)
    for precision in precisions(site):
        assert_within_limits(one_head(site, -q, k, v, dout, scale=-0.125, precision=precision), truth, BF16)


@dtypes
@pytest.mark.parametrize(("first", "last"), [(0, 4), (0, 16), (-12, 12), (80, 98), (-98, -80), (20, 0)])
def test_logits_that_drift_along_the_keys(site, first, last, dtype):
    """Kernels move a row maximum only after a clear rise, and treat negative ones and those past 89 apart."""
    q, k, v, dout = CASES["normal"](1024, 128, dtype)
    q[:, 0], k[:, 0] = 2.0, torch.linspace(first, last, 1024) * 128**0.5 / 2
    truth = oracle(q, k, v, dout)
    for precision in precisions(site):
        assert_within_limits(one_head(site, q, k, v, dout, precision=precision), truth, dtype)


@dtypes
@pytest.mark.parametrize("keys", [64, 192])
def test_logits_near_minus_120(site, keys, dtype):
    """A key that pads a tile has a logit of 0, so its weight would overflow."""
    inputs = CASES["negative_lse"](keys, 64, dtype)
    truth = oracle(*inputs)
    for precision in precisions(site):
        assert_within_limits(one_head(site, *inputs, precision=precision), truth, dtype)


@pytest.mark.parametrize("mask", ["full", "causal", "intervals", "boolean"])
def test_raw_scores_below_minus_50000(site, mask):
    """A finite stand-in for a hidden score, or a key of zeros, would outweigh them all."""
    padded = Padded(site, 2, 100, mask=mask)
    for problem in [padded] if mask == "boolean" else [padded, Packed(site, [100, 90, 17], mask=mask)]:
        problem.q, problem.k = problem.q.round(), problem.k.round()  # so that fp32 holds the scores exactly
        problem.q[..., 0], problem.k[..., 0] = 256, -256
        problem.check()


@pytest.mark.parametrize("dim", [64, 128, 512])
def test_a_small_dout_in_fp16_beside_large_ones(site, dim):
    """Those of another head, another sequence, and a spare row. Small gradients of scores would underflow."""
    length = 512
    q, k, v, dout = CASES["normal"](length, dim, FP16)
    q, k, small = q / 64, k * 64, dout * 1e-4
    truth = oracle(q[:64], k, v, small[:64])["grads"][0]
    douts = torch.stack([torch.cat([dout[:64], small[:64], dout[:1]]), dout[:129]], 1)
    for precision in precisions(site):
        operands = torch.cat([q[:64], q[:65]]), torch.cat([k, k]), torch.cat([v, v])
        leaves = [x[:, None].repeat(1, 2, 1).to(site.device).requires_grad_() for x in operands]
        cu_q, cu_k = offsets([64, 64], site.device), offsets([length] * 2, site.device)
        out = ka.attention_packed(*leaves, cu_q, cu_k, precision=precision, backend=site.backend)
        dq = torch.autograd.grad(out, leaves, douts.to(site.device))[0][64:128, 0].cpu()
        assert (dq - truth).norm() <= LIMITS[FP16] * truth.norm()
