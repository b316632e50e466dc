"""`ka.attention_paged` where the values are a view of the keys, which has kernels of its own."""

import random

import pytest
import torch

from behaviour.bad_metadata import assert_spoiled
from behaviour.paged_bad_metadata import assert_reported_once
from behaviour.paged_values import BANDS, MIXED
from keen_attn.kernels.launch import dense_mla
from paged_problems import E4M3, Paged
from sites import NAN
from softmax_oracle import CASES


@pytest.fixture(params=[11, 70], ids=["few heads", "many heads"])
def heads(request):
    return request.param


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(dense_mla, "_PIECE_KEYS", 192)


def latent(site, len_q, len_k, heads, width=576, **keywords):
    return Paged(site, len_q, len_k, heads=(heads, 1), dims=(width, 512), mla=True, **keywords)


def with_cache(problem, cache):
    return problem.call(k_cache=cache, v_cache=cache[..., :512])


@pytest.mark.parametrize("band", BANDS)
def test_mla_with_mixed_requests_and_spare_rows(site, heads, band):
    sink = torch.linspace(-3, 9, heads, device=site.device)
    latent(
        site, [1, 3, 0, 4, 2], [300, 67, 40, 2, 0], heads, before=1, spare=1, sink=sink, **BANDS[band]
    ).check()


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 576), (torch.bfloat16, 512)], ids=str)
def test_mla_with_a_prompt(site, heads, dtype, width):
    latent(site, *MIXED, heads, width, dtype=dtype).check()


@pytest.mark.parametrize("case", CASES)
def test_mla_of_hard_inputs(site, heads, case):
    """They include offsets in the keys and values, peaked rows and huge logits."""
    q, k, _, _ = CASES[case](400, 576, torch.bfloat16)
    operands = [(q[None, -heads:], k[:, None], k[:, None, :512])]
    problem = latent(site, [1], [400], heads, operands=operands)
    problem.verify(problem.call())


@pytest.mark.parametrize("seed", range(8))
def test_mla_of_random_batches(site, heads, short_pieces, seed):
    draw = random.Random(seed)
    len_q = [draw.choice([0, 1, 1, 1, 2, 3]) for _ in range(draw.randint(1, 4))]
    len_k = [draw.choice([0, 48, 96, 192, draw.randint(0, 20), draw.randint(0, 700)]) for _ in len_q]
    window = draw.choice([None, (draw.randint(0, 300), draw.randint(0, 4))])
    layout = {"page_size": 2 ** draw.randint(0, 7), "before": draw.randint(0, 1), "spare": draw.randint(0, 1)}
    problem = latent(
        site, len_q, len_k, heads, seed=seed, causal=draw.random() < 0.7, window=window, **layout
    )
    problem.check(deterministic=seed % 2 == 0)


def test_mla_of_more_queries_than_a_launch_takes(site, heads, monkeypatch):
    monkeypatch.setattr(dense_mla, "MOST_QUERIES", 3)
    latent(site, [1, 4, 1], [120, 9, 30], heads, spare=1, scale=-0.05).check()


def test_mla_of_a_request_has_the_same_bits_in_any_batch(site, heads, short_pieces):
    problem = latent(site, [1, 2, 1], [170, 385, 500], heads)
    whole = problem.call(deterministic=True, return_lse=True)
    problem.verify(whole)
    for b in (1, 2):
        own = {name: problem.arguments[name][b : b + 1] for name in ("seqlens_k", "block_table")}
        rows, offsets = problem.rows(b), problem.cu_seqlens_q[b : b + 2] - problem.cu_seqlens_q[b]
        part = problem.call(
            q=problem.q[rows], cu_seqlens_q=offsets, **own, deterministic=True, return_lse=True
        )
        assert all(torch.equal(x, y[rows]) for x, y in zip(part, whole, strict=True))


def test_mla_keeps_nan_to_its_rows(site, heads):
    problem = latent(site, [1, 1, 1], [40, 300, 42], heads)
    problem.q[1, 0, 0], problem.k_cache[problem.block_table[2, 0]] = NAN, NAN
    out, lse = problem.call(return_lse=True)
    spoiled = torch.zeros_like(lse, dtype=torch.bool)
    spoiled[1, 0] = spoiled[2] = True
    assert torch.equal(lse.isnan(), spoiled) and torch.equal(out.isnan(), spoiled[..., None].expand_as(out))


def test_mla_with_any_strides_and_index_dtypes(site, heads):
    problem = latent(site, [1, 2], [70, 35], heads, index_dtype=torch.int64)
    problem.block_table = problem.block_table.T.contiguous().T
    problem.seqlens_k = problem.seqlens_k.int().repeat_interleave(2)[::2]
    problem.q = torch.stack([problem.q] * 3, 1)[:, 1]
    problem.verify(want := problem.call(out=problem.q.new_full((3, heads, 513), NAN)[..., :512]))
    cache = problem.k_cache
    padded = torch.nn.functional.pad(cache.flatten(1), (0, 8), value=NAN)[:, :-8].view(cache.shape)
    for other in (padded, cache.transpose(0, 1).contiguous().transpose(0, 1)):
        assert torch.equal(with_cache(problem, other), want)


def test_mla_without_a_table(site, heads):
    latent(site, [1, 2], [100, 33], heads, table=False, page_size=100).check()


def test_mla_over_a_page_more_than_four_gigabytes_into_the_cache(site, heads):
    """Memory that is never touched costs a CPU nothing."""
    problem = latent(site, [1], [13], heads)
    want, far = problem.call(), problem.k_cache.new_empty(2**32 // (16 * 1152) + 2, 16, 1, 576)
    far[-1], problem.block_table[0, 0] = problem.k_cache[problem.block_table[0, 0]], len(far) - 1
    assert torch.equal(with_cache(problem, far), want)


def test_separate_values_laid_out_like_a_view(site):
    problem = latent(site, [1], [50], 16)
    view, separate = problem.v_cache, (-problem.k_cache)[..., :512]
    for problem.v_cache in (view, separate, view):
        problem.check()


@pytest.mark.parametrize("options", [{"softcap": 1.5}, {"cache_dtype": E4M3}], ids=["soft cap", "e4m3"])
def test_mla_with_what_only_the_decoding_sweep_has(site, options):
    latent(site, [1, 2], [70, 131], 16, **options).check()


@pytest.mark.parametrize(
    ("name", "place", "value", "rows"),
    [
        ("block_table", (1, 0), -1, slice(1, 3)),
        ("block_table", (1, 6), 2**32 + 1, slice(1, 3)),
        ("seqlens_k", 1, -1, slice(1, 3)),
        ("seqlens_k", 1, 129, slice(1, 3)),
        ("cu_seqlens_q", 2, 999, slice(1, 4)),
    ],
    ids=str,
)
def test_bad_metadata_spoils_its_requests_alone_in_mla(site, name, place, value, rows):
    problem = latent(site, [1, 2, 1], [20, 100, 30], 16, index_dtype=torch.int64, return_lse=True)
    sound = problem.call()
    getattr(problem, name)[place] = value
    for got, want in zip(problem.call(), sound, strict=True):
        assert_spoiled([got], [want], rows)
    assert_reported_once(site, f"at sequence 1,.*{name}", latent(site, [1], [5], 16))


def test_mla_ignores_the_pages_that_a_window_has_passed(site, heads):
    problem = latent(site, [2, 0], [150, 20], heads, window=(20, 0))
    want = problem.call()
    problem.block_table[0, :8], problem.seqlens_k[1] = -1, -5
    assert torch.equal(problem.call(), want)
