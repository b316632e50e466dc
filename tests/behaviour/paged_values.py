"""The results of `ka.attention_paged`."""

import random

import pytest
import torch

import keen_attn as ka
from paged_problems import E4M3, Paged
from sites import NAN
from softmax_oracle import CASES

MIXED = [1, 3, 0, 70, 1, 2], [200, 67, 40, 150, 1, 0]  # decoding, drafts, prefill, and empty things
BANDS = {
    "causal": {},
    "full": {"causal": False},
    "lookback": {"window": (37, 0)},
    "window": {"causal": False, "window": (20, 9)},
    "lookahead": {"causal": False, "window": (None, 2)},
    "diagonal": {"window": (0, 0)},
}


def floats(site, *values):
    return torch.tensor(values, dtype=torch.float32, device=site.device)


@pytest.mark.parametrize("band", BANDS)
def test_decoding_and_prefill_in_one_call(site, band):
    Paged(site, *MIXED, before=2, spare=3, **BANDS[band]).check()


@pytest.mark.parametrize("page_size", [1, 2, 8, 64, 256])
def test_page_sizes(site, page_size):
    problem = Paged(site, [1, 5], [300, 70], page_size=page_size)
    problem.verify(problem.call())


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (9, 3), (8, 1), (40, 2)], ids=str)
def test_groups_of_heads(site, heads):
    Paged(site, [1, 4, 19], [90, 33, 19], heads=heads).check()


@pytest.mark.parametrize(
    ("dtype", "dims"), [(torch.float16, (64, 64)), (torch.bfloat16, (128, 128))], ids=str
)
def test_dtypes_and_head_sizes(site, dtype, dims):
    Paged(site, [1, 20], [130, 45], dtype=dtype, dims=dims).check()


def test_dense_mla(site):
    Paged(site, [1, 2], [70, 131], heads=(16, 1), dims=(576, 512), mla=True, page_size=64, scale=0.07).check()


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.2])
def test_scales_of_any_sign(site, scale):
    Paged(site, [1, 5], [80, 30], scale=scale).check()


def test_more_queries_than_keys(site):
    Paged(site, [9, 4], [3, 0]).check()


@pytest.mark.parametrize("lengths", [([], []), ([0, 0], [5, 0]), ([2, 1], [0, 0])], ids=str)
@pytest.mark.parametrize("spare", [0, 2])
def test_empty_things(site, lengths, spare):
    problem = Paged(site, *lengths, spare=spare)
    problem.check()
    problem.k_cache, problem.v_cache = problem.k_cache[:0], problem.v_cache[:0]
    problem.block_table = problem.block_table[:, :0]
    problem.seqlens_k.zero_()
    problem.check()


@pytest.mark.parametrize("page_size", [128, 100])
def test_one_partly_used_page_for_each_request(site, page_size):
    Paged(site, [1, 1, 1, 1], [32, 64, 96, 48], table=False, page_size=page_size).check()


def test_pages_that_two_requests_share(site):
    problem = Paged(site, [1, 6, 1], [100, 70, 64])
    problem.block_table[1:, :4] = problem.block_table[0, :4]
    problem.check()


def test_a_page_more_than_two_gigabytes_into_the_cache(site):
    """Memory that is never touched costs a CPU nothing."""
    problem = Paged(site, [1, 3], [16, 9], heads=(2, 1))
    want, far = problem.call(), torch.empty(2**19 + 2, 2, 16, 1, 64, dtype=torch.bfloat16, device=site.device)
    for b, page in enumerate((len(far) - 1, 0)):
        own = problem.block_table[b, 0]
        far[page, 0], far[page, 1] = problem.k_cache[own], problem.v_cache[own]
        problem.block_table[b, 0] = page
    assert far[-1].data_ptr() - far.data_ptr() > 2**31
    assert torch.equal(problem.call(k_cache=far[:, 0], v_cache=far[:, 1]), want)


def test_an_unaligned_output_for_decoding_and_prefill(site):
    problem = Paged(site, [1, 40], [20, 50])
    problem.verify(problem.call(out=problem.q.new_full((41, 4, 65), NAN)[..., :64]))


