"""The kernel's choices at full size, on scores that defeat sampling, and from run to run."""

import pytest
import torch

from indexer_cases import PATTERNS
from indexer_problems import FEW, MANY, Problem
from sites import GPU

pytestmark = pytest.mark.gpu

BOTH = pytest.mark.parametrize("dtype", ["bf16", "e4m3"])


@BOTH
@pytest.mark.parametrize("keys", [32768, 65536, 262144])
def test_the_full_shapes(keys, dtype):
    Problem(GPU, 32768, keys, 2048, dtype=dtype, exact=False).check(sample=24)


@BOTH
@pytest.mark.parametrize("queries", [3, MANY])
def test_a_million_keys(queries, dtype):
    Problem(GPU, queries, 1048576, 2048, dtype=dtype, exact=False).check(sample=5)


@BOTH
@pytest.mark.parametrize("queries", [1, 16, 100, 700])
def test_few_queries_over_many_keys(queries, dtype):
    Problem(GPU, queries, 131072, 2048, dtype=dtype, exact=False).check(sample=16)
    Problem(GPU, queries, 131072, 2048, dtype=dtype).scatter_ranges().check(sample=16)


@pytest.mark.parametrize("topk", [1, 7, 512, 2047, 2048, 4096])
@pytest.mark.parametrize(("queries", "heads"), [(16, 64), (700, 16), (MANY, 64), (MANY, 16)])
def test_every_topk_over_many_keys(queries, heads, topk):
    Problem(GPU, queries, 50001, topk, heads=heads, exact=False).check(sample=10)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("queries", "topk", "dtype"),
    [(1, 4096, "bf16"), (16, 2048, "e4m3"), (700, 2048, "bf16"), (MANY, 4096, "bf16"), (MANY, 7, "e4m3")],
)
def test_ordered_scores_over_many_keys(queries, topk, dtype, pattern):
    problem = Problem(GPU, queries, 131072, topk, dtype=dtype).follow(pattern)
    problem.weights[1::3] *= 4  # neighbouring rows then need different bounds
    problem.check(sample=64)
    problem.scatter_ranges().check(sample=64)


@pytest.mark.parametrize("period", [2, 3, *(2**n for n in range(2, 13)), 384, 1000])
@pytest.mark.parametrize("queries", [16, MANY])
def test_scores_periodic_in_the_key(queries, period):
    """A sample at a fixed stride sees only the best of such keys, or only the worst."""
    problem = Problem(GPU, queries, 70001, 2048)
    phase, noise = problem.ids() % period, problem.integers(0, 2048, 70001)
    for levels, step in [(phase, 1.0), (phase * 2048 + noise, -1.0), ((phase == 0) * 2048 + noise, 1.0)]:
        problem.spell(levels, step=step).check(sample=24)


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("queries", [16, MANY])
def test_fewer_than_topk_high_scores_in_evenly_spaced_tiles(queries, width):
    """A bound drawn from those tiles lets too few keys through."""
    problem = Problem(GPU, queries, 65536, 2048)
    for tiles in (1, 4, 1024 // width * 2):
        high = problem.ids() % (65536 // tiles) < width - 1
        problem.spell(high * 4096 + problem.integers(0, 4096, 65536)).check(sample=24)


@BOTH
@pytest.mark.parametrize(("queries", "keys"), [(FEW, 131072), (700, 40000), (MANY, 20000)])
def test_25_runs_and_two_shards_give_the_same_bits(queries, keys, dtype):
    problem = Problem(GPU, queries, keys, 2048, dtype=dtype, exact=False)
    problem.k[keys // 2 :] = problem.k[: keys // 2]  # so that there are ties to break
    if problem.k_scale is not None:
        problem.k_scale[keys // 2 :] = problem.k_scale[: keys // 2]
    first = problem.check(sample=8)
    assert not torch.stack([(problem.select() != first).any() for _ in range(24)]).any()
    cut = queries // 2 + 1
    shards = [problem.rows(rows).select() for rows in (slice(cut), slice(cut, None))]
    assert torch.equal(torch.cat(shards), first)
