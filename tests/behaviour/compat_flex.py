"""`keen_attn.compat.flex` beside PyTorch's own `flex_attention` in fp64."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as stock
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, create_block_mask

import keen_attn as ka
from keen_attn.compat.flex import flex_attention
from softmax_oracle import LIMITS


def flex_inputs(site, rows=70, keys=150, kv_heads=4, kv_batch=2):
    """q, k, v, and a table by head and distance."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 4, rows, 64), (kv_batch, kv_heads, keys, 64), (kv_batch, kv_heads, keys, 32), (4, 400)
    return [torch.randn(shape, generator=generator).to(site.device, torch.bfloat16) for shape in shapes]


def by_distance(table):
    return lambda score, b, h, i, j: 5 * torch.tanh(score / 5) + table[h, i - j + 200] * (b + 1)


def banded(site, rows=70, keys=150):
    """The first rows see no key."""
    return create_block_mask(
        lambda b, h, i, j: (i > 2) & (j <= 2 * i) & (j >= b), 2, None, rows, keys, site.device, 32
    )


def stock_flex(*arguments, **keywords):
    """Its eager form, without the compilation of a wrapper for each call."""
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(stock, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
        return stock.flex_attention(*arguments, **keywords)


def assert_near(got, want):
    finite = want.isfinite()
    assert got.shape == want.shape and torch.equal(got[~finite].double(), want[~finite].double())
    assert (got - want)[finite].norm() <= LIMITS[torch.bfloat16] * want[finite].norm()


def test_flex_has_pytorchs_signature():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (flex_attention, stock.flex_attention))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("modifies", "masks", "sizes", "keywords"),
    [
        (False, False, {}, {}),
        (True, False, {}, {"scale": 0.2, "kernel_options": {"BLOCK_M": 64}}),
        (False, True, {"kv_batch": 1}, {}),
        (True, True, {"kv_heads": 2}, {"enable_gqa": True}),
    ],
    ids=["plain", "score_mod", "block_mask", "both"],
)
def test_flex_gives_pytorchs_results(site, modifies, masks, sizes, keywords):
    *operands, table = flex_inputs(site, **sizes)
    rest = by_distance(table.float()) if modifies else None, banded(site) if masks else None
    wide = [x.double() for x in operands]
    want, aux = stock_flex(*wide, *rest, **keywords, return_aux=AuxRequest(lse=True))
    assert_near(flex_attention(*operands, *rest, **keywords), want)
    out, lse = flex_attention(*operands, *rest, **keywords, return_lse=True)
    assert_near(out, want)
    assert_near(lse, aux.lse)
    for asks in (False, True):
        out, ours = flex_attention(*operands, *rest, **keywords, return_aux=AuxRequest(lse=asks))
        assert_near(out, want)
        assert type(ours) is AuxOutput and ours.max_scores is None
        assert torch.equal(ours.lse, lse) if asks else ours.lse is None


def dense_flex(q, k, v, score_mod, block_mask):
    """PyTorch's function has no backward on a CPU."""
    place = torch.meshgrid(
        *(torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2])), indexing="ij"
    )
    scores = score_mod(q @ k.repeat_interleave(2, 1).mT / 8, *place)
    seen = block_mask.mask_mod(*place)
    scores = scores.masked_fill(~seen, -1e30)
    return (scores.softmax(3) * seen) @ v.repeat_interleave(2, 1), scores.logsumexp(3)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiled", [False, True])
def test_flex_trains_a_captured_table(site, compiled, fresh_compiler):
    def attend(q, k, v, table, mask):
        request = AuxRequest(lse=True)
        out, aux = flex_attention(q, k, v, by_distance(table), mask, enable_gqa=True, return_aux=request)
        return out, aux.lse

    def gradients(out, lse, leaves):
        dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
        return torch.autograd.grad((out, lse[..., 3:]), leaves, (dout, dout[..., 3:, 0].to(lse)))

    if compiled:
        attend = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in (((70, 150), "default"), ((170, 200), "fail_on_recompile")):
        leaves = [x.requires_grad_() for x in flex_inputs(site, *lengths, kv_heads=2, kv_batch=1)]
        wide, mask = [x.detach().double().requires_grad_() for x in leaves], banded(site, *lengths)
        with torch.compiler.set_stance(stance):
            out, lse = attend(*leaves, mask)
        fixed = [x.detach() for x in wide]
        assert_near(out, stock_flex(*fixed[:3], by_distance(fixed[3]), mask, enable_gqa=True))
        wanted = gradients(*dense_flex(*wide[:3], by_distance(wide[3]), mask), wide)
        for got, want in zip(gradients(out, lse, leaves), wanted, strict=True):
            assert_near(got, want)


def test_flex_refusals(site):
    q, k, v, _ = flex_inputs(site, kv_heads=2)
    for error, message, keywords in [
        (ValueError, "4 heads unless enable_gqa=True, got 2", {"enable_gqa": False}),
        (ValueError, "return_lse must be False beside", {"return_lse": True, "return_aux": AuxRequest()}),
        (ValueError, "BlockMask for Sq = 70 and Sk = 150", {"block_mask": banded(site, 70, 140)}),
        (TypeError, "block_mask must be of type BlockMask or None, got Tensor", {"block_mask": q > 0}),
        (TypeError, "return_aux must be of type AuxRequest", {"return_aux": True}),
        (TypeError, "kernel_options must be of type Mapping", {"kernel_options": 64}),
        (ka.UnsupportedError, "max_scores", {"return_aux": AuxRequest(max_scores=True)}),
    ]:
        with pytest.raises(error, match=message):
            flex_attention(q, k, v, **{"enable_gqa": True} | keywords)
