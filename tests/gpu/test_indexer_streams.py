"""The indexer on streams, on devices and in CUDA graphs."""

import pytest
import torch
from test_hstu_streams import capture

import keen_attn as ka
from indexer_problems import FEW, MANY, Problem
from sites import GPU, offsets

pytestmark = pytest.mark.gpu

COUNTS = pytest.mark.parametrize("queries", [FEW, MANY])
DELAY = 40_000_000  # clock cycles, about 20 ms


@COUNTS
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_a_replay_sees_new_inputs_and_offsets(monkeypatch, dtype, queries):
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")  # which a capture must skip
    keys = 20000 + queries
    static, cu = Problem(GPU, queries, keys, 512, dtype=dtype), offsets([20000, 3, 4], GPU.device)

    def step():
        static.starts, static.ends = ka.causal_ranges(cu, queries, offset=20000)
        return static.select()

    graph, ids = capture(step)
    for seed, lengths in enumerate([[0, keys, 0], [0, 0, 0], [9000, 11005, queries - 9], [keys, 0, 0]], 1):
        problem = Problem(GPU, queries, keys, 512, dtype=dtype, seed=seed)
        for name in static.tensors.keys() - {"starts", "ends"}:
            getattr(static, name).copy_(getattr(problem, name))
        cu.copy_(offsets(lengths, GPU.device))
        graph.replay()
        problem.starts, problem.ends = ka.causal_ranges(cu, queries, offset=20000)
        problem.verify(ids, sample=FEW)


@COUNTS
def test_calls_never_wait_for_the_device(queries):
    problem, cu = Problem(GPU, queries, 9000, 512, heads=24, dtype="e4m3"), offsets([100, 8900], GPU.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        problem.starts, problem.ends = ka.causal_ranges(cu, queries, offset=9000 - queries)
        ids = problem.select(ends=problem.ends.long())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    problem.verify(ids, sample=FEW)


@pytest.mark.parametrize("heads", [32, 24])
def test_inputs_written_late_on_a_side_stream_and_freed_at_once(heads):
    problem, side = Problem(GPU, FEW, 9000, 512, heads=heads, dtype="e4m3"), torch.cuda.Stream()
    operands = {name: torch.zeros_like(x) for name, x in problem.tensors.items()}
    torch.cuda.synchronize()
    problem.select(stream=side)  # compile and allocate now, so that the delay outlasts the next call
    torch.cuda.synchronize()

    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY)
        for name in operands:
            operands[name].copy_(problem.tensors[name])
    ids = problem.select(**operands, stream=side)
    assert torch.cuda.current_stream() != side
    operands.clear()
    # Were an operand's memory reused here, its late copy would land in one of these.
    reused = [torch.zeros_like(x) for x in [*problem.tensors.values()] * 3]
    torch.cuda.synchronize()

    assert not any(x.view(torch.uint8).any() for x in reused)
    problem.verify(ids)


def test_work_runs_on_the_current_stream():
    problem = Problem(GPU, FEW, 9000, 512)
    problem.select()
    q = torch.zeros_like(problem.q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        ids = problem.select(q=q.copy_(problem.q))
    torch.cuda.synchronize()
    problem.verify(ids)


def test_concurrent_streams_share_no_scratch():
    problems = [Problem(GPU, rows, 9000, 512, seed=seed) for seed, rows in enumerate([3, 3, 300, 300, MANY])]
    expected = [problem.check(sample=FEW) for problem in problems]
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY)  # so that every stream's work is queued before any starts
    results = [problem.select(stream=stream) for problem, stream in zip(problems, streams, strict=True)]
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


def test_inputs_on_a_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    problem = Problem(GPU._replace(device="cuda:1"), FEW, 9000, 512)
    problem.check()
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="stream must belong to the inputs' device cuda:1"):
        problem.select(stream=torch.cuda.Stream(0))


def test_a_stream_or_ranges_of_the_host_are_refused():
    problem = Problem(GPU, 3, 30, 8)
    with pytest.raises(ValueError, match="stream must belong to the inputs' device cuda:0"):
        problem.select(stream=torch.Stream(device="cpu"))
    with pytest.raises(ValueError, match="starts must be on cuda:0"):
        problem.select(starts=problem.starts.cpu())
