"""The FlashAttention adapters without a cache, against their oracle."""

from functools import partial
from itertools import pairwise

import pytest
import torch

import keen_attn as ka
from keen_attn.compat import flash_attn, flash_attn_3
from oracles import flash as oracle
from scored_problems import assert_lse, assert_near, normal
from sites import NAN, offsets

BF16 = torch.bfloat16
SHARED_OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.3},
    {"window_size": (7, 3), "softcap": 2.0},
    {"causal": True, "window_size": (9, 20), "softcap": -1.0},
    {"window_size": (-5, 2)},
]
OPTIONS = [
    *((module, options) for module in (flash_attn, flash_attn_3) for options in SHARED_OPTIONS),
    (flash_attn, {"alibi_slopes": (4,), "softcap": 2.0}),
    (flash_attn, {"alibi_slopes": (3, 4), "causal": True}),
    (flash_attn_3, {"attention_chunk": 16}),
    (flash_attn_3, {"attention_chunk": 16, "causal": True, "window_size": (5, -1)}),
]
each_flash_option = pytest.mark.parametrize(
    ("module", "options"), OPTIONS, ids=lambda x: getattr(x, "__name__", str(x)).split(".")[-1]
)


def flash_operands(site, *shapes):
    return [normal(site, *shape, dtype=BF16, seed=seed) for seed, shape in enumerate(shapes)]


def with_slopes(site, options):
    if "alibi_slopes" not in options:
        return options
    return options | {"alibi_slopes": normal(site, *options["alibi_slopes"], learns=False).abs() / 4}


def of_sequence(options, b):
    slopes = options.get("alibi_slopes")
    return options | {"alibi_slopes": slopes[b]} if slopes is not None and slopes.ndim == 2 else options


def assert_flash_lse(module, got, want):
    """The two versions mark an empty row with opposite signs."""
    empty = want == -torch.inf
    assert got.is_contiguous() and torch.equal(
        got == (torch.inf if module is flash_attn else -torch.inf), empty
    )
    assert_lse(got.masked_fill(empty, -torch.inf), want)


def assert_both_passes(got, want, leaves):
    dout = torch.randn(got.shape, generator=torch.Generator().manual_seed(9)).to(got)
    assert got.is_contiguous()
    assert_near(got, want, BF16)
    pairs = zip(*(torch.autograd.grad(x, leaves, dout.to(x.dtype)) for x in (got, want)), strict=True)
    for ours, exact in pairs:
        assert_near(ours, exact.double(), BF16)


@each_flash_option
@pytest.mark.parametrize(("rows", "keys"), [(20, 45), (45, 20)])
def test_flash_padded(site, module, options, rows, keys):
    leaves = flash_operands(site, (3, rows, 4, 64), (3, keys, 2, 64), (3, keys, 2, 64))
    options = with_slopes(site, options)
    out, lse, *rest = module.flash_attn_func(*leaves, **options, return_attn_probs=True)
    assert [x.numel() for x in rest] == ([0] if module is flash_attn else [])
    each = [oracle.attention(*(x[b] for x in leaves), **of_sequence(options, b)) for b in range(3)]
    want, want_lse = map(torch.stack, zip(*each, strict=True))
    assert_flash_lse(module, lse, want_lse)
    assert_both_passes(out, want, leaves)


@each_flash_option
def test_flash_varlen(site, module, options):
    cu_q, cu_k = offsets([30, 4, 25], site.device), offsets([12, 0, 60], site.device)
    q, k, v = leaves = flash_operands(site, (59, 4, 64), (72, 2, 64), (72, 2, 64))
    options = with_slopes(site, options)
    out, lse, *_ = module.flash_attn_varlen_func(
        *leaves, cu_q, cu_k, 30, 60, **options, return_attn_probs=True
    )
    spans = enumerate(zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True))
    each = [
        oracle.attention(q[i:j], k[m:n], v[m:n], **of_sequence(options, b)) for b, ((i, j), (m, n)) in spans
    ]
    assert_flash_lse(module, lse, torch.cat([x[1] for x in each], 1))
    assert_both_passes(out, torch.cat([x[0] for x in each]), leaves)


