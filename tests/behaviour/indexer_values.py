"""Which keys the indexer chooses. The `queries` fixture is a count of rows that suits the site."""

import math
import random

import pytest
import torch

import keen_attn as ka
from indexer_cases import PATTERNS
from indexer_problems import DTYPES, E4M3, Problem
from sites import NAN, offsets


@pytest.mark.parametrize("dtype", DTYPES)
def test_normal_inputs(site, queries, dtype):
    Problem(site, queries, 5000, 512, dtype=dtype, exact=False).check(sample=100)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_ranges_with_ties_and_scales_of_either_sign(site, queries, dtype):
    Problem(site, queries, 2500, 100, dtype=dtype).scatter_ranges().check()


@pytest.mark.parametrize("heads", [1, 5, 16, 24, 32, 64])
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_head_counts(site, queries, dtype, heads):
    Problem(site, queries, 1500, 64, heads=heads, dtype=dtype).scatter_ranges().check(sample=400)


@pytest.mark.parametrize(("dtype", "dim"), [("bf16", 1), ("bf16", 64), ("bf16", 100), ("e4m3", 24)])
def test_head_sizes(site, queries, dtype, dim):
    Problem(site, queries, 1500, 64, dim=dim, dtype=dtype).scatter_ranges().check(sample=400)


