"""HSTU's results over masks, shapes and awkward inputs."""

import random

import pytest
import torch

import keen_attn as ka
from hstu_problems import KINDS, MASKS, TARGETS, Problem, assert_accurate
from sites import NAN, offsets

RAGGED = [1, 0, 63, 64, 65, 3, 127, 129, 0, 193, 7, 385, 15, 16]


@pytest.mark.parametrize("mask", MASKS)
def test_ragged_self_attention(site, mask):
    Problem(site, RAGGED, mask=mask).check()


@pytest.mark.parametrize("mask", MASKS)
def test_fewer_queries_than_keys_with_grouped_heads(site, mask):
    Problem(site, [1, 40, 0, 129, 5, 200, 3], [300, 41, 90, 450, 5, 200, 77], mask, heads=(6, 2)).check()


@pytest.mark.parametrize("mask", MASKS)
def test_more_queries_than_keys(site, mask):
    Problem(site, [300, 41, 90, 450, 20], [1, 40, 0, 129, 9], mask, heads=(3, 1)).check()


@pytest.mark.parametrize("seed", range(24))
def test_random_batches(site, seed):
    rng = random.Random(seed)
    mask = MASKS[seed % len(MASKS)]
    len_k = [rng.choice([0, rng.randint(1, 20), rng.randint(1, 400)]) for _ in range(rng.randint(1, 12))] + [
        50
    ]
    len_q = [rng.choice([n, n, rng.randint(0, n if mask in TARGETS else 2 * n + 3)]) for n in len_k]
    kv_heads = rng.randint(1, 3)
    Problem(
        site, len_q, len_k, mask, heads=(kv_heads * rng.randint(1, 3), kv_heads), seed=seed,
        dims=(rng.randint(33, 64), rng.randint(33, 64)), before=rng.choice([0, 70]),
        spare=(rng.choice([0, 9]), rng.choice([0, 200])), index_dtype=rng.choice([torch.int32, torch.int64]),
        alpha=rng.choice([0.125, -0.2, 0.01]), scaling_seqlen=rng.choice([1, 0.5, 4096]),
    ).check()  # fmt: skip


@pytest.mark.parametrize(
    "mask",
    [
        ka.Targets(),
        ka.Targets(20, 3),
        ka.Targets(20, 0, 8),
        ka.Targets(0, 25),
        ka.Targets(5, 1, max_attn_len=1),
        ka.Targets(5, 0, max_attn_len=30, min_full_attn_len=10),
        ka.Targets(None, 4, max_attn_len=2**40),
        ka.Targets(5, 4, min_full_attn_len=10),
        ka.Targets(20, 0, 2**40),
    ],
    ids=lambda mask: "-".join(map(str, mask)),
)
def test_targets_counted_by_ints(site, mask):
    Problem(site, [25, 0, 200, 131], mask={"mask": mask}).check()


@pytest.mark.parametrize("window", [(None, None), (0, None), (2**31 - 1, 2**40), [2**30 - 1, 2**30 - 1]])
def test_extreme_windows(site, window):
    Problem(site, [70, 200], [150, 130], {"window": window}).check()


@pytest.mark.parametrize("options", [{}, {"group_size": 4}, {"max_attn_len": 8}])
def test_sequences_of_targets_only(site, options):
    counts = torch.tensor([1, 129, 1, 10], device=site.device)
    Problem(site, [1, 129, 1, 60], mask={"mask": ka.Targets(counts, **options)}).check()


@pytest.mark.parametrize("length", [1, 129])
def test_a_lone_sequence_of_targets_only(site, length):
    Problem(site, [length], mask={"mask": ka.Targets(length)}, heads=(8, 8)).check()


@pytest.mark.parametrize(
    "spans", [[(0, 10), (130, 200), (600, 690)], [(i, i + 30) for i in range(630, 0, -70)]]
)
def test_rows_with_separate_intervals(site, spans):
    bounds = torch.tensor(spans, device=site.device).expand(300, -1, 2)
    Problem(site, [200, 100], [700, 650], {"mask": ka.Intervals(bounds)}).check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_intervals_are_clipped_to_the_sequence(site, dtype):
    limits = torch.iinfo(dtype)
    big = 2**32 + 5 if dtype == torch.int64 else limits.max  # 5, if truncated to 32 bits
    spans = [(limits.min, limits.max), (limits.max, limits.min), (-big, 20), (30, big), (big, limits.max)]
    bounds = torch.tensor(spans, dtype=dtype, device=site.device).repeat(60, 1)[:, None]
    Problem(site, [100, 200], mask={"mask": ka.Intervals(bounds)}).check()


