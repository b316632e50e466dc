"""Softmax attention with a soft cap on its scores."""

import pytest
import torch

import keen_attn as ka
from sites import offsets
from softmax_oracle import BF16, FP16, LIMITS


def capped(q, k, v, softcap, scale):
    """Causal attention in fp64, on `[B, H, S, D]` operands with one key head."""
    scores = softcap * torch.tanh(q.double() @ k.double().mT * scale / softcap)
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(
        k.shape[2] - q.shape[2] + 1
    )
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.double()


def draw(site, dim, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 2, 150, dim), (2, 1, 333, dim), (2, 1, 333, dim)
    return [torch.randn(shape, generator=generator).to(site.device, dtype) for shape in shapes]


def assert_near(got, want, dtype):
    assert (got - want).norm() <= LIMITS[dtype] * want.norm()


@pytest.mark.parametrize(("softcap", "logits"), [(2, 1), (50, 1), (50, 60), (30, -1e4), (1e6, 3), (1e-3, 1)])
def test_caps_below_and_above_the_logits(site, softcap, logits):
    (q, k, v), scale = draw(site, 128, FP16), logits * 128**-0.5
    out = ka.attention(q, k, v, causal=True, scale=scale, softcap=softcap, backend=site.backend)
    assert_near(out, capped(q, k, v, softcap, scale), FP16)


@pytest.mark.parametrize("dim", [64, 256, 512])
def test_a_cap_on_packed_sequences(site, dim):
    q, k, v = draw(site, dim, BF16)
    packed = (x.transpose(1, 2).flatten(0, 1) for x in (q * 4, k, v))
    cu_q, cu_k = (offsets([length] * 2, site.device) for length in (150, 333))
    out = ka.attention_packed(*packed, cu_q, cu_k, causal=True, softcap=5, backend=site.backend)
    assert_near(out, capped(q * 4, k, v, 5, dim**-0.5).transpose(1, 2).flatten(0, 1), BF16)


@pytest.mark.filterwarnings("ignore::keen_attn.FallbackWarning")
@pytest.mark.parametrize("scale", [0.5, -0.5])
def test_gradients_through_a_cap_come_from_pytorch(site, scale):
    leaves = [x.requires_grad_() for x in draw(site, 64, BF16)]
    out, truth = ka.attention(*leaves, causal=True, scale=scale, softcap=3), capped(*leaves, 3, scale)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    for got, want in zip(*(torch.autograd.grad(x, leaves, dout.to(x)) for x in (out, truth)), strict=True):
        assert_near(got.double(), want.double(), BF16)
    with pytest.raises(ka.UnsupportedError, match="no backward for softcap"):
        ka.attention(*leaves, softcap=3, backend="cute")


def test_a_compiled_call_keeps_its_cap(site, fresh_compiler):
    q, k, v = draw(site, 64, BF16)
    compiled = torch.compile(ka.attention, fullgraph=True, backend="aot_eager")
    assert_near(
        compiled(q, k, v, causal=True, softcap=1.0, backend=site.backend), capped(q, k, v, 1, 0.125), BF16
    )


@pytest.mark.parametrize("softcap", [0, -1.0, float("inf"), float("nan"), 1e-30, 1e30])
def test_a_bad_cap(site, softcap):
    with pytest.raises(ValueError, match="softcap must be"):
        ka.attention(*draw(site, 8, BF16), softcap=softcap)
