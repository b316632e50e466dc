"""Streams, devices and CUDA graphs."""

import pytest
import torch

import keen_attn as ka
from hstu_problems import KINDS, Problem
from sites import GPU, NAN

pytestmark = pytest.mark.gpu


def tensors_of(problem):
    mask = [x for x in problem.options.get("mask", ()) if isinstance(x, torch.Tensor)]
    return [*problem.inputs, problem.dout, *mask]


def capture(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


def within(rows, keys, len_q, len_k, mask, seed):
    """A problem whose tensors have `rows` and `keys` rows, whatever its lengths."""
    spare = rows - sum(len_q), keys - sum(len_k)
    return Problem(GPU, len_q, len_k, mask, heads=(4, 2), spare=spare, seed=seed)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("mask", KINDS)
def test_a_replay_sees_new_inputs_offsets_and_masks(monkeypatch, mask, deterministic):
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")  # which a capture must skip
    static = within(1500, 1600, [20, 30, 40, 50], [20, 30, 40, 50], mask, 0)
    graph, results = capture(lambda: static.autograd(deterministic=deterministic))
    batches = [
        ([1000, 0, 371, 129], [1100, 0, 371, 129]),
        ([0] * 4, [0] * 4),
        ([3, 70, 1, 200], [900, 70, 64, 200]),
    ]
    for seed, lengths in enumerate(batches, 1):
        for x, fresh in zip(
            tensors_of(static), tensors_of(within(1500, 1600, *lengths, mask, seed)), strict=True
        ):
            x.copy_(fresh)
        graph.replay()
        static.verify(*results)


def test_a_replay_sees_new_pages_and_splits_longer_histories():
    def pages_of(problem):
        pages = problem.pages(32, beside=True)
        cache, ids = pages["kv_cache"], pages["page_ids"]
        pages["kv_cache"] = torch.cat([cache, cache.new_full((200 - len(cache), *cache.shape[1:]), NAN)])
        pages["page_ids"] = torch.cat([ids, ids.new_full((200 - len(ids),), -1)])
        return pages

    static = within(40, 5000, [4, 4, 4], [20, 30, 40], "targets", 0)
    pages = pages_of(static)
    graph, results = capture(lambda: (static.paged(pages), static.forward()))
    for seed, lengths in enumerate([([30, 1, 9], [4000, 1, 900]), ([0, 17, 2], [50, 170, 2500])], 1):
        problem = within(40, 5000, *lengths, "targets", seed)
        fresh = [*tensors_of(problem), *pages_of(problem).values()]
        for x, new in zip([*tensors_of(static), *pages.values()], fresh, strict=True):
            x.copy_(new)
        graph.replay()
        for out in results:
            problem.verify(out)


def test_calls_never_wait_for_the_device():
    for mask in KINDS:
        problem = Problem(GPU, [3, 200], [2000, 200], mask)
        pages = problem.pages(32, beside=mask == "groups")
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = problem.autograd(), problem.autograd(deterministic=True), [problem.paged(pages)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for result in results:
            problem.verify(*result)


@pytest.mark.parametrize("dims", [(64, 64), (44, 44)], ids=["direct", "staged"])
@pytest.mark.parametrize("function", ["forward", "backward", "paged"])
def test_inputs_written_late_on_a_side_stream_and_freed_at_once(function, dims):
    problem = Problem(GPU, [300, 70], mask="groups", dims=dims)
    mask = problem.options["mask"]
    values = {"q": problem.q, "cu_seqlens_q": problem.cu_q, "cu_seqlens_k": problem.cu_k}
    values |= problem.pages(32, beside=True) if function == "paged" else {"k": problem.k, "v": problem.v}
    values |= {"dout": problem.dout} if function == "backward" else {}
    values |= {"num_targets": mask.num_targets, "num_contexts": mask.num_contexts}
    side = torch.cuda.Stream()

    def call(num_targets, num_contexts, **tensors):
        keywords = problem.keywords | {"mask": ka.Targets(num_targets, num_contexts, mask.group_size)}
        return getattr(ka, f"hstu_attention_{function}")(**tensors, **keywords, stream=side)

    operands = {name: torch.zeros_like(x) for name, x in values.items()}
    torch.cuda.synchronize()
    call(**values)  # compile and allocate now, so that the delay outlasts the next call
    torch.cuda.synchronize()

    with torch.cuda.stream(side):
        torch.cuda._sleep(300_000_000)
        for name in operands:
            operands[name].copy_(values[name])
    result = call(**operands)
    assert torch.cuda.current_stream() != side
    operands.clear()
    # Were an operand's memory reused here, its late copy would land in one of these.
    reused = [torch.zeros_like(x) for x in [*values.values()] * 3]
    torch.cuda.synchronize()

    assert not any(x.any() for x in reused)
    problem.verify(*((problem.forward(), *result) if function == "backward" else (result,)))


def test_work_runs_on_the_current_stream():
    problem = Problem(GPU, [300, 70])
    problem.autograd()
    q = problem.q.clone()
    problem.q.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        problem.q.copy_(q)
        results = problem.autograd()
    torch.cuda.synchronize()
    problem.verify(*results)


def test_concurrent_streams_share_no_scratch():
    problems = [Problem(GPU, [3, 900], [3000, 900], seed=seed) for seed in range(2)]
    problems += [Problem(GPU, [3, 1], [3000, 900], seed=seed) for seed in range(2)]
    problems[0].autograd(deterministic=True)
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # so that every stream's work is queued before any starts
    results = [
        (problem.forward(stream=stream), *problem.backward(stream=stream, deterministic=True))
        for problem, stream in zip(problems, streams, strict=True)
    ]
    torch.cuda.synchronize()
    for problem, result in zip(problems, results, strict=True):
        problem.verify(*result)


def test_inputs_on_a_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    problem = Problem(GPU._replace(device="cuda:1"), [300, 70])
    problem.check()
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="stream must belong to the inputs' device cuda:1"):
        problem.forward(stream=torch.cuda.Stream(0))


def test_a_stream_or_metadata_of_the_host_is_refused():
    problem = Problem(GPU, [30])
    with pytest.raises(ValueError, match="stream must belong to the inputs' device cuda:0"):
        problem.forward(stream=torch.Stream(device="cpu"))
    with pytest.raises(ValueError, match="cu_seqlens_q must be on cuda:0"):
        ka.hstu_attention(*problem.inputs[:3], problem.cu_q.cpu(), **problem.keywords)