def test_flash_stacked_operands_take_every_option_by_position(site):
    (qkv,), cu = flash_operands(site, (1, 40, 3, 4, 64)), offsets([40], site.device)
    slopes = normal(site, 4, learns=False).abs() / 4
    rest, q, kv = (0.0, 0.2, True, (9, -1), 3.0, slopes, True), qkv[:, :, 0], qkv[:, :, 1:]
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *rest)[0],
        flash_attn.flash_attn_kvpacked_func(q, kv, *rest)[0],
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], cu, 40, *rest),
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], kv[0], cu, cu, 40, 40, *rest),
    ):
        want, _ = oracle.attention(*qkv[0].unbind(1), *rest[1:-1])
        assert_near(out, want, BF16)
        assert_near(*(torch.autograd.grad(x.sum(), qkv, retain_graph=True)[0] for x in (out, want)), BF16)


def test_flash_3_stacked_operands(site):
    even, grouped = flash_operands(site, (1, 40, 3, 4, 64), (1, 40, 8, 64))
    rest = 0.2, True, None, None, None, (9, -1), 16, 3.0, False
    for qkv, parts in ((even, even[0].unbind(1)), (grouped, grouped[0].split([4, 2, 2], 1))):
        want, _ = oracle.attention(*parts, 0.2, True, (9, -1), 3.0, None, 16)
        assert_both_passes(flash_attn_3.flash_attn_qkvpacked_func(qkv, *rest, 4)[0], want, [qkv])


def test_flash_dropout_is_the_operators(site):
    q, k, v = flash_operands(site, *[(2, 40, 4, 64)] * 3)
    cu = offsets([40, 40], site.device)
    torch.manual_seed(3)
    want = ka.attention(*(x.transpose(1, 2) for x in (q, k, v)), dropout_p=0.3).transpose(1, 2)
    torch.manual_seed(3)
    assert torch.equal(flash_attn.flash_attn_func(q, k, v, 0.3), want)
    torch.manual_seed(3)
    out = flash_attn.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), cu, cu, 40, 40, 0.3)
    assert_near(out, want.flatten(0, 1).double(), BF16)


def assert_shows_weights(shown, out, q, k, v, options):
    """For one sequence. With the identity as values, the oracle's output is its weights."""
    rows, keys = len(q), len(k)
    assert not shown[:, rows:].any() and not shown[:, :, keys:].any()
    if keys == 0:
        return
    identity = torch.eye(keys).to(k)[:, None].expand(-1, k.shape[1], -1)
    weights = oracle.attention(q, k, identity, **options)[0].detach().transpose(0, 1)
    shown = shown[:, :rows, :keys]
    assert_near(shown.abs(), (weights / weights.amax(2, keepdim=True)).nan_to_num(), BF16)
    values = v.double().repeat_interleave(2, 1).transpose(0, 1)
    assert_near(out, ((weights * (shown >= 0)) @ values).transpose(0, 1) / 0.75, BF16)


@pytest.mark.parametrize(
    "options",
    [
        {"softmax_scale": 0.1},
        {"causal": True, "window_size": (9, 20)},
        {"window_size": (7, 3), "softcap": 2.0, "alibi_slopes": (3, 4)},
    ],
    ids=str,
)
def test_flash_shows_the_weights_that_it_dropped(site, options):
    options = with_slopes(site, options)
    q, k, v = flash_operands(site, (3, 20, 4, 64), (3, 130, 2, 64), (3, 130, 2, 64))
    torch.manual_seed(3)
    # Otherwise a call without an LSE is anchored, and sums its weights after rounding them.
    attend = partial(flash_attn.flash_attn_func, q, k, v, 0.25, **options, deterministic=True)
    out, _, shown = attend(return_attn_probs=True)
    assert (shown.shape, shown.dtype, shown.requires_grad) == ((3, 4, 128, 256), BF16, False)
    for b in range(3):
        assert_shows_weights(shown[b], out[b], q[b], k[b], v[b], of_sequence(options, b))
    torch.manual_seed(3)
    assert torch.equal(attend(), out)

    cu_q, cu_k = offsets([30, 4, 25], site.device), offsets([12, 0, 60], site.device)
    q, k, v = flash_operands(site, (59, 4, 64), (72, 2, 64), (72, 2, 64))
    keywords = {"dropout_p": 0.25, "return_attn_probs": True, **options}
    out, _, shown = flash_attn.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 30, 60, **keywords)
    assert shown.shape == (3, 4, 128, 128)
    for b, ((i, j), (m, n)) in enumerate(zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)):
        assert_shows_weights(shown[b], out[i:j], q[i:j], k[m:n], v[m:n], of_sequence(options, b))
    with pytest.raises(ValueError, match="max_seqlen_k must be at least 60, got 59"):
        flash_attn.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 30, 59, **keywords)