@pytest.mark.parametrize("topk", [1, 7, 512, 2047, 2048, 4096])
def test_topk(site, queries, topk):
    Problem(site, queries, 3 * topk + 1000, topk).scatter_ranges().check(sample=200)


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(site, queries, seed):
    rng = random.Random(seed)
    keys = rng.choice([rng.randint(1, 300), 128 * rng.randint(1, 30) + rng.randint(-1, 1)])
    topk = rng.choice([rng.randint(1, 40), rng.randint(1, keys), min(keys + rng.randint(-1, 1), 4096) or 1])
    heads, dtype = rng.randint(1, 64), rng.choice(["bf16", "e4m3"])
    problem = Problem(
        site, rng.randint(queries // 2, queries), keys, topk, heads=heads, dtype=dtype, seed=seed
    )
    (problem.scatter_ranges() if seed % 3 else problem).check(sample=200)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_scores_in_an_order(site, queries, pattern):
    Problem(site, queries, 17000, 2048).follow(pattern).check(sample=400)


@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_that_differ_in_their_last_bits(site, queries, dtype):
    problem = Problem(site, queries, 8192, 2048, dtype=dtype).see_all()
    ids = problem.spell(problem.ids(), base=1.0, step=2.0**-23).select()
    assert (ids == problem.ids()[-2048:]).all()


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_a_plateau_of_zeros_of_both_signs(site, queries, dtype):
    problem = Problem(site, queries, 4096, 2048, dtype=dtype).see_all()
    s = problem.ids()
    positive = s % 41 == 7
    problem.spell(positive * (1 + s))
    odd = ~positive & (s % 3 == 0)
    problem.k.copy_(torch.where(odd[:, None], -0.0, problem.k.float()))
    problem.weights[:, 6:] = -0.0
    if problem.k_scale is not None:
        problem.k_scale[~positive & (s % 2 == 0)] = -1
    assert positive.sum() == 100
    expected = s[positive | ((~positive).cumsum(0) <= 2048 - 100)]
    assert (problem.select() == expected).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_below_the_range_of_fp16(site, dtype):
    problem = Problem(site, 150, 4099, 2048, dtype=dtype)
    problem.spell(problem.integers(0, 1 << 20, 4099), base=-70000.0, step=-1.0).check()


def test_every_e4m3_value(site):
    """Scales leave only a key's sign and mantissa, so subnormal keys must tie with normal ones."""
    problem = Problem(site, 3, 1024, 1, dtype="e4m3").see_all()
    s, codes = problem.ids(), torch.zeros_like(problem.k, dtype=torch.uint8)
    codes[s, s // 256 + s % 31 * 4] = (s % 256).to(torch.uint8)
    problem.k = codes.view(E4M3)
    values = problem.k.float().sum(1).tolist()
    problem.k_scale = problem.k_scale.new_tensor([2.0 ** -math.frexp(value)[1] for value in values])
    problem.q[:, :2] = problem.weights.new_tensor([[1.0], [-1.0]])
    problem.weights.zero_()
    problem.weights[:, 0], problem.weights[:, 1] = 1, -1
    for topk in (30, 200, 400, 510, 700, 990, 1016, 1020):
        problem.replace(topk=topk).check()


@pytest.mark.parametrize("heads", [17, 47])
def test_an_infinite_product_in_the_last_head(site, heads):
    """Kernels pad the heads with copies of the last, which must add nothing even then."""
    problem = Problem(site, 3, 300, 40, heads=heads)
    s = problem.ids()
    problem.spell(s)
    problem.q[:, -1], problem.weights[:, -1] = 0, 1
    problem.q[:, :, 127], problem.k[:, 127] = 0, 0
    problem.q[:, -1, 127] = problem.k[::10, 127] = 2.0**100
    problem.spelled[::10] = torch.inf
    problem.check()


def test_equal_keys_tie_whatever_their_rounding(site, queries):
    problem = Problem(site, queries, 4999, 300, exact=False).scatter_ranges()
    problem.k[:] = problem.k[0].clone()
    first_keys = problem.replace(exact=True, spelled=problem.ids().double() * 0)
    first_keys.verify(problem.select(), sample=400)


@pytest.mark.parametrize("topk", [3, 500, 850, 950, 1000])
def test_nan_ranks_below_minus_infinity(site, queries, topk):
    """Of 1,000 keys, 100 score inf, 700 are finite, 100 score -inf and 100 NaN."""
    problem = Problem(site, queries, 1000, topk).see_all()
    s = problem.ids()
    problem.spell(s * 7 % 1000)
    # Two more heads read one feature each, and their weights make it overflow.
    problem.q[:, 7:9] = torch.eye(128, device=site.device)[7:9]
    problem.weights[:, 7], problem.weights[:, 8] = 2.0**100, -(2.0**100)
    problem.k[:, 7:9] = 0
    problem.k[1::10, 7], problem.k[2::10, 8], problem.k[0::20, 9], problem.k[10::20, 9] = (
        2.0**60,
        2.0**60,
        NAN,
        -NAN,
    )
    problem.spelled[1::10], problem.spelled[2::10], problem.spelled[0::10] = torch.inf, -torch.inf, NAN
    problem.check(sample=100)


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_nan_in_a_query_a_weight_a_key_or_a_scale(site, queries, dtype):
    problem = Problem(site, queries, 700, 400, dtype=dtype).scatter_ranges()
    problem.starts[:8], problem.ends[:8] = 5, 690
    q, k = problem.q.float(), problem.k.float()
    q[3, 30, 127] = k[::2, 64] = problem.weights[5, 1] = NAN
    problem.q, problem.k = q.to(problem.q.dtype), k.to(problem.k.dtype)
    if problem.k_scale is not None:
        problem.k_scale[1::14], problem.k_scale[3::14] = NAN, 0
    ids = problem.check()
    assert (ids[[3, 5]] == problem.ids()[5:405]).all()


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_nan_in_other_documents_and_spare_rows_is_harmless(site, queries, dtype):
    problem = Problem(site, queries, queries + 1000, 50, dtype=dtype)
    # The shard's first rows end one document, the next document is all NaN, and the last rows are spare.
    cu = offsets([301, 699 + queries // 3, 5, queries // 3], site.device)
    problem.starts, problem.ends = ka.causal_ranges(cu, queries, offset=1000)
    clean, s = problem.check(sample=200), problem.ids()
    poisoned = (s < cu[1]) | ((cu[2] <= s) & (s < cu[3])) | (s >= cu[4])
    problem.k.copy_(problem.k.float().masked_fill(poisoned[:, None], NAN))
    problem.q.copy_(problem.q.float().masked_fill(poisoned[1000:, None, None], NAN))
    problem.weights[poisoned[1000:]] = NAN
    if problem.k_scale is not None:
        problem.k_scale[poisoned] = NAN
    assert torch.equal(problem.select(), clean)


def test_a_shard_that_starts_inside_a_document(site, queries):
    cu = offsets([700, 0, 300 + queries // 4, 0, 0, 1, queries // 2, 2], site.device)
    problem = Problem(site, queries, int(cu[-1]), 16)
    problem.starts, problem.ends = ka.causal_ranges(cu, queries, offset=1000)
    ids = problem.check(sample=400)
    assert (ids[0] >= 700).all() and (ids[-1] == -1).all()


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_a_row_does_not_depend_on_the_others(site, queries, dtype):
    problem = Problem(site, queries, 6000, 512, dtype=dtype, exact=False).scatter_ranges()
    # Every key is a few others' permutation and every query is flat, so rounding alone breaks the ties.
    k = problem.k.float()[:5, problem.integers(0, 1 << 20, 1200, 128).argsort()].flatten(0, 1)
    problem.k, problem.q = k.to(problem.k.dtype), problem.q[:, :, :1].repeat(1, 1, 128)
    if problem.k_scale is not None:
        problem.k_scale.fill_(0.3)
    whole = problem.select()
    for rows in (slice(0, queries // 3), slice(queries // 3, None), slice(7, 8), slice(3, None, 5)):
        assert torch.equal(problem.rows(rows).select(), whole[rows])


@pytest.mark.parametrize(("rows", "keys"), [(0, 0), (0, 50), (5, 0), (5, 1), (70, 70), (3, 2047)])
def test_fewer_keys_than_topk(site, rows, keys):
    problem = Problem(site, rows, keys, 2048)
    problem.check(out=torch.full((rows, 2048), 7, dtype=torch.int32, device=site.device))


def test_more_than_65535_queries(site):
    problem = Problem(site, 65600, 300, 7, heads=1, dim=64)
    problem.starts = problem.integers(0, 280, 65600)
    problem.ends = problem.starts + problem.integers(0, 8, 65600)
    problem.ends[::97], problem.ends[65500:] = 300, 300
    problem.check()