def test_a_long_context(site):
    Paged(site, [1, 2], [2500, 1100], heads=(2, 1)).check()


def test_a_long_request_among_hundreds_of_short_and_empty_ones(site):
    """The window starts within a tile of keys, and most blocks have a split of it."""
    len_q, len_k = [0, 0, 0, 1] * 40, [9, 0, 3, 20] * 40
    len_q[70], len_k[70] = 19, 2000
    Paged(site, len_q, len_k, before=2, spare=3, window=(1603, 0)).check()


def test_nan_stays_in_its_request(site):
    problem = Paged(site, [1, 2, 1], [40, 41, 42])
    want, page = problem.call(), problem.block_table[1, 0]
    problem.k_cache[page], problem.v_cache[page] = NAN, NAN
    got, lse = problem.call(return_lse=True)
    assert got[1:3].isnan().all() and lse[1:3].isnan().all() and torch.equal(got[::3], want[::3])


@pytest.mark.parametrize("queries", [1, 40])
def test_a_query_of_nan_does_not_pass_for_one_without_keys(site, queries):
    problem = Paged(site, [queries], [1300])
    problem.q[0, 0, 0] = NAN
    out, lse = problem.call(return_lse=True)
    assert out[0, 0].isnan().all() and lse[0, 0].isnan() and lse.isnan().sum() == 1


def test_known_values_in_an_e4m3_cache(site):
    """The keys are 1 and 0, and the values 4 and 0."""
    q, k, v = torch.zeros(1, 1, 64), torch.zeros(2, 1, 64), torch.zeros(2, 1, 64)
    q[0, 0, 0], k[0, 0, 0], v[0, 0, 0] = 1, 4, 8
    problem = Paged(site, [1], [2], heads=(1, 1), cache_dtype=E4M3, operands=[(q, k, v)], scale=1.0)
    for k_scale, v_scale in ((0.25, 0.5), (floats(site, 0.25), floats(site, 0.5))):
        out, lse = problem.call(k_scale=k_scale, v_scale=v_scale, return_lse=True)
        assert out[0, 0, 0].item() == torch.tensor(2.924234).bfloat16().item() and not out[..., 1:].any()
        assert lse.item() == pytest.approx(1.313262, abs=2e-6)


@pytest.mark.parametrize("scales", ["none", "numbers", "tensors", "one of each"])
def test_e4m3_caches(site, scales):
    k_scale, v_scale = {
        "none": (None, None),
        "numbers": (0.7, 3),
        "tensors": (floats(site, 0.7, 9, 1.9)[::2], floats(site, 0.011, 40)),
        "one of each": (1.3, floats(site, 0.6).expand(2)),
    }[scales]
    Paged(site, *MIXED, cache_dtype=E4M3, k_scale=k_scale, v_scale=v_scale).check()


@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=["bf16", "e4m3"])
def test_a_short_prompt_over_a_long_context(site, cache_dtype):
    """The decoding kernel takes it, so as to split its keys."""
    Paged(site, [70, 1], [2100, 90], cache_dtype=cache_dtype).check()


