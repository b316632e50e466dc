"""`keen_attn.compat.meta` and `keen_attn.compat.fbgemm` against the HSTU oracle."""

import pytest
import torch
import torch.nn.functional as F

import keen_attn as ka
from compat_tools import differentiate, impose_function
from hstu_problems import LIMITS, Problem, assert_accurate
from keen_attn.compat import _fbgemm_operators, _row_masks, _shared, fbgemm, meta
from oracles.hstu import intervals_mask, nvidia_mask

LENGTHS = [70, 18, 133]


def meta_keywords(site, targets, contexts, reach):
    counts = torch.tensor([9, 0, 20], device=site.device) if targets else None
    return {"num_targets": counts, "contextual_seq_len": contexts, "max_attn_len": reach}


@pytest.mark.parametrize(
    ("targets", "contexts", "reach", "exempt"),
    [(0, 0, 0, 0), (0, 0, 11, 0), (0, 0, 11, 6), (1, 0, 0, 0), (0, 3, 0, 0), (1, 3, 11, 0), (1, 3, 11, 6)],
)
def test_meta_masks(site, targets, contexts, reach, exempt):
    keywords = meta_keywords(site, targets, contexts, reach)
    mask = ka.Targets(keywords["num_targets"], contexts, 1, reach, exempt)
    problem = Problem(site, LENGTHS, mask={"mask": mask}, dims=(64, 32), index_dtype=torch.int64)
    keywords |= {"min_full_attn_seq_len": exempt, "sort_by_length": True, "kernel": "TRITON"}
    problem.verify(
        *differentiate(problem, lambda *qkv: meta.hstu_mha(100, 0.125, *qkv, problem.cu_q, **keywords))
    )


def impose(problem, mask):
    """Give the problem one of the oracle's masks, as an interval for each key."""
    bounds = problem.cu_q.new_zeros(len(problem.q), max(problem.len_k), 2)
    for b, (len_q, len_k) in enumerate(zip(problem.len_q, problem.len_k, strict=True)):
        rows, j = slice(*problem.cu_q[b : b + 2].tolist()), torch.arange(len_k, device=bounds.device)
        seen = mask(b, rows, torch.arange(len_k - len_q, len_k, device=bounds.device)[:, None], j[None])
        bounds[rows, :len_k] = torch.stack([j.expand_as(seen), j + seen], 2)
    problem.options["mask"] = ka.Intervals(bounds)


@pytest.mark.parametrize(
    ("targets", "contexts", "reach", "exempt"),
    [(0, 0, 0, 0), (0, 0, 11, 0), (0, 0, 11, 6), (1, 0, 0, 0), (0, 3, 0, 0), (1, 3, 11, 0), (1, 1, 11, 6)],
)
def test_meta_without_causality(site, targets, contexts, reach, exempt):
    keywords = meta_keywords(site, targets, contexts, reach) | {"min_full_attn_seq_len": exempt}

    def mask(b, rows, p, j):
        shift = max(contexts - 1, 0)
        last = j.shape[1] - shift - (int(keywords["num_targets"][b]) if targets else 0)
        own, other = ((x - shift).clamp(0, last) for x in (p, j))
        near = ((own - other).abs() <= (reach or 999)) | ((own >= last - exempt) & (exempt > 0))
        return (p == j) | ((own != other) & near) | ((p < contexts) & (other < last))

    problem = Problem(site, LENGTHS, mask="full", before=2, spare=(3, 3))
    impose(problem, mask)
    problem.verify(
        *differentiate(problem, lambda *qkv: meta.hstu_mha(100, 0.125, *qkv, problem.cu_q, False, **keywords))
    )


def test_masks_made_of_intervals_notice_bad_counts(site, monkeypatch):
    problem = Problem(site, LENGTHS)
    arguments, counts = (100, 0.125, *problem.inputs[:4], False), problem.cu_q.new_tensor([9, 19, 20])
    with monkeypatch.context() as patch:
        patch.setattr(_row_masks, "may_read", lambda x: False)  # as on a GPU
        spoiled = meta.hstu_mha(*arguments, num_targets=counts).isnan().flatten(1)
    assert spoiled[70:88].all() and not spoiled[:70].any() and not spoiled[88:].any()
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match="must not exceed a sequence's keys, got 0 . 19"):
        meta.hstu_mha(*arguments, num_targets=counts)


