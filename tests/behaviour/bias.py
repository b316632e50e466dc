"""An additive bias, for softmax attention and HSTU."""

import pytest
import torch

import keen_attn as ka
from hstu_problems import Problem
from oracles import modified
from scored_problems import (
    PEAKED_OR_REDONE,
    assert_near,
    check,
    learn,
    normal,
    packed,
    padded,
    peaked_or_redone,
    run,
)
from softmax_oracle import BF16, CASES, FP16, oracle


@pytest.mark.parametrize(
    "shape", [(2, 4, 150, 203), (1, 4, 150, 203), (150, 203), (2, 1, 1, 203), (4, 1, 203)], ids=str
)
def test_a_learned_bias_that_broadcasts(site, shape):
    check(padded(site), bias=normal(site, *shape))


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float64], ids=str)
def test_a_bias_of_another_dtype(site, dtype):
    got = check(padded(site, "full", dtype=FP16), bias=normal(site, 4, 150, 203, dtype=dtype))
    assert got["dbias"].dtype == dtype


@pytest.mark.parametrize(("first", "width"), [(0, 208), (4, 208), (0, 204), (1, 204), (0, 205)])
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("dim", [64, 256])
def test_a_16_bit_bias_with_any_alignment(site, first, width, learns, dim):
    bias = normal(site, 4, 150, width, dtype=BF16, learns=False)[..., first : first + 203]
    check(padded(site, "full", dims=(dim, dim)), bias=bias.requires_grad_(learns))


@pytest.mark.parametrize("dim", [32, 96, 128])
@pytest.mark.parametrize("precision", ["high", "highest"])
def test_a_16_bit_bias_that_is_permuted_and_expanded(site, dim, precision):
    bias = normal(site, 150, 203, 4, dtype=BF16, learns=False).permute(2, 0, 1).expand(2, -1, -1, -1)
    check(padded(site, dims=(dim, dim)), bias=bias.requires_grad_(), precision=precision)


def test_a_bias_that_a_function_also_captures(site):
    bias = normal(site, 150, 203, dtype=BF16)
    problem, keywords = learn(padded(site)), {"score_mod": lambda s, b, h, i, j: s + bias[i, j], "bias": bias}
    got = torch.autograd.grad(problem.forward(**keywords), bias, problem.dout)[0]
    assert_near(got, torch.autograd.grad(problem.forward(bias=2 * bias), bias, problem.dout)[0], BF16)


def test_the_gradient_of_a_bias_in_heads_that_are_peaked_or_redone(site):
    """The two sequences share the bias. In each head, their gradients have about the same size."""
    heads, (q, k, v, dout) = peaked_or_redone(site, 200)
    bias = torch.zeros(4, 200, 200, dtype=BF16, device=site.device, requires_grad=True)
    (got,) = torch.autograd.grad(ka.attention(q, k, v, bias=bias, backend=site.backend), bias, dout)
    for h, own in enumerate(got.cpu()):
        want = sum(modified.oracle(*sequence[h])["dscores"] for sequence in heads)
        assert_near(own, want, BF16, PEAKED_OR_REDONE[0][h])
        assert_near(own.double().cumsum(1), want.cumsum(1), BF16, "sums over keys")


def test_a_fixed_bias_with_odd_strides(site):
    bias = normal(site, 410, 4, 151, learns=False).permute(1, 2, 0)[:, 1:, 1:407:2]
    check(padded(site), bias=bias.expand(2, -1, -1, -1))


def test_a_learned_bias_beside_frozen_operands(site):
    assert check(padded(site), frozen=True, bias=normal(site, 1, 4, 150, 203)).keys() == {"out", "dbias"}


@pytest.mark.parametrize("shape", [(5, 4, 131, 131), (1, 4, 140, 160), (5, 1, 1, 131)], ids=str)
def test_a_packed_bias(site, shape):
    check(packed(site), bias=normal(site, *shape))