@pytest.mark.parametrize("queries", [1, 40])
def test_every_e4m3_code_is_read_exactly(site, queries):
    """As a value it is the output, and as a key it is the LSE of a query that has a single 1."""
    codes = torch.arange(256, dtype=torch.uint8).view(E4M3).float().nan_to_num().view(4, 1, 1, 64)
    operands = [(torch.eye(64).expand(queries, 64, 64), v, v) for v in codes]
    options = {"heads": (64, 1), "cache_dtype": E4M3, "causal": False, "scale": 1.0}
    out, lse = Paged(site, [queries] * 4, [1] * 4, operands=operands, **options).call(
        return_lse=True, deterministic=True
    )
    codes = codes[:, 0].repeat_interleave(queries, 0)
    assert torch.equal(out.float().cpu(), codes.expand_as(out))
    torch.testing.assert_close(lse.cpu(), codes[:, 0], rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("band", ["causal", "lookback"])
def test_long_prompts_over_an_e4m3_cache(site, band):
    """They have more tiles of keys than a ring has stages, and the heads' scales have any sign."""
    scales = {"k_scale": floats(site, 0.7, -1.9, 0), "v_scale": floats(site, 0.011, 40, -1)}
    lengths = [150, 1, 33], [900, 70, 20]
    Paged(site, *lengths, heads=(6, 3), cache_dtype=E4M3, spare=2, **scales, **BANDS[band]).check(
        deterministic=True
    )


@pytest.mark.parametrize(
    ("dtype", "dims", "page_size"),
    [
        (torch.bfloat16, (128, 128), 16),
        (torch.float16, (96, 96), 256),
        (torch.bfloat16, (32, 48), 16),
        (torch.bfloat16, (192, 128), 64),
        (torch.bfloat16, (256, 256), 16),
    ],
    ids=str,
)
def test_head_sizes_of_prompts_over_an_e4m3_cache(site, dtype, dims, page_size):
    layout = {"dtype": dtype, "dims": dims, "page_size": page_size}
    Paged(site, [140, 2, 40], [600, 70, 41], cache_dtype=E4M3, k_scale=0.7, v_scale=3, **layout).check(
        deterministic=True
    )


@pytest.mark.parametrize("layout", [{}, {"table": False, "page_size": 171}], ids=["pages", "no table"])
def test_prompts_over_an_e4m3_cache_take_a_score_mod_and_a_sink(site, layout):
    slopes, past = floats(site, 0.05, -0.01), torch.tensor([100, 7, 46], device=site.device)

    def alibi(score, b, h, i, j):
        return score + slopes[h] * (j - i - past[b])

    options = {"k_scale": floats(site, 0.7, 1.9), "score_mod": alibi, "sink": floats(site, 4, -1)}
    problem = Paged(site, [70, 2, 35], [170, 9, 81], heads=(2, 2), cache_dtype=E4M3, **options, **layout)
    problem.check(deterministic=True)


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_a_code_of_nan_stays_in_its_prompt(site, name):
    problem = Paged(site, [40, 40], [60, 70], heads=(2, 1), cache_dtype=E4M3)
    want = problem.call(return_lse=True, deterministic=True)[0]
    getattr(problem, name).view(torch.uint8)[problem.block_table[1, 0], 3, 0, 5] = 0xFF
    got = problem.call(return_lse=True, deterministic=True)[0]
    assert got[40:, :, 5].isnan().all() and torch.equal(got[:40], want[:40])


def test_a_prompt_over_an_e4m3_cache_has_the_same_bits_in_any_batch(site):
    def rows(len_q, len_k, place):
        operands = Paged(site, len_q, len_k, seed=1).operands
        operands.insert(place, own)
        lengths = ([len(x[i]) for x in operands] for i in (0, 1))
        problem = Paged(site, *lengths, operands=operands, seed=place, cache_dtype=E4M3)
        return [x[problem.rows(place)] for x in problem.call(deterministic=True, return_lse=True)]

    (own,) = Paged(site, [33], [400]).operands
    alone = rows([], [], 0)
    for others in (([140], [700], 1), ([1] * 7, [90] * 7, 3)):
        assert all(map(torch.equal, rows(*others), alone)), others


@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=["bf16", "e4m3"])
def test_a_soft_cap_meets_the_scaled_score(site, cache_dtype):
    scales = {"k_scale": floats(site, 2, 5)} if cache_dtype else {}
    Paged(site, *MIXED, cache_dtype=cache_dtype, softcap=1.5, **scales).check()


@pytest.mark.parametrize("band", ["causal", "lookback"])
def test_a_score_mod_sees_each_coordinate(site, band):
    def alibi(score, b, h, q_idx, kv_idx):
        return score + slopes[h] * (kv_idx - q_idx - past[b])

    problem, slopes = Paged(site, *MIXED, score_mod=alibi, **BANDS[band]), floats(site, 0.5, 0.1, 0.02, -0.01)
    past = problem.seqlens_k - problem.cu_seqlens_q.diff().int()
    problem.check()
    slopes = slopes.flip(0)
    problem.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sink(site, dtype):
    problem = Paged(site, *MIXED, spare=1, sink=floats(site, 4, -1, -torch.inf, 9).to(dtype))
    problem.check()
    problem.verify(problem.call())


