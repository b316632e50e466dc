"""Dense MLA's kernels: their shared behaviour, full sizes, CUDA graphs, and compute-sanitizer."""

# ruff: noqa: F405
import pytest
import torch

from behaviour.dense_mla import *  # noqa: F403
from hstu_problems import assert_accurate
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU


def check_beside_fp64(problem):
    """Of the torch backend, since the oracle would copy the keys for each head."""
    cache = problem.k_cache.double()
    wide = {"q": problem.q.double(), "k_cache": cache, "v_cache": cache[..., :512]}
    want, want_lse = problem.call(**wide, return_lse=True, backend="torch")
    for deterministic in (False, True):
        out, lse = problem.call(return_lse=True, deterministic=deterministic)
        assert_accurate("out", out.cpu(), want.cpu(), problem.cu_seqlens_q)
        torch.testing.assert_close(lse, want_lse, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("count", [16, 128])
@pytest.mark.parametrize(
    "lengths",
    [([1] * 8, [4096] * 8), ([2] + [1] * 40, [20000, *range(40)]), ([1, 600], [300, 620])],
    ids=["even", "ragged", "prompt"],
)
def test_mla_at_full_size(site, lengths, count):
    problem = latent(site, *lengths, count, page_size=64)
    check_beside_fp64(problem)


def test_a_long_sum_of_values_with_an_offset(site, heads):
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(1, heads, 576, generator=generator), torch.randn(2**17, 1, 576, generator=generator)
    operands = [(q / 8, k + 3, k[..., :512])]
    check_beside_fp64(latent(site, [1], [len(k)], heads, dtype=torch.float16, operands=operands))


def test_one_graph_serves_any_lengths_and_tables_in_mla(site, heads):
    problem = latent(site, [1, 2], [3000, 40], heads)
    problem.call(return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = problem.call(return_lse=True)
    problem.cu_seqlens_q.copy_(torch.tensor([0, 2, 3]))
    problem.seqlens_k.copy_(torch.tensor([7, 2900]))
    problem.block_table.copy_(problem.block_table.flip(0))
    graph.replay()
    problem.verify(results)


@pytest.mark.sanitizer
def test_mla_under_the_sanitizer(site, heads):
    problem = latent(site, [1, 2, 1], [700, 90, 0], heads, spare=1)
    for deterministic in (False, True):  # with many pieces, and with every stage used twice
        problem.check(deterministic=deterministic)
