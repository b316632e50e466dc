"""The indexer's memory use, sizes past 32 bits, and ranges that hold garbage."""

import pytest
import torch
from test_hstu_limits import extra_memory, garbage_like

import keen_attn as ka
from indexer_problems import FEW, MANY, Problem
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_peak_memory_of_a_full_shape_is_within_half_a_gibibyte(dtype):
    problem = Problem(GPU, 32768, 262144, 2048, dtype=dtype)
    assert extra_memory(problem.select) + 4 * 32768 * 2048 <= 1 << 29


@pytest.mark.parametrize("queries", [16, MANY])
def test_scratch_does_not_grow_with_the_keys(queries):
    long = Problem(GPU, queries, 1048576, 2048)
    short = long.replace(k=long.k[:262144])
    assert 0 < extra_memory(long.select) == extra_memory(short.select)


def test_strided_rows_past_2_to_the_31_elements():
    problem = Problem(GPU, MANY, MANY, 64).scatter_ranges()
    buffer = problem.q.new_empty(MANY, 1 << 19)  # row 4,096 starts at element 2 ** 31
    q, k = buffer[:, :4096].unflatten(1, (32, 128)).copy_(problem.q), buffer[:, 4096:4224].copy_(problem.k)
    out = buffer.view(torch.int32)[:, 4096:4160].fill_(7)
    assert torch.equal(problem.select(q=q, k=k, out=out), problem.check(sample=100))


def test_ids_past_2_to_the_24():
    """There fp32 no longer holds every id, and dense keys pass 2 ** 31 elements."""
    problem, first = Problem(GPU, FEW, 6000, 512, dtype="e4m3").scatter_ranges(), 2**24 - 3000
    problem.starts.clamp_(min=0)
    k, k_scale = (x.new_empty(first + 6000, *x.shape[1:]) for x in (problem.k, problem.k_scale))
    k[first:], k_scale[first:] = problem.k, problem.k_scale
    ids = problem.select(k=k, k_scale=k_scale, starts=problem.starts + first, ends=problem.ends + first)
    problem.verify(torch.where(ids >= 0, ids - first, ids))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("queries", [FEW, MANY])
def test_garbage_ranges_are_clipped(queries, index_dtype):
    problem = Problem(GPU, queries, 5003, 100, dtype="e4m3")
    # A far access faults. A near write lands on the sevens around the output.
    guard, generator = 64, torch.Generator().manual_seed(0)
    buffer = problem.starts.new_full((guard + queries + guard, 100), 7)
    for _ in range(4):
        like = torch.empty(2, queries, dtype=index_dtype)
        problem.starts, problem.ends = garbage_like(like, generator).to(GPU.device)
        problem.check(sample=100, out=buffer[guard:-guard])
        assert (buffer[:guard] == 7).all() and (buffer[-guard:] == 7).all()


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_garbage_offsets_give_ranges_that_the_indexer_takes(index_dtype):
    problem, generator = Problem(GPU, 700, 900, 16), torch.Generator().manual_seed(0)
    for _ in range(4):
        cu = garbage_like(torch.empty(9, dtype=index_dtype), generator).to(GPU.device)
        problem.starts, problem.ends = ka.causal_ranges(cu, 700, offset=200)
        problem.check(sample=100)
