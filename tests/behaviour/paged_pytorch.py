"""`ka.attention_paged` with PyTorch's features, and with bad metadata that is checked."""

import pytest
import torch

import keen_attn as ka
from behaviour.tensor_kinds import assert_equal, negated, variants, wrapped
from keen_attn.ops import registrar
from paged_problems import E4M3, Paged
from sites import NAN

_LENGTHS = [1, 5, 2], [40, 21, 70]


@pytest.mark.parametrize("return_lse", [False, True])
def test_a_given_output_is_overwritten(site, return_lse):
    problem = Paged(site, *_LENGTHS, before=1, spare=2)
    buffer = problem.q.new_full((len(problem.q), 2, 4, 64), NAN)
    for _ in range(2):
        out = buffer.fill_(NAN)[:, 1]
        results = problem.call(out=out, return_lse=return_lse)
        assert (results[0] if return_lse else results) is out and buffer[:, 0].isnan().all()
        problem.verify(results)
    with pytest.raises(ValueError, match="out must not overlap q"):
        problem.call(out=problem.q, return_lse=return_lse)


def test_a_repeated_call_reads_its_own_tensors_and_lengths(site, monkeypatch):
    Paged(site, *_LENGTHS).check()
    monkeypatch.delattr(registrar.Call, "__init__")
    Paged(site, [6, 1, 1], [70, 33, 20], seed=1).check()


def test_there_is_no_autograd(site):
    problem = Paged(site, *_LENGTHS)
    problem.q.requires_grad_()
    problem.verify(out := problem.call())
    assert not out.requires_grad


@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=["bf16", "e4m3"])
def test_autocast_casts_the_queries(site, cache_dtype):
    problem = Paged(site, *_LENGTHS, cache_dtype=cache_dtype)
    with torch.autocast(site.device, torch.bfloat16):
        out = problem.call(q=problem.q.float())
    problem.verify(out)


@pytest.mark.parametrize("kind", [wrapped, negated])
def test_any_kind_of_tensor(site, kind):
    scales, sink = torch.tensor([0.5, 2.0], device=site.device), torch.arange(4.0, device=site.device)
    problem = Paged(site, *_LENGTHS, cache_dtype=E4M3, k_scale=scales, sink=sink, deterministic=True)
    for name, (odd, plain) in variants(problem.arguments | {"out": torch.zeros_like(problem.q)}, kind):
        assert_equal(problem.call(**odd), problem.call(**plain), name)


@pytest.mark.parametrize("options", [{}, {"return_lse": True, "softcap": 1.5}], ids=["plain", "scored"])
def test_one_compiled_graph_serves_every_batch(site, options, fresh_compiler):
    compiled = torch.compile(ka.attention_paged, fullgraph=True, dynamic=True, backend="aot_eager")
    # In the first batch no two sizes coincide, or the compiler would take them for one.
    for step, lengths in enumerate([([1, 7, 3, 1, 1], [40, 21, 90, 5, 9]), ([2, 9, 1], [5, 200, 70])]):
        problem = Paged(site, *lengths, softcap=options.get("softcap"))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = problem.call(compiled, out=torch.full_like(problem.q, NAN), **options)
        problem.verify(results)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("cu_seqlens_q", 1, 7, "cu_seqlens_q must not fall, got 7 then 6"),
        ("cu_seqlens_q", 0, -1, "cu_seqlens_q must not be negative"),
        ("cu_seqlens_q", 3, 9, "cu_seqlens_q must end within the 8 rows of q"),
        ("seqlens_k", 1, -1, "seqlens_k must not be negative, got -1 for sequence 1"),
        ("seqlens_k", 2, 97, "seqlens_k must not exceed the 96 keys .* got 97 for sequence 2"),
        (
            "block_table",
            (0, 2),
            -1,
            r"block_table must name pages of the cache, in \[0, 12\), got -1 at \[0, 2\]",
        ),
        ("block_table", (2, 0), 12, r"block_table must name pages .* got 12 at \[2, 0\]"),
    ],
)
def test_wrong_metadata_is_refused(site, monkeypatch, name, place, value, message):
    if site.backend != "torch":
        monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    problem = Paged(site, *_LENGTHS)
    problem.call()
    getattr(problem, name)[place] = value
    with pytest.raises(ValueError, match=message):
        problem.call()


def test_a_length_past_its_one_page_is_refused(site, monkeypatch):
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    problem = Paged(site, *_LENGTHS, table=False, page_size=70)
    problem.seqlens_k[1] = 71
    with pytest.raises(ValueError, match="must not exceed the 70 keys that a page holds, got 71"):
        problem.call()