@pytest.mark.parametrize("case", CASES)
def test_hard_inputs_when_decoding_and_in_prefill(site, case):
    """They include offsets in the keys and values, peaked rows and huge logits."""
    q, k, v, _ = (x[:, None] for x in CASES[case](160, 128, torch.bfloat16))
    operands = [(q[-1:], k, v), (q[-20:], k, v)]
    problem = Paged(site, [1, 20], [160, 160], heads=(1, 1), dims=(128, 128), operands=operands)
    problem.verify(problem.call())


def test_any_strides_and_index_dtypes(site):
    problem = Paged(site, *MIXED, index_dtype=torch.int64)
    problem.q = torch.stack([problem.q] * 3, 1)[:, 1]
    by_head = torch.stack([problem.k_cache, problem.v_cache], 1).transpose(2, 3).contiguous().transpose(2, 3)
    problem.k_cache, problem.v_cache = by_head.unbind(1)
    problem.block_table = problem.block_table.T.contiguous().T
    problem.seqlens_k = problem.seqlens_k.int().repeat_interleave(2)[::2]
    problem.check()
    problem.q, problem.v_cache = (x.mT.contiguous().mT for x in (problem.q, problem.v_cache))
    problem.check()


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(site, seed):
    draw = random.Random(seed)
    len_q = [draw.choice([0, 1, 1, 1, 2, 5, 33]) for _ in range(draw.randint(1, 6))]
    len_k = [draw.choice([0, n, n + draw.randint(0, 20), n + draw.randint(0, 260)]) for n in len_q]
    layout = {"page_size": 2 ** draw.randint(0, 7), "heads": draw.choice([(2, 2), (4, 1), (6, 2)])}
    rows = {"before": draw.randint(0, 2), "spare": draw.randint(0, 2)}
    window = draw.choice([None, (draw.randint(0, 100), draw.randint(0, 4))])
    problem = Paged(
        site, len_q, len_k, seed=seed, causal=draw.random() < 0.7, window=window, **layout, **rows
    )
    problem.check(deterministic=draw.random() < 0.5)


@pytest.mark.parametrize("length", [50, 1300])
def test_a_request_has_the_same_bits_in_any_batch(site, length):
    def first_row(len_q, len_k, place):
        operands = Paged(site, len_q, len_k, heads=(2, 1), seed=1).operands
        operands.insert(place, own)
        lengths = ([len(x[i]) for x in operands] for i in (0, 1))
        problem = Paged(site, *lengths, heads=(2, 1), operands=operands, seed=place)
        return [x[problem.rows(place)] for x in problem.call(deterministic=True, return_lse=True)]

    (own,) = Paged(site, [1], [length], heads=(2, 1)).operands
    alone = first_row([], [], 0)
    for others in (([9], [9], 0), ([9], [9], 1), ([140], [1500], 1), ([1] * 7, [length + 9] * 7, 3)):
        assert all(map(torch.equal, first_row(*others), alone)), others


def test_the_width_of_the_table_changes_no_bit(site, short_chunks):
    problem = Paged(site, [4], [230], heads=(32, 2))
    tables = problem.block_table, torch.nn.functional.pad(problem.block_table, (0, 8))
    assert torch.equal(*(problem.call(deterministic=True, block_table=table) for table in tables))


def test_it_agrees_with_packed_attention(site):
    problem = Paged(site, *MIXED, window=(50, 0))
    q, k, v = (torch.cat(x).to(problem.q) for x in zip(*problem.operands, strict=True))
    cu_k = torch.nn.functional.pad(problem.seqlens_k.cumsum(0), (1, 0))
    problem.verify(
        ka.attention_packed(q, k, v, problem.cu_seqlens_q, cu_k, **problem.options, backend="torch")
    )