def test_intervals_that_spell_out_causal(site):
    problem = Problem(site, [300, 77])
    ends = torch.cat([torch.arange(300), torch.arange(77)]).to(site.device) + 1
    mask = ka.Intervals(torch.stack([torch.zeros_like(ends), ends], 1)[:, None])
    problem.verify(*problem.autograd(causal=False, mask=mask))


def test_rows_that_see_no_key_get_zeros(site):
    out, dq, _, _ = Problem(site, [300], [100]).autograd()
    assert not out[:200].any() and not dq[:200].any()
    for intervals in (0, 2):
        nothing = ka.Intervals(torch.zeros(150, intervals, 2, dtype=torch.int32, device=site.device))
        assert not any(x.any() for x in Problem(site, [150], mask={"mask": nothing}).autograd())


@pytest.mark.parametrize("mask", KINDS)
@pytest.mark.parametrize(
    ("len_q", "len_k", "spare"),
    [
        ([], [], 0),
        ([], [], 5),
        ([0, 0], [0, 0], 0),
        ([0], [0], 5),
        ([0, 0], [30, 4], 0),
        ([30, 4], [0, 0], 0),
    ],
)
def test_empty_things(site, mask, len_q, len_k, spare):
    problem = Problem(site, len_q, len_k, mask, spare=(spare, spare))
    for result, like in zip(problem.autograd(), (problem.dout, *problem.inputs[:3]), strict=True):
        assert result.shape == like.shape and not result.any()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("mask", KINDS)
def test_spare_rows_hold_nan_and_get_zeros(site, mask, deterministic):
    problem = Problem(site, [70, 5, 130], [90, 5, 131], mask, before=3, spare=(300, 11))
    out, dq, dk, dv = (torch.full_like(x, NAN) for x in (problem.dout, *problem.inputs[:3]))
    problem.verify(
        problem.forward(out=out), *problem.backward(dq=dq, dk=dk, dv=dv, deterministic=deterministic)
    )


@pytest.mark.parametrize("poison", [NAN, float("inf")])
@pytest.mark.parametrize("mask", ["full", *KINDS])
def test_a_bad_sequence_never_reaches_its_neighbours(site, mask, poison):
    problem = Problem(site, [70, 71, 20, 69, 131, 5], mask=mask)
    expected = problem.expected()
    bad = (
        torch.tensor([0, 1, 0, 1, 0, 1]).repeat_interleave(torch.tensor(problem.len_q)).bool().to(site.device)
    )
    for x in (problem.q, problem.k, problem.v, problem.dout):
        x[bad] = poison
    for deterministic in (False, True):
        results = problem.autograd(deterministic=deterministic)
        problem.compare(*([x.masked_fill(bad[:, None, None], 0) for x in xs] for xs in (results, expected)))


def test_a_user_gets_the_same_alone_and_beside_a_longer_one(site):
    problem = Problem(site, [90, 700], mask={"mask": ka.Targets(10, 2)})
    cu = offsets([90], site.device)
    alone = ka.hstu_attention(problem.q[:90], problem.k[:90], problem.v[:90], cu, **problem.keywords)
    assert_accurate("alone", alone, problem.expected(False)[0][:90], cu)
    assert_accurate("together", problem.forward()[:90], alone, cu)


def test_one_query_a_sequence_twice_with_different_totals(site):
    for len_k in ([40, 300, 7], [500, 20, 129, 64, 1], [900, 3, 33]):
        Problem(site, [1] * len(len_k), len_k).check()


def test_fp16_does_not_underflow_under_a_large_divisor(site):
    # Weights near 0.03 and score gradients near 0.3 would be subnormal after dividing by 16,384.
    problem = Problem(site, [1000, 300], dtype=torch.float16, scaling_seqlen=16384, alpha=1 / 128)
    problem.v *= 16
    problem.check()
    Problem(site, [1000, 300], dtype=torch.float16, scaling_seqlen=16384).check()


def test_large_scores(site):
    Problem(site, [200, 70], alpha=4.0).check()


def test_keys_default_to_the_queries_offsets(site):
    problem = Problem(site, [70, 200], spare=(0, 30))
    problem.verify(ka.hstu_attention(*problem.inputs[:4], **problem.keywords))


@pytest.mark.parametrize("mask", KINDS)
def test_deterministic_gradients_repeat_their_bits(site, mask):
    problem = Problem(site, [900, 300, 17], mask=mask, heads=(4, 1))
    first = problem.autograd(deterministic=True)
    problem.verify(*first)
    runs = [problem.autograd(deterministic=True) for _ in range(2)]
    torch.use_deterministic_algorithms(True)
    try:
        runs += [problem.autograd() for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for run in runs for a, b in zip(first, run, strict=True))


