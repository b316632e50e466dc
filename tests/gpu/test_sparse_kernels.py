"""Sparse MLA and the indexer's loss on the kernels alone: pipelines, graphs, wide offsets and limits."""

import pytest
import torch
from test_hstu_limits import extra_memory
from test_hstu_streams import capture

import keen_attn as ka
from keen_attn.runtime import compile as compiler
from sites import GPU, NAN
from sparse_problems import Attention, Loss, assert_same, both

pytestmark = pytest.mark.gpu


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_many_queries_of_uneven_lengths(kind, dtype):
    """Each block has several items, whose last steps fall on every stage of its channels."""
    problem = kind(GPU, 600, 4000, 520, heads=128, index_heads=70, dtype=dtype)
    problem.ids[torch.arange(520, device="cuda") >= problem.integers(600, 600, 1) - 40] = -1
    problem.check()


def test_scores_that_keep_rising():
    problem = Attention(GPU, 140, 1000, 1000, heads=64)
    problem.ids = problem.ids.sort().values
    problem.q[..., -1], problem.kv[:, -1] = 8, torch.linspace(-60, 60, 1000)
    problem.verify(problem.forward())


@both
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("queries", [3, 140])
def test_a_replay_sees_new_inputs_and_ids(kind, queries, deterministic):
    """The second problem's gradients are far larger, so a unit of exact sums that stayed would show."""
    static = kind(GPU, queries, 900, 300)
    graph, results = capture(lambda: static.autograd(deterministic=deterministic))
    for seed, size in [(1, 2.0**-30), (2, 2.0**30)]:
        problem = kind(GPU, queries, 900, 300, seed=seed).skip_some()
        for name, x in problem.tensors.items():
            getattr(static, name).copy_(x)
        static.dout.copy_(problem.dout * size), static.dloss.copy_(problem.dloss * size)
        graph.replay()
        problem.verify({name: x / size if name[0] == "d" else x for name, x in results.items()})


@both
def test_rows_past_2_to_the_31_elements(kind):
    problem = kind(GPU, 140, 140).skip_some()
    buffer, spread = problem.q.new_empty(140, 1 << 24), {}  # row 128 starts at element 2 ** 31
    for i, name in enumerate(["q", "kv", "dout", "index_q", "index_k"]):
        x = getattr(problem, name)
        spread[name] = buffer[:, i << 14 :][:, : x[0].numel()].view(x.shape).copy_(x)
    assert_same(problem.replace(**spread).autograd(deterministic=True), problem.autograd(deterministic=True))


def test_sums_of_keys_past_2_to_the_32_bytes():
    problem, first = Attention(GPU, 20, 150), 2**21
    kv = problem.kv.new_full((first + 150, 576), NAN)
    kv[first:] = problem.kv
    results = problem.replace(kv=kv, ids=problem.ids + first).autograd()
    assert not results["dkv"][:first].any()
    problem.verify(results | {"dkv": results["dkv"][first:]})


def test_the_loss_holds_nothing_of_heads_by_ids():
    problem = Loss(GPU, 1024, 4096, 2048, heads=64)
    assert extra_memory(problem.autograd) <= 4 * 4 * problem.ids.numel()


@both
def test_calls_never_wait_for_the_device(kind):
    problem = kind(GPU).skip_some()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = problem.autograd(ids=problem.ids.long(), deterministic=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    problem.verify(results)


@both
def test_neither_lengths_nor_head_counts_compile(kind):
    kind(GPU).autograd()
    loaded = set(compiler._loaded)
    for *sizes, heads in [(1, 9001, 1999, 128), (201, 77, 5, 7)]:
        kind(GPU, *sizes, heads=heads, index_heads=heads).autograd()
    assert set(compiler._loaded) == loaded


def test_other_sizes_are_refused_with_every_reason():
    problem = Attention(GPU)
    with pytest.raises(ka.UnsupportedError, match=r"(?s)512 or 576, not 128.*value_dim of 512, not 64"):
        problem.forward(q=problem.q[..., :128], kv=problem.kv[:, :128], value_dim=64)
