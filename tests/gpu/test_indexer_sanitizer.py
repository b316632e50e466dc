"""Small problems that reach each path of the indexer's kernel, to run under compute-sanitizer.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m pytest -m sanitizer

Inputs are made and results checked on the CPU, where the sanitizer does not slow them.
"""

import pytest
import torch

from indexer_problems import MANY, Problem
from sites import CPU, GPU

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]

KINDS = pytest.mark.parametrize(("dtype", "pattern"), [("bf16", "rising"), ("e4m3", None)])


def check(problem, pattern):
    """Rising scores make every key a candidate, so buffers fill."""
    if pattern:
        problem.follow(pattern)
    problem.verify(problem.on(GPU).select().cpu())


@KINDS
def test_many_queries(dtype, pattern):
    problem = Problem(CPU, MANY, 13001, 2048, dtype=dtype).scatter_ranges()
    # Most rows see nothing, which keeps the run short. The last one sees the end of every tensor.
    busy = (torch.arange(MANY) < 11) | (torch.arange(MANY) >= MANY - 3)
    problem.ends[~busy] = 0
    problem.starts[-1], problem.ends[-1] = -5, 2**31 - 1
    check(problem, pattern)


@KINDS
def test_few_queries(dtype, pattern):
    problem = Problem(CPU, 3, 20001, 2048, dtype=dtype)
    problem.starts[0], problem.starts[1] = 19000, 4321
    check(problem, pattern)
