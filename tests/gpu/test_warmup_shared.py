"""The warm-up loss on the kernels: the shared behaviour, whole slabs, memory and graphs."""

import pytest
import torch
from test_hstu_limits import extra_memory
from test_hstu_streams import capture

import keen_attn as ka
from behaviour.warmup_loss import *  # noqa: F403
from behaviour.warmup_loss import Warmup
from behaviour.warmup_slabs import *  # noqa: F403
from keen_attn.kernels.launch import warmup_loss
from keen_attn.runtime import compile as compiler
from sites import GPU, offsets
from sparse_problems import assert_same

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU


def causal(lengths, **sizes):
    problem = Warmup(GPU, sum(lengths), sum(lengths), **sizes)
    problem.starts, problem.ends = ka.causal_ranges(offsets(lengths, "cuda"), sum(lengths))
    return problem


@pytest.mark.parametrize(
    ("lengths", "heads", "dtype"),
    [([32768], 64, torch.bfloat16), ([131072], 2, torch.float16), ([9000, 1, 300, 50000], 8, torch.bfloat16)],
    ids=str,
)
def test_long_documents(lengths, heads, dtype):
    """Only a sample of the queries has a gradient, so that the oracle needs no others."""
    problem = causal(lengths, heads=heads, kv_heads=heads, dim=192, dtype=dtype)
    problem.kv += problem.normal(dtype, 192)
    problem.index_k += 4
    problem.dloss *= (problem.ends - problem.starts).sqrt()  # so that short rows do not hide long ones
    rows = torch.arange(sum(lengths) - 1, 0, -(sum(lengths) // 37), device="cuda")
    names = "index_q", "weights", "q", "starts", "ends", "dloss"
    sample = problem.replace(**{name: getattr(problem, name)[rows] for name in names})
    problem.dloss = torch.zeros_like(problem.dloss).index_copy_(0, rows, sample.dloss)
    results = problem.autograd()
    sample.verify({name: x if name == "dindex_k" else x[rows] for name, x in results.items()})
    assert_same(problem.autograd(), results)


def test_every_query_of_several_whole_slabs():
    Warmup(GPU, 4300, 8500, heads=4, kv_heads=2, index_heads=5, dim=192).check()


def test_scratch_is_under_half_a_gib():
    problem = causal([4096] * 32, heads=64, kv_heads=1, dim=64)
    assert extra_memory(problem.autograd) < 2**29


@pytest.mark.parametrize("blind_slabs", [0, 64])
def test_a_replay_sees_new_inputs_and_ranges(blind_slabs, small_slabs, monkeypatch):
    monkeypatch.setattr(warmup_loss, "_MOST_BLIND_SLABS", blind_slabs)
    static, problem = causal([100] * 6), Warmup(GPU, 600, 600, seed=1)
    graph, results = capture(static.autograd)
    for name, x in (problem.tensors | {"dloss": problem.dloss}).items():
        getattr(static, name).copy_(x)
    graph.replay()
    problem.verify(results)


def test_a_call_of_few_slabs_never_waits_for_the_device():
    problem = Warmup(GPU)
    problem.extra_lse = problem.normal(torch.float32, 70, 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = problem.autograd()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    problem.verify(results)


def test_the_warmups_lengths_and_head_counts_do_not_compile():
    Warmup(GPU).autograd()
    loaded = set(compiler._loaded)
    for *sizes, heads in [(1, 9001, 128), (201, 77, 7)]:
        Warmup(GPU, *sizes, heads=heads, kv_heads=heads, index_heads=heads).autograd()
    assert set(compiler._loaded) == loaded
