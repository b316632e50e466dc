"""PyTorch's flash attention operators under `activate_flash_attention_impl("keen")`."""

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import varlen
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import keen_attn as ka
from behaviour.softmax_precision import assert_within_limits
from keen_attn.integrations.flash import register
from scored_problems import assert_lse, assert_near, normal
from sites import offsets
from softmax_oracle import BF16, CASES, oracle
from softmax_problems import Packed, Padded

aten = torch.ops.aten


def activate(backend):
    register(backend=backend)
    attention.activate_flash_attention_impl("keen")


@pytest.fixture(autouse=True)
def activated(site):
    activate(site.backend)
    yield
    attention.restore_flash_attention_impl()


def through_varlen(q, k, v, cu_q, cu_k, causal=False, window=(-1, -1), scale=None, **_):
    window = window[0], 0 if causal else window[1]
    return varlen_attn(q, k, v, cu_q, cu_k, len(q), len(k), scale=scale, window_size=window)


def through_sdpa(q, k, v, causal=False, scale=None, **_):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[0]


def through_flash(q, k, v, causal=False, window=(None, None), scale=None, **_):
    operands = (x.transpose(1, 2) for x in (q, k, v))
    named = {"scale": scale, "window_size_left": window[0], "window_size_right": window[1]}
    rest = None, None, q.shape[2], k.shape[2], 0.0, causal, False
    return aten._flash_attention_forward(*operands, *rest, **named)[0].transpose(1, 2)


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (20, 7), "scale": 0.3}], ids=str)
def test_varlen_attn(site, passes, mask):
    problem = Packed(site, [70, 0, 131, 17], [90, 4, 131, 9], mask, heads=(2, 2), dims=(64, 64))
    problem.compare(problem.autograd(through_varlen), problem.expected())
    assert passes == ["forward", "forward", "backward"]


@pytest.mark.parametrize(
    ("function", "mask"), [(through_sdpa, {"causal": True}), (through_flash, {"window": (20, 7)})]
)
def test_padded_operands_with_grouped_heads(site, passes, function, mask):
    problem = Padded(site, 2, 70, 90, mask, heads=(4, 2), dims=(64, 64))
    problem.compare(problem.autograd(function), problem.expected())
    assert passes == ["forward", "forward", "backward"]


@pytest.mark.parametrize("case", CASES)
def test_gradients_stay_precise(site, case):
    *operands, dout = CASES[case](512, 64, BF16)
    leaves = [x.to(site.device)[:, None].requires_grad_() for x in operands]
    cu = offsets([512], site.device)
    out = through_varlen(*leaves, cu, cu)
    results = out, *torch.autograd.grad(out, leaves, dout.to(site.device)[:, None])
    assert_within_limits([x.detach()[:, 0].cpu() for x in results], oracle(*operands, dout), BF16)


def test_the_lse_is_laid_out_and_marked_as_pytorchs(site):
    q, k, v = normal(site, 3, 12, 2, 64, dtype=BF16, learns=False)
    cu_q, cu_k = offsets([9, 3], site.device), offsets([12, 0], site.device)
    _, lse = varlen_attn(q, k, v, cu_q, cu_k, 9, 12, return_aux=AuxRequest(lse=True))
    assert lse.shape == (2, 12) and lse.is_contiguous() and lse[:, 9:].isposinf().all()
    assert_lse(lse[:, :9], (torch.einsum("qhd,khd->hqk", q[:9].double(), k.double()) / 8).logsumexp(2))


def test_a_backward_over_some_keys_heeds_the_whole_row(site):
    """Ring attention gives each block of keys the `out` and `lse` of all of them."""
    q, k, v, dout = normal(site, 4, 2, 2, 90, 64, dtype=BF16, learns=False)
    out, lse, *rest, _ = aten._scaled_dot_product_flash_attention(q, k, v)
    blocks = [
        aten._scaled_dot_product_flash_attention_backward(
            dout, q, keys, values, out, lse, None, None, 90, 45, 0.0, False, *rest[4:]
        )
        for keys, values in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    ]
    dq, dk, dv = zip(*blocks, strict=True)
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    exact = (leaves[0] @ leaves[1].mT / 8).softmax(-1) @ leaves[2]
    found = dq[0].float() + dq[1], torch.cat(dk, 2), torch.cat(dv, 2)
    for got, want in zip(found, torch.autograd.grad(exact, leaves, dout.double()), strict=True):
        assert (got - want).norm() < 1e-2 * want.norm()


def test_results_have_the_strides_that_the_compiler_expects(site):
    q, k, v = normal(site, 2, 30, 3, 2, 64, dtype=BF16, learns=False).permute(2, 0, 3, 1, 4)
    for operands in ((q, k, v), (q[:1].expand_as(q), k.contiguous(), v), (q[:, :, :1], k, v)):
        out, lse, *rest, _ = aten._scaled_dot_product_flash_attention(*operands)
        arguments = out, *operands, out, lse, *rest[:4], 0.0, False, *rest[4:]
        grads = aten._scaled_dot_product_flash_attention_backward(*arguments)
        for x, like in zip((out, *grads), (operands[0], *operands), strict=True):
            assert x.stride() == torch.empty_like(like).stride()


def test_compiled_varlen_attn(site, passes, fresh_compiler):
    problem = Packed(site, [70, 31], mask={"causal": True}, heads=(2, 2), dims=(64, 64))
    compiled = torch.compile(through_varlen, fullgraph=True, backend="aot_eager")
    problem.compare(problem.autograd(compiled), problem.expected())
    assert passes == ["forward", "forward", "backward"]


@pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="this PyTorch has no varlen_attn_out")
def test_varlen_attn_out(site, passes):
    q, k, v, out = normal(site, 4, 40, 2, 64, dtype=BF16, learns=False)
    cu = offsets([25, 15], site.device)
    varlen.varlen_attn_out(out, q, k, v, cu, cu, 25, 25)
    assert passes == ["forward"]
    assert_near(out, ka.attention_packed(q.double(), k.double(), v.double(), cu, backend="torch"), BF16)
    with pytest.raises(ValueError, match="out must be like query"):
        varlen.varlen_attn_out(out[1:], q, k, v, cu, cu, 25, 25)


def test_strict_mode_names_all_that_it_lacks(site):
    q = normal(site, 1, 8, 2, 64, dtype=BF16, learns=False)
    slopes = torch.ones(2, device=site.device)
    with pytest.raises(ka.UnsupportedError, match="no dropout_p; .* no alibi_slopes"):
        aten._flash_attention_forward(q, q, q, None, None, 8, 8, 0.1, False, False, alibi_slopes=slopes)
