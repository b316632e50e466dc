"""Which backend serves a CUDA call of the indexer, and when its kernel compiles."""

import warnings

import pytest
import torch

import keen_attn as ka
from indexer_problems import FEW, MANY, Problem
from keen_attn.runtime import compile as compiler
from sites import GPU, matmul_precision

pytestmark = pytest.mark.gpu

TORCH = GPU._replace(backend="torch")


def test_auto_takes_the_kernel(monkeypatch):
    monkeypatch.setattr("keen_attn.errors._warned", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", ka.FallbackWarning)
        Problem(GPU, FEW, 5000, 4096, heads=64).check(backend="auto")


def test_auto_falls_back_with_one_warning_a_reason(monkeypatch):
    monkeypatch.setattr("keen_attn.errors._warned", set())
    problem = Problem(GPU, 3, 5000, 4097, heads=65, dim=136, dtype=torch.float32)
    with pytest.warns(ka.FallbackWarning) as caught:
        problem.check(backend="auto")
        problem.check(backend="auto")
    messages = [str(warning.message) for warning in caught if warning.category is ka.FallbackWarning]
    assert len(messages) == len(set(messages)) == 4
    with pytest.raises(ka.UnsupportedError) as refusal:
        problem.select()
    assert all(message.split(": ", 1)[1] in str(refusal.value) for message in messages)


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_the_torch_backend_runs_on_the_gpu_and_agrees(dtype):
    problem = Problem(TORCH, 300, 40000, 512, dtype=dtype).scatter_ranges()
    assert torch.equal(problem.check(sample=FEW), problem.select(backend="cute"))


def test_the_torch_backend_ignores_tf32_and_other_rows():
    problem = Problem(TORCH, 300, 9000, 2048, dtype=torch.float32, exact=False)
    assert torch.equal(problem.check(sample=100)[77:], problem.rows(slice(77, None)).select())
    with matmul_precision("high"):
        problem.check(sample=100)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_capture_refuses_the_torch_backend(backend):
    problem = Problem(GPU, 3, 30, 8, dtype=torch.float32)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        problem.weights.zero_()  # an empty graph draws a warning
        with pytest.raises(ka.UnsupportedError, match="cannot capture"):
            problem.select(backend=backend)


def test_neither_other_lengths_nor_another_topk_compile():
    for queries in (16, MANY):
        Problem(GPU, queries, 40000, 2048).select()
    loaded = set(compiler._loaded)
    # No other test has these sizes, so none has loaded a kernel for them.
    for queries, keys, topk in [(2, 9001, 2), (101, 70003, 4001), (701, 333, 77), (2 * MANY, 5001, 2046)]:
        Problem(GPU, queries, keys, topk).check(sample=4)
    assert set(compiler._loaded) == loaded