def test_flash_3_combines_parts(site):
    q, k, v = flash_operands(site, (2, 20, 4, 64), (2, 45, 2, 64), (2, 45, 2, 64))

    def attend(keys):
        each = [oracle.attention(q[b], k[b, keys], v[b, keys]) for b in range(2)]
        out, lse = (torch.stack(x).detach() for x in zip(*each, strict=True))
        return out, lse.mT

    want, want_lse = attend(slice(None))
    parts = attend(slice(7)), attend(slice(7, None)), (want * NAN, want_lse - torch.inf)
    outs, lses = (torch.stack(x).float() for x in zip(*parts, strict=True))
    out, lse = flash_attn_3.flash_attn_combine(outs, lses)
    torch.testing.assert_close((out, lse), (want.float(), want_lse.float()))
    buffer = torch.empty_like(q)
    assert flash_attn_3.flash_attn_combine(outs, lses, buffer, BF16)[0] is buffer
    assert torch.equal(buffer, out.to(BF16))
    with pytest.raises(ValueError, match=r"lse_partial must have shape \[N, B, Sq, H\]"):
        flash_attn_3.flash_attn_combine(outs, lses.mT)
    with pytest.raises(TypeError, match="out must"):
        flash_attn_3.flash_attn_combine(outs, lses, buffer)


def test_flash_3_takes_its_scheduler_metadata(site):
    q, k, v = flash_operands(site, (2, 1, 4, 64), (2, 32, 2, 64), (2, 32, 2, 64))
    lengths = torch.tensor([5, 32], dtype=torch.int32, device=site.device)
    plan = flash_attn_3.get_scheduler_metadata(2, 1, 32, 4, 2, 64, lengths, BF16, causal=True)
    out = flash_attn_3.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, scheduler_metadata=plan)
    assert_near(out[0], oracle.attention(q[0], k[0, :5], v[0, :5])[0], BF16)


def test_flash_3_adds_the_product_of_qv(site):
    leaves = flash_operands(site, (1, 20, 4, 64), (1, 45, 1, 64), (1, 45, 1, 128), (1, 20, 4, 128))
    q, k, v, qv = (x[0] for x in leaves)
    cu = offsets([20], site.device), offsets([45], site.device)
    for call in (
        lambda: flash_attn_3.flash_attn_func(*leaves[:3], None, True, leaves[3])[0],
        lambda: flash_attn_3.flash_attn_varlen_func(q, k, v, *cu, 20, 45, None, None, None, True, qv),
    ):
        assert_both_passes(call(), oracle.attention(q, k, v, causal=True, qv=qv)[0], leaves)


@pytest.mark.parametrize("options", [{"causal": True}, {"attention_chunk": 8}], ids=str)
def test_flash_3_unused_rows_may_hold_anything(site, options):
    cu, used = offsets([30, 20], site.device), torch.tensor([[21, 20], [30, 9]], device=site.device)
    q, k, v = leaves = flash_operands(site, *[(50, 4, 64)] * 3)
    q.data[21:30] = k.data[39:] = v.data[39:] = NAN
    out = flash_attn_3.flash_attn_varlen_func(q, k, v, cu, cu, 30, 30, *used, **options)
    first, _ = oracle.attention(q[:21], k[:30], v[:30], **options)
    second, _ = oracle.attention(q[30:], k[30:39], v[30:39], **options)
    assert_both_passes(out, torch.cat([first, first.new_zeros(9, 4, 64), second]), leaves)