class Layer(torch.nn.Module):
    """It reads its longest length from a tensor, as recommenders do."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, q, k, v, offsets):
        return self.attend(q, k, v, offsets, offsets.diff().max().item())


LAYERS = {
    "meta": lambda q, k, v, cu, n: meta.hstu_mha(n, 0.125, q, k, v, cu, max_attn_len=20),
    "fbgemm": lambda q, k, v, cu, n: fbgemm.hstu_attn_varlen_func(
        q, k, v, cu, cu, None, None, n, n, n, window_size=(20, 0), alpha=0.125
    ),
    "packed": lambda q, k, v, cu, n: fbgemm.hstu_attn_qkvpacked_func(
        torch.stack([q, k, v], 1), cu, cu, None, None, n, n, -1, None, None, 1, (20, 0), 0.125
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("tracer", ["export", "symbolic_trace"])
def test_tracers_leave_the_longest_length_open(site, name, tracer):
    layer, sample = Layer(LAYERS[name]), Problem(site, [100, 100, 21]).inputs[:4]
    traced = (
        torch.export.export(layer, sample).module() if tracer == "export" else torch.fx.symbolic_trace(layer)
    )
    problem = Problem(site, LENGTHS, mask={"window": (20, 0)}, scaling_seqlen=133)
    problem.verify(*differentiate(problem, lambda *qkv: traced(*qkv, problem.cu_q)))


@pytest.mark.parametrize(("divisor", "window"), [(1, (133, 0)), (6, (22, 0))])
def test_fbgemm_exports_a_window_from_a_tensor(site, divisor, window):
    def attend(q, k, v, cu, n):
        left = (cu.diff().max() // divisor).item()
        return fbgemm.hstu_attn_varlen_func(
            q, k, v, cu, cu, None, None, n, n, -1, None, None, 1, (left, 0), 0.125
        )

    exported = torch.export.export(Layer(attend), Problem(site, [100, 100, 21]).inputs[:4]).module()
    problem = Problem(site, LENGTHS, mask={"window": window}, scaling_seqlen=133)
    problem.verify(*differentiate(problem, lambda *qkv: exported(*qkv, problem.cu_q)))


def test_fbgemm_compiles_whole_with_constant_lengths(site, fresh_compiler):
    problem = Problem(site, LENGTHS, mask={"window": (20, 0)}, scaling_seqlen=133)
    compiled = torch.compile(LAYERS["fbgemm"], fullgraph=True, dynamic=False, backend="eager")
    problem.verify(compiled(*problem.inputs[:4], 133))


def test_an_exported_window_beside_targets_must_hide_nothing(site):
    def attend(q, k, v, cu, n):
        mask = None, cu[1:] * 0, 1, (cu[1].item(), 0)
        return fbgemm.hstu_attn_varlen_func(q, k, v, cu, cu, None, None, n, n, -1, *mask, 0.125)

    problem = Problem(site, [133, 70, 18], mask={"causal": True}, scaling_seqlen=133)
    exported = torch.export.export(Layer(attend), problem.inputs[:4]).module()
    problem.verify(exported(*problem.inputs[:4]))
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        exported(*Problem(site, LENGTHS).inputs[:4])


@pytest.mark.parametrize("name", LAYERS)
def test_a_batch_without_rows_has_a_longest_length_of_0(site, name):
    layer, (q, k, v, cu) = Layer(LAYERS[name]), Problem(site, LENGTHS).inputs[:4]
    empty = q[:0], k[:0], v[:0], cu * 0
    assert layer(*empty).shape == torch.export.export(layer, empty).module()(*empty).shape == v[:0].shape
    with pytest.raises(ValueError, match="divides the result, so must be at least 1 if there are queries"):
        LAYERS[name](q, k, v, cu, 0)


def test_fbgemm_stays_causal_at_a_longest_length_of_0(site):
    q, k, v, cu = Problem(site, LENGTHS).inputs[:4]
    out = fbgemm.hstu_attn_varlen_func(
        q, k, v, cu * 0, cu * 0, None, None, 0, 0, 9, None, cu[1:] * 0, 1, (-1, 0)
    )
    assert out.shape == v.shape and not out.any()


@pytest.mark.parametrize("by_row", [False, True])
def test_meta_scale_replaces_the_divisor(site, by_row):
    problem = Problem(site, LENGTHS, scaling_seqlen=1)
    scale = torch.linspace(0.1, 2, len(problem.q), device=site.device) if by_row else torch.tensor(0.3)
    out = meta.hstu_mha(200, 0.125, *problem.inputs[:4], attn_scale=scale)
    assert out.dtype == problem.q.dtype
    assert_accurate(
        "out", out, problem.expected(False)[0] * scale.to(site.device).view(-1, 1, 1), problem.cu_q
    )


@pytest.mark.parametrize("options", [(0, 0, 0), (1, 3, 11)], ids=str)
def test_meta_delta(site, options):
    keywords = meta_keywords(site, *options)
    mask = ka.Targets(keywords["num_targets"], options[1], 1, options[2])
    problem = Problem(site, [17] * 3, LENGTHS, {"mask": mask})
    problem.verify(meta.delta_hstu_mha(100, 0.125, *problem.inputs[:3], problem.cu_k, **keywords))


def test_meta_compiles_whole(site, fresh_compiler):
    problem = Problem(site, [17] * 3, LENGTHS)
    compiled = torch.compile(meta.delta_hstu_mha, fullgraph=True, dynamic=True, backend="eager")
    problem.verify(*differentiate(problem, lambda *qkv: compiled(100, 0.125, *qkv, problem.cu_k)))


def test_meta_refusals(site):
    problem = Problem(site, LENGTHS)
    arguments = 100, 0.125, *problem.inputs[:4]
    with pytest.raises(ka.UnsupportedError, match="dropout_pr"):
        meta.hstu_mha(*arguments, True, 0.1)
    problem.verify(meta.hstu_mha(*arguments, True, 0.1, False))  # no dropout outside training
    with pytest.raises(ValueError, match=r"attn_scale must have shape \[\] or \[Tq\] = \[221\], got \[3\]"):
        meta.hstu_mha(*arguments, attn_scale=torch.ones(3))
    with pytest.raises(ValueError, match="delta_q must have equally many rows for each of the 3"):
        meta.delta_hstu_mha(*arguments)


def varlen(problem, q, k, v, *arguments, **keywords):
    longest = max(problem.len_q), max(problem.len_k)
    return fbgemm.hstu_attn_varlen_func(
        q, k, v, problem.cu_q, problem.cu_k, None, None, *longest, *arguments, **keywords
    )


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 3)], ids=str)
def test_fbgemm_windows_and_default_divisor(site, window):
    problem = Problem(site, [30, 18, 60], LENGTHS, {"window": window}, alpha=1.0, scaling_seqlen=60)
    problem.verify(*differentiate(problem, lambda *qkv: varlen(problem, *qkv, -1, None, None, 1, window)))


@pytest.mark.parametrize("name", ["targets", "groups"])
def test_fbgemm_contexts_and_targets(site, name):
    problem = Problem(site, LENGTHS, mask=name)
    targets, contexts, group_size, *_ = problem.options["mask"]
    rest = 100, contexts if name == "groups" else None, targets, group_size, (-1, 0), 0.125
    problem.verify(*differentiate(problem, lambda *qkv: varlen(problem, *qkv, *rest)))


def test_fbgemm_takes_a_negative_count_for_no_contexts(site):
    """The tests of recsys-examples give -1 to a sequence that is all targets."""
    targets, contexts, none = torch.tensor([[70, 4, 0], [-1, 3, -5], [0, 3, 0]], device=site.device)
    problem = Problem(site, LENGTHS, mask={"mask": ka.Targets(targets, none)})
    rest = problem.cu_q, problem.cu_k, None, None, 133, 133, 100, contexts, targets, 1
    problem.verify(
        *differentiate(problem, lambda *qkv: fbgemm.hstu_attn_varlen_func(*qkv, *rest, (-1, 0), 0.125))
    )
    operands = problem.dout, *problem.inputs[:3], *rest[:7], None, None, None, *rest[7:], -1, 0, 0.125
    out, _ = _fbgemm_operators.hstu_varlen_fwd_80(*problem.inputs[:3], *rest, -1, 0, 0.125)
    problem.verify(out, *_fbgemm_operators.hstu_varlen_bwd_80(*operands)[:3])


def with_rab(problem, q, k, v, rab):
    """FBGEMM's causal result. The bias comes before `alpha`, and the last query reads the last key's row."""
    outs = []
    for b, (q_b, k_b, v_b) in enumerate(
        zip(q.split(problem.len_q), k.split(problem.len_k), v.split(problem.len_k), strict=True)
    ):
        first, keys = len(k_b) - len(q_b), len(k_b)
        scores = torch.einsum("ihd,jhd->hij", q_b, k_b) + rab[b, :, first:keys, :keys]
        outs.append(torch.einsum("hij,jhd->ihd", F.silu(0.125 * scores).tril(first), v_b) / 100)
    return torch.cat(outs)


@pytest.mark.parametrize(
    ("len_q", "heads", "has_drab", "compiled"),
    [(LENGTHS, 2, True, False), ([30, 18, 60], 1, True, True), ([30, 18, 60], 2, False, False)],
    ids=str,
)
def test_fbgemm_rab(site, len_q, heads, has_drab, compiled, fresh_compiler):
    problem, function = Problem(site, len_q, LENGTHS), fbgemm.hstu_attn_varlen_func
    function = (
        torch.compile(function, fullgraph=True, dynamic=True, backend="eager") if compiled else function
    )
    rab = 8 * torch.randn(3, heads, 133, 133, generator=torch.Generator().manual_seed(0)).to(problem.q)
    rab[0, :, 70:] = rab[0, :, :, 70:] = torch.nan  # past that sequence's end
    leaves = [x.requires_grad_() for x in (*problem.inputs[:3], rab)]
    wide = [x.detach().double().requires_grad_() for x in leaves]
    rest = None, None, max(len_q), 133, 100, None, None, 1, (-1, 0), 0.125, rab, has_drab
    out, truth = function(*problem.inputs, *rest), with_rab(problem, *wide)
    *grads, drab = torch.autograd.grad(out, leaves, problem.dout, allow_unused=True)
    *wanted, wanted_drab = torch.autograd.grad(truth, wide, problem.dout.double())
    problem.compare([out.detach(), *grads], [truth.detach(), *wanted])
    assert (drab - wanted_drab).norm() <= LIMITS[rab.dtype] * wanted_drab.norm() if has_drab else drab is None


@pytest.mark.parametrize(("len_q", "len_k"), [([20, 41], [20, 41]), ([20, 30], [20, 25])], ids=str)
def test_fbgemm_rab_must_cover_each_sequence(site, len_q, len_k, monkeypatch):
    problem = Problem(site, len_q, len_k)
    arguments, rab = (*problem.inputs, None, None, 40, 40), problem.q.new_ones(2, 1, 40, 40)
    with monkeypatch.context() as patch:
        patch.setattr(_shared, "may_read", lambda x: False)  # as on a GPU
        out = fbgemm.hstu_attn_varlen_func(*arguments, rab=rab)
    assert out[:20].isfinite().all() and out[20:].isnan().all()
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=f"got {len_q[1]} queries and {len_k[1]} keys in sequence 1"):
        fbgemm.hstu_attn_varlen_func(*arguments, rab=rab)


def test_fbgemm_function_mask_compiles_whole(site, fresh_compiler):
    problem = Problem(site, LENGTHS, mask="full")
    func = impose_function(problem)
    compiled = torch.compile(fbgemm.hstu_attn_varlen_func, fullgraph=True, dynamic=True, backend="eager")
    rest = problem.cu_q, problem.cu_k, None, None, 133, 133, 100
    problem.verify(*differentiate(problem, lambda *qkv: compiled(*qkv, *rest, alpha=0.125, func=func)))


@pytest.mark.parametrize("window", [(-1, 0), (20, 3)], ids=str)
def test_fbgemm_function_mask_of_equal_heads_in_a_window(site, window, monkeypatch):
    problem = Problem(site, LENGTHS, mask={"window": window})
    func, rest = impose_function(problem, 3).repeat(2, 1, 1), (100, None, None, 1, window, 0.125)
    problem.verify(*differentiate(problem, lambda *qkv: varlen(problem, *qkv, *rest, func=func)))
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    func[1, 0, 7] += 1
    with pytest.raises(ka.UnsupportedError, match="func whose heads differ"):
        varlen(problem, *problem.inputs[:3], *rest, func=func)


@pytest.mark.parametrize("len_q", [LENGTHS, [69, 30, 60]], ids=str)
@pytest.mark.parametrize("name", ["targets", "groups"])
def test_fbgemm_function_mask_restricts_all_but_contexts(site, name, len_q):
    problem = Problem(site, len_q, LENGTHS, name)
    targets, contexts, group_size, *_ = problem.options["mask"]
    func, contexts = impose_function(problem, 3), contexts if name == "groups" else None
    causal, allowed = (
        nvidia_mask(contexts, targets, group_size),
        intervals_mask(problem.options["mask"].bounds),
    )

    def mask(b, rows, p, j):
        return causal(b, rows, p, j) & (
            allowed(b, rows, p, j) | (p < (0 if contexts is None else contexts[b]))
        )

    impose(problem, mask)
    rest = 100, contexts, targets, group_size, (-1, 0), 0.125
    problem.verify(*differentiate(problem, lambda *qkv: varlen(problem, *qkv, *rest, func=func)))


@pytest.mark.parametrize("has_rab", [False, True])
def test_fbgemm_unused_rows_may_hold_anything(site, has_rab):
    problem = Problem(site, [30, 18, 60], LENGTHS, "causal" if has_rab else "groups")
    cu_q, cu_k = (cu + 5 * torch.arange(4, device=site.device) for cu in (problem.cu_q, problem.cu_k))
    targets, contexts, group_size, *_ = problem.options.get("mask", (None, None, 1))
    rab = torch.randn(3, 2, 133, 133, generator=torch.Generator().manual_seed(0)).to(problem.q)
    used = problem.cu_q.diff(), problem.cu_k.diff()

    def call(q, k, v):
        spread = (
            torch.cat([F.pad(part, (0, 0, 0, 0, 0, 5), value=torch.nan) for part in x.split(lengths)])
            for x, lengths in ((q, problem.len_q), (k, LENGTHS), (v, LENGTHS))
        )
        rest = 60, 133, 100, contexts, targets, group_size, (-1, 0), 0.125, rab if has_rab else None
        parts = fbgemm.hstu_attn_varlen_func(*spread, cu_q, cu_k, *used, *rest).split([35, 23, 65])
        assert not any(part[-5:].any() for part in parts)
        return torch.cat([part[:-5] for part in parts])

    results = differentiate(problem, call)
    if has_rab:
        problem.compare(results[:1], [with_rab(problem, *(x.double() for x in (*problem.inputs[:3], rab)))])
    else:
        problem.verify(*results)


@pytest.mark.parametrize("beside", [False, True])
def test_fbgemm_pages(site, beside, monkeypatch):
    problem = Problem(site, [30, 18, 60], LENGTHS, "targets" if beside else "causal")
    pages = problem.pages(32, beside)
    targets = problem.options["mask"].num_targets if beside else None
    last = (problem.cu_k.diff() - (targets if beside else 0) - 1) % 32 + 1

    def call(q, last):
        k, v = (pages.get(name, torch.full_like(q, torch.nan)) for name in "kv")
        paging = pages["kv_cache"], pages["page_indptr"], pages["page_ids"], last
        return varlen(problem, q, k, v, 100, None, targets, 1, (-1, 0), 0.125, None, False, *paging)

    problem.verify(call(problem.q, last))
    with pytest.raises(ka.UnsupportedError, match="gradients through kv_cache"):
        call(problem.q.clone().requires_grad_(), last)
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match="last_page_lens and page_offsets must give sequence 0"):
        call(problem.q, last - 1)


def test_fbgemm_refusals(site):
    problem = Problem(site, LENGTHS)
    used = problem.cu_q.diff()
    with pytest.raises(ka.UnsupportedError, match="seqused_k with kv_cache.*quant_mode"):
        fbgemm.hstu_attn_varlen_func(*problem.inputs, used, used, 133, 133, kv_cache=problem.k, quant_mode=0)
    for error, message, keywords in [
        (ValueError, r"num_targets need window_size=\(-1, 0\)", {"num_targets": used}),
        (ValueError, "has_drab=True needs a rab", {"has_drab": True}),
        (ValueError, r"rab must .* \[3, 2 or 1, 133, 133\]", {"rab": problem.q.new_ones(3, 2, 70, 133)}),
        (ka.UnsupportedError, "rab with kv_cache", {"rab": problem.q, "kv_cache": problem.k}),
        (ValueError, "need a kv_cache", {"page_ids": used}),
        (ValueError, "kv_cache needs page_offsets", {"kv_cache": problem.k}),
        (TypeError, "scaling_seqlen must be a number", {"scaling_seqlen": None}),  # a call of an older form
    ]:
        with pytest.raises(error, match=message):
            varlen(problem, *problem.inputs[:3], **keywords)