@pytest.mark.parametrize("mask", ["causal", "groups", "intervals"])
def test_a_bias_in_hstu(site, mask):
    check(packed(site, mask, Problem), bias=normal(site, 5, 4, 131, 131))


@pytest.mark.parametrize("dim", [64, 128])
def test_a_16_bit_bias_that_hstu_s_heads_share(site, dim):
    check(packed(site, "causal", Problem, dims=(dim, dim)), bias=normal(site, 5, 1, 131, 131, dtype=BF16))


@pytest.mark.parametrize("planes", [1, 35])
def test_what_a_mask_hides_of_a_bias_gets_no_gradient_from_an_earlier_call(site, planes):
    """Only the last sequence reaches the bias's last queries."""
    bias = normal(site, planes, 1, 1100, 40, dtype=BF16)
    for mask in "full", "window", "causal":
        check(Problem(site, [9] * 34 + [1090], [20] * 34 + [37], mask, heads=(1, 1)), bias=bias)


@pytest.mark.parametrize("kind", ["softmax", "hstu"])
def test_a_bias_of_minus_infinity_hides_keys_and_whole_rows(site, kind):
    problem = packed(site, "full", Problem) if kind == "hstu" else packed(site, "full")
    bias = normal(site, 5, 4, 131, 131, learns=False)
    bias[bias > 0.5] = bias[:, :, 3] = bias[..., :64] = -torch.inf
    got = check(problem, bias=bias.requires_grad_())
    assert not got["dbias"][bias == -torch.inf].any() and not got["out"][3 + 3].any()


@pytest.mark.parametrize("low", [-torch.inf, torch.finfo(BF16).min, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("case", ["normal", "logits_1e7_exact"])
def test_an_additive_mask_gives_the_result_of_a_boolean_one(site, case, low):
    q, k, v, dout = CASES[case](200, 128, BF16)
    visible = torch.rand(200, 200, generator=torch.Generator().manual_seed(0)) < 0.6
    visible[:, :130][50:60] = visible[7] = False
    dout[7] = 0  # with a finite mask, this row has weights
    truth, bias = oracle(q, k, v, dout, visible=visible), torch.where(visible, 0, low).to(site.device)
    leaves = [x.to(site.device)[None, None].requires_grad_() for x in (q, k, v)]
    out = ka.attention(*leaves, bias=bias, backend=site.backend)
    assert out.isfinite().all()
    assert_near(out[0, 0].cpu() * visible.any(1, keepdim=True), truth["o"], BF16)
    grads = torch.autograd.grad(out, leaves, dout.to(site.device)[None, None])
    for got, want in zip(grads, truth["grads"], strict=True):
        assert_near(got[0, 0].cpu(), want, BF16)


def test_an_fp32_causal_mask_on_small_fp16_heads(site):
    mask = torch.nn.Transformer.generate_square_subsequent_mask(203, site.device)[53:]
    check(padded(site, "full", dims=(16, 16), dtype=FP16), bias=mask)


@pytest.mark.filterwarnings("ignore::keen_attn.FallbackWarning")
def test_a_deterministic_gradient_of_a_bias_repeats_or_has_no_kernel(site):
    problem, bias = learn(padded(site)), normal(site, 1, 203)
    first, second = (run(problem, bias=bias, deterministic=True, backend="auto") for _ in range(2))
    assert all(map(torch.equal, first.values(), second.values()))
    with pytest.raises(ka.UnsupportedError, match="varying order"):
        run(problem, bias=bias, deterministic=True, backend="cute")


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_an_empty_bias(site, queries, keys):
    q, k, bias = (
        normal(site, 2, 2, queries, 64, dtype=BF16),
        normal(site, 2, 2, keys, 64, dtype=BF16),
        normal(site, 2, queries, keys),
    )
    out = ka.attention(q, k, k, bias=bias, backend=site.backend)
    grads = torch.autograd.grad(out.sum(), (q, k, bias))
    assert out.shape == q.shape and grads[2].shape == bias.shape and not any(x.any() for x in (out, *grads))
