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


def compare_with_pytorch(site, inputs, function=ka.scaled_dot_product_attention, **keywords):
    """`inputs` are the operands, and perhaps a float mask."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    with sdpa_kernel(SDPBackend.MATH):
        truth = torch.nn.functional.scaled_dot_product_attention(*wide, **keywords)
    out = function(*inputs, **keywords, backend=site.backend)
    dout = torch.randn(truth.shape, generator=torch.Generator().manual_seed(1)).to(out)
    leaves, wide = ([x for x in each if x.requires_grad] for each in (inputs, wide))
    results = out, *torch.autograd.grad(out, leaves, dout)
    truths = truth, *torch.autograd.grad(truth, wide, dout.double())
    for got, want, like in zip(results, truths, (leaves[0], *leaves), strict=True):
        assert (got.shape, got.dtype) == (want.shape, like.dtype)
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


@pytest.mark.parametrize(
    ("leading", "shape", "dtype"),
    [
        ((), (37, 50), torch.bfloat16),
        ((2, 3), (2, 1, 1, 50), torch.float32),
        ((2, 3), (3, 37, 50), torch.float32),
        ((2, 4, 3), (1, 1, 3, 37, 50), torch.bfloat16),
        ((2, 4, 3), (4, 1, 37, 50), torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("learns", [False, True])
def test_sdpa_adds_float_masks(site, leading, shape, dtype, expanded, learns):
    mask = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(site.device, dtype)
    mask[..., 3::7] = -torch.inf
    mask = mask.expand(*leading, 37, 50) if expanded else mask
    compare_with_pytorch(site, [*operands(site, [leading] * 3), mask.requires_grad_(learns)])


@pytest.mark.parametrize("lengths", [(37, 37), (37, 50), (50, 37)], ids=str)
def test_sdpa_takes_a_float_mask_beside_causality(site, lengths):
    def causal(q, k, v, mask, **keywords):
        return ka.scaled_dot_product_attention(q, k, v, mask.nan_to_num(neginf=0), is_causal=True, **keywords)

    mask = torch.randn(lengths, generator=torch.Generator().manual_seed(0))
    mask = (mask + torch.full(lengths, -torch.inf).triu(1)).to(site.device).requires_grad_()
    compare_with_pytorch(site, [*operands(site, [(2, 2)] * 3, lengths), mask], causal)


@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa_drops_the_same_weights_in_both_passes(site, compiled, fresh_compiler):
    """With the identity for values and for `dout`, the output is the weights and `dv` their transpose."""
    function = ka.scaled_dot_product_attention
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    v = torch.eye(64, dtype=torch.bfloat16, device=site.device).repeat(2, 3, 1, 1).requires_grad_()
    q, mask = torch.zeros_like(v), torch.zeros(64, device=site.device)
    mask[32:] = -torch.inf
    torch.manual_seed(0)
    out, again = (function(q, q, v, mask, 0.75, backend=site.backend) for _ in range(2))
    assert out.unique().tolist() == [0, 4 / 32] and not out[..., 32:].any()
    assert abs((out[..., :32] == 0).float().mean() - 0.75) < 0.02
    assert torch.equal(torch.autograd.grad(out, v, v.detach())[0], out.mT) and not torch.equal(out, again)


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
