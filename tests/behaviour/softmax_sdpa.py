"""`ka.scaled_dot_product_attention` beside PyTorch's own in fp64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import keen_attn as ka
from softmax_oracle import LIMITS


def operands(site, leading, lengths=(37, 50)):
    generator = torch.Generator().manual_seed(0)
    ends = (lengths[0], 64), (lengths[1], 64), (lengths[1], 40)
    drawn = (
        torch.randn(*first, *last, generator=generator) for first, last in zip(leading, ends, strict=True)
    )
    return [x.to(site.device, torch.bfloat16).requires_grad_() for x in drawn]


def compare_with_pytorch(site, leaves, function=ka.scaled_dot_product_attention, **keywords):
    wide = [x.detach().double().requires_grad_() for x in leaves]
    with sdpa_kernel(SDPBackend.MATH):
        truth = torch.nn.functional.scaled_dot_product_attention(*wide, **keywords)
    out = function(*leaves, **keywords, backend=site.backend)
    dout = torch.randn(truth.shape, generator=torch.Generator().manual_seed(1)).to(out)
    results = out, *torch.autograd.grad(out, leaves, dout)
    for got, want in zip(results, (truth, *torch.autograd.grad(truth, wide, dout.double())), strict=True):
        assert (got.shape, got.dtype) == (want.shape, torch.bfloat16)
        assert (got - want).norm() <= LIMITS[torch.bfloat16] * want.norm()


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), ()],
        [(3,), (3,), (3,)],
        [(2, 3), (2, 3), (2, 3)],
        [(2, 3, 2), (2, 3, 2), (2, 3, 2)],
        [(2, 1, 2, 3), (1, 2, 1, 3), (3,)],
        [(2, 3), (2, 1), (2, 1)],
        [(2, 3), (1, 3), (2, 1)],
        [(2, 1), (2, 3), (2, 3)],
        [(), (2, 3), ()],
        [(1,), (1,), (2, 3)],
        [(0, 3), (0, 3), (0, 3)],
        [(2, 0, 3), (2, 0, 3), (2, 0, 3)],
    ],
    ids=str,
)
def test_sdpa_broadcasts_leading_dimensions(site, leading):
    compare_with_pytorch(site, operands(site, leading), scale=0.2)


@pytest.mark.parametrize(
    "leading", [[(2, 6), (2, 2), (2, 2)], [(6,), (3,), (2,)], [(2, 2, 4), (2, 1, 2), (1,)]], ids=str
)
def test_sdpa_groups_heads(site, leading):
    compare_with_pytorch(site, operands(site, leading), enable_gqa=True)


@pytest.mark.parametrize("lengths", [(70, 70), (70, 200), (200, 70), (1, 50), (50, 1)], ids=str)
def test_sdpa_aligns_causality_top_left(site, lengths):
    compare_with_pytorch(site, operands(site, [(2, 2)] * 3, lengths), is_causal=True)


@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((), (37, 50)),
        ((3,), (3, 1, 50)),
        ((2, 3), (50,)),
        ((2, 3), (2, 1, 37, 50)),
        ((2, 3), (37, 1)),
        ((2, 4, 3), (3, 37, 50)),
        ((2, 4, 3), (4, 1, 1, 50)),
        ((2, 4, 3), (2, 1, 3, 37, 50)),
    ],
    ids=str,
)
@pytest.mark.parametrize("expanded", [False, True])
def test_sdpa_takes_boolean_masks(site, leading, shape, expanded):
    mask = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.7).to(site.device)
    mask = mask.expand(*leading, 37, 50) if expanded else mask
    compare_with_pytorch(site, operands(site, [leading] * 3), attn_mask=mask)


@pytest.mark.parametrize("lengths", [[(37, 50), (45, 130)], [(50, 37), (130, 45)]], ids=["wide", "tall"])
def test_one_compiled_sdpa_serves_every_length(site, lengths, fresh_compiler):
    compiled = torch.compile(
        ka.scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for step, pair in enumerate(lengths):
        leaves = operands(site, [(5, 3, 4), (5, 1, 2), (5, 1, 2)], pair)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            compare_with_pytorch(site, leaves, compiled, is_causal=True, enable_gqa=True)


def test_sdpa_under_autocast(site):
    def widened(*leaves, **keywords):
        with torch.autocast(site.device, torch.bfloat16):
            return ka.scaled_dot_product_attention(leaves[0].float(), *leaves[1:], **keywords)

    compare_with_pytorch(site, operands(site, [(2, 3)] * 3), widened)