def test_flash_takes_a_window_in_a_tensor(site):
    q, k, v = flash_operands(site, *[(1, 30, 4, 64)] * 3)
    want, _ = oracle.attention(q[0], k[0], v[0], window_size=(4, 2))
    assert_near(flash_attn.flash_attn_func(q, k, v, window_size=torch.tensor([4, 2]))[0], want, BF16)


def test_flash_compiles_into_one_graph(site, fresh_compiler):
    options = with_slopes(site, {"alibi_slopes": (4,), "causal": True, "window_size": (9, -1)})
    compiled = torch.compile(flash_attn.flash_attn_func, fullgraph=True, dynamic=True, backend="aot_eager")
    leaves = flash_operands(site, (1, 20, 4, 64), (1, 45, 2, 64), (1, 45, 2, 64))
    want, _ = oracle.attention(*(x[0] for x in leaves), **options)
    assert_both_passes(compiled(*leaves, **options)[0], want, leaves)


@pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["2", "3"])
@pytest.mark.parametrize(("causal", "softcap"), [(1, 0.0), (None, 2.0), (0, False)])
def test_flash_takes_the_originals_flags_and_a_tensor_scale(site, module, causal, softcap):
    leaves, cu = flash_operands(site, *[(20, 4, 64)] * 3), offsets([20], site.device)
    keywords = {"causal": causal, "softcap": softcap, "deterministic": 0, "return_attn_probs": None}
    for scale in (torch.tensor(0.25), torch.tensor([0.25], device=site.device)):
        for out in (
            module.flash_attn_func(*(x[None] for x in leaves), softmax_scale=scale, **keywords)[0],
            module.flash_attn_varlen_func(*leaves, cu, cu, 20, 20, softmax_scale=scale, **keywords),
        ):
            want, _ = oracle.attention(*leaves, causal=bool(causal), softcap=softcap, softmax_scale=0.25)
            assert_both_passes(out, want, leaves)


def test_flash_refusals(site):
    q, k, v = flash_operands(site, *[(2, 8, 4, 64)] * 3)
    for module, error, message, keywords in [
        (flash_attn, ValueError, "alibi_slopes must have shape", {"alibi_slopes": q[0, 0, :3, 0]}),
        (flash_attn, ValueError, "dropout_p must be from 0 to 1", {"dropout_p": 2}),
        (flash_attn, TypeError, "window_size must be a pair", {"window_size": 5}),
        (flash_attn, TypeError, "causal must be a bool, got tuple", {"causal": (-1, 0)}),
        (flash_attn, TypeError, "softmax_scale must be a number", {"softmax_scale": "1"}),
        (flash_attn, ValueError, r"v must have shape \[B, Sk, Hk, Dv\]", {"v": v[:, 1:]}),
        (flash_attn_3, ka.UnsupportedError, "k_descale", {"k_descale": q[:, 0, :, 0]}),
        (flash_attn_3, ka.UnsupportedError, "FP8 products", {"q": q.detach().to(torch.float8_e4m3fn)}),
        (flash_attn_3, ValueError, "qv must have shape", {"qv": q[..., :32]}),
        (flash_attn_3, ValueError, "attention_chunk must be at least 0", {"attention_chunk": -1}),
    ]:
        with pytest.raises(error, match=message):
            module.flash_attn_func(**{"q": q, "k": k, "v": v} | keywords)
    with pytest.raises(ValueError, match=r"qkv must have shape \[T, 3, H, D\]"):
        flash_attn.flash_attn_varlen_qkvpacked_func(q, offsets([2], site.device), 2)
    with pytest.raises(ValueError, match="num_heads_q must leave"):
        flash_attn_3.flash_attn_qkvpacked_func(q, num_heads_q=1)


def test_flash_3_checks_the_used_rows(site, monkeypatch):
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    operands, cu = flash_operands(site, *[(9, 4, 64)] * 3), offsets([4, 5], site.device)
    with pytest.raises(ValueError, match="seqused_k must be from 0 to the 5 rows .* sequence 1, got 6"):
        flash_attn_3.flash_attn_varlen_func(*operands, cu, cu, 5, 5, seqused_k=cu.new_tensor([4, 6]))
