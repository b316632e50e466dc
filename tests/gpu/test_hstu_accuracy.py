"""The kernels against the oracle, over dtypes, head sizes and long sequences.

Each new (dtype, padded head sizes, kind of mask, pass) compiles a kernel, so the tables here cover each pair
of choices that interact rather than their whole product.
"""

import itertools
import random

import pytest
import torch

from hstu_problems import BANDS, INTERVALS, MASKS, TARGETS, Problem
from sites import GPU

pytestmark = pytest.mark.gpu

BF16, FP16 = torch.bfloat16, torch.float16
FAMILIES = {"band": BANDS, "targets": TARGETS, "intervals": INTERVALS}

# Either side of every tile size, and long enough to wrap each pipeline many times.
EDGES = [1, 63, 64, 65, 0, 127, 128, 129, 2, 191, 192, 193, 255, 256, 257, 9, 1100]
CROSS = [1, 70, 0, 300, 129, 500, 17], [700, 70, 50, 1300, 130, 1000, 17]


def name(value):
    return str(value).removeprefix("torch.").replace(" ", "")


@pytest.mark.parametrize(
    ("dtype", "dims", "family"),
    [(BF16, (dim, dim), family) for dim in (32, 64, 128, 256) for family in FAMILIES]
    + [(BF16, dims, "band") for dims in itertools.permutations((32, 64, 128, 256), 2)]
    + [
        (FP16, (32, 32), "intervals"),
        (FP16, (64, 64), "band"),
        (FP16, (128, 128), "targets"),
        (FP16, (256, 256), "band"),
        (FP16, (256, 32), "band"),
        (BF16, (128, 64), "targets"),
        (BF16, (32, 256), "intervals"),
    ],
    ids=name,
)
def test_head_sizes(dtype, dims, family, each_sweep):
    for seed, mask in enumerate(FAMILIES[family]):
        common = {"dtype": dtype, "dims": dims, "seed": seed}
        for problem in (
            Problem(GPU, EDGES, None, mask, spare=(5, 5), **common),
            Problem(GPU, *CROSS, mask, heads=(4, 2), **common),
        ):
            expected = problem.expected()
            for deterministic in each_sweep():
                problem.compare(problem.autograd(deterministic=deterministic), expected)


@pytest.mark.parametrize(
    "dims",
    [(1, 1), (8, 24), (20, 3), (48, 40), (72, 80), (96, 72), (100, 127), (192, 128), (176, 192), (200, 250)],
    ids=name,
)
def test_padded_head_sizes(dims, each_sweep):
    for deterministic in each_sweep():
        Problem(GPU, [300, 129, 700], heads=(4, 2), dims=dims).check(deterministic=deterministic)


@pytest.mark.parametrize("dim", [64, 128])
def test_tiles_that_go_through_the_heads_in_runs(dim, each_sweep):
    """Whole runs, a short one, a sequence with none, and one that ends in the plan's tail."""
    problem = Problem(GPU, [4300, 300, 2100, 1900], heads=(12, 12), dims=(dim, dim))
    expected = problem.expected()
    for deterministic in each_sweep():
        problem.compare(problem.autograd(deterministic=deterministic), expected)


@pytest.mark.parametrize("mask", MASKS)
def test_long_sequences(mask):
    problem = Problem(GPU, [4000, 1000, 33, 2049], mask=mask, dims=(128, 128), scaling_seqlen=4096)
    expected = problem.expected()
    for deterministic in (False, True):
        problem.compare(problem.autograd(deterministic=deterministic), expected)


@pytest.mark.parametrize(
    ("dim", "mask"),
    [(32, "causal"), (64, "window"), (64, "intervals"), (128, "meta"), (256, "causal"), (256, "groups")],
)
def test_many_more_tiles_than_multiprocessors(dim, mask, each_sweep):
    rng = random.Random(dim)
    lengths = [min(int(12 * rng.paretovariate(0.6)) - 12, 1500) for _ in range(150)]
    problem = Problem(GPU, lengths, mask=mask, heads=(4, 2), dims=(dim, dim))
    expected = problem.expected()
    for deterministic in each_sweep():
        results = problem.autograd(deterministic=deterministic)
        problem.compare(results, expected)
        if deterministic:
            assert all(map(torch.equal, results, problem.autograd(deterministic=True)))


FEW_QUERIES = {
    "one": ([1], [4000]),
    "ragged": ([1, 3, 0, 16, 64, 2, 5], [4000, 3, 900, 2500, 1025, 130, 0]),
    "tile": ([200, 129], [3968, 3000]),
}


@pytest.mark.parametrize("lengths", FEW_QUERIES)
@pytest.mark.parametrize("mask", ["full", "causal", "lookback", "groups", "meta", "intervals"])
def test_few_queries_over_long_histories(mask, lengths):
    problem = Problem(GPU, *FEW_QUERIES[lengths], mask, heads=(4, 2), spare=(3, 100))
    results = problem.autograd()
    problem.verify(*results)
    assert torch.equal(results[0], problem.forward())
    for beside in (False, True) if mask in TARGETS else (False,):
        problem.verify(problem.paged(problem.pages(32, beside)))


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_few_queries_at_each_head_size(dim, each_sweep):
    for deterministic in each_sweep():
        Problem(GPU, *FEW_QUERIES["ragged"], dims=(dim, dim)).check(deterministic=deterministic)


@pytest.mark.parametrize(
    ("dtype", "dim", "page_size", "mask", "beside"),
    [
        (BF16, 256, 32, "targets", True),
        (BF16, 256, 32, "targets", False),
        (BF16, 200, 256, "causal", False),
        (FP16, 128, 16, "meta", True),
        (BF16, 100, 64, "window", False),
        (FP16, 32, 128, "intervals", False),
    ],
    ids=name,
)
def test_paged_head_sizes(dtype, dim, page_size, mask, beside):
    for lengths in (CROSS, (EDGES, EDGES), FEW_QUERIES["ragged"]):
        problem = Problem(GPU, *lengths, mask, heads=(4, 2), dims=(dim, dim), dtype=dtype)
        problem.verify(problem.paged(problem.pages(page_size, beside)))


@pytest.mark.parametrize("beside", [False, True])
def test_serving_targets_over_cached_histories(beside):
    problem = Problem(GPU, [256] * 8, [4224] * 8, "targets", heads=(4, 4), dims=(256, 256))
    problem.options["mask"].num_targets.fill_(256)
    problem.verify(problem.paged(problem.pages(32, beside)))