def test_more_than_65535_sequences(site):
    # The oracle runs on seven sequences, and the batch repeats them. Seven does not divide 65,536.
    repeats = 9400
    problem = Problem(site, [1, 2, 0, 3, 1, 1, 2], heads=(1, 1))
    expected = [x.repeat(repeats, 1, 1) for x in problem.expected()]
    problem.cu_q = problem.cu_k = offsets(problem.len_q * repeats, site.device)
    for name in ("q", "k", "v", "dout"):
        setattr(problem, name, getattr(problem, name).repeat(repeats, 1, 1))
    results = problem.autograd()
    # One pool of them all would hide a few wrong sequences, so each period is its own pool.
    for name, got, want in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
        assert_accurate(name, got, want, offsets([20] * (repeats // 2), site.device))


PAGED = [1, 40, 0, 129, 5, 70, 3, 16, 0], [300, 41, 90, 600, 5, 256, 77, 16, 0]


@pytest.mark.parametrize("page_size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize(("mask", "beside"), [("causal", False), ("groups", True)])
def test_every_page_size_with_nan_in_page_tails(site, page_size, mask, beside):
    problem = Problem(site, *PAGED, mask, heads=(4, 2), spare=(9, 0))
    problem.verify(problem.paged(problem.pages(page_size, beside)))


@pytest.mark.parametrize(("mask", "beside"), [(m, False) for m in MASKS] + [(m, True) for m in TARGETS])
def test_paged_masks(site, mask, beside):
    problem = Problem(site, *PAGED, mask, index_dtype=torch.int64, before=5, seed=1)
    problem.verify(problem.paged(problem.pages(32, beside)))


def test_targets_beside_an_empty_cache(site):
    problem = Problem(
        site, [1, 129], mask={"mask": ka.Targets(torch.tensor([1, 129], device=site.device), 0, 4)}
    )
    pages = problem.pages(32, beside=True)
    problem.verify(problem.paged(pages))
    problem.verify(problem.paged(pages, kv_cache=pages["kv_cache"][:0]))


@pytest.mark.parametrize("first", [1000, 2**31 - 50, 2**40])
def test_only_differences_of_paged_key_offsets_count(site, first):
    problem = Problem(site, [4, 30], [100, 47], index_dtype=torch.int64)
    problem.verify(problem.paged(problem.pages(16), cu_seqlens_k=problem.cu_k + first))


def test_a_sequence_without_queries_needs_no_keys_beside_the_cache(site):
    problem = Problem(site, [16], [32], {"mask": ka.Targets(16)})
    pages = problem.pages(16, beside=True)
    idle = {
        "cu_seqlens_q": offsets([0, 16], site.device),
        "cu_seqlens_k": offsets([32, 32], site.device),
        "page_ids": pages["page_ids"].repeat(2),
        "page_indptr": offsets([1, 1], site.device),
    }
    problem.verify(problem.paged(pages | idle))


def test_an_int_counts_the_targets_beside_the_cache(site):
    problem = Problem(site, [20, 150, 33], [20, 150, 500], {"mask": ka.Targets(20)})
    problem.verify(problem.paged(problem.pages(32, beside=True)))


@pytest.mark.parametrize(("len_q", "len_k"), [([], []), ([0], [0]), ([0], [40]), ([20], [0])])
def test_paged_empty_things(site, len_q, len_k):
    problem = Problem(site, len_q, len_k)
    out = problem.paged(problem.pages(32))
    assert out.shape == problem.q.shape and not out.any()


def test_shared_pages_and_a_padded_page_table(site):
    problem = Problem(site, [20, 30], [100, 70])
    problem.k[100:], problem.v[100:] = problem.k[:70], problem.v[:70]
    pages = problem.pages(32)
    table = problem.cu_q.new_full((2, 6), -1)
    table[0, :4], table[1, :3] = pages["page_ids"][:4], pages["page_ids"][:3]
    problem.verify(problem.paged(pages, page_ids=table.flatten(), page_indptr=offsets([6, 6], site.device)))


@pytest.mark.parametrize("reach", [0, 1])
@pytest.mark.parametrize("contexts", [0, 1])
def test_a_row_before_the_first_key_sees_nothing(site, contexts, reach):
    mask = ka.Targets(torch.tensor([0], device=site.device), contexts, max_attn_len=reach)
    problem = Problem(site, [4], [2], {"mask": mask}, scaling_seqlen=1, alpha=1 / 64)
    for x in problem.inputs[:3]:
        x.fill_(1)
    keys_seen = torch.tensor([0.0, 0, 1 + contexts, 2], device=site.device)[:, None, None]
    wanted = (keys_seen * torch.nn.functional.silu(torch.tensor(1.0))).to(problem.q).expand_as(problem.q)
    torch.testing.assert_close(problem.forward(), wanted)
    Problem(site, [300, 4], [100, 2], {"mask": mask._replace(num_targets=1)}).check()
