"""Memory use, sizes past 16 and 32 bits, and metadata that holds garbage."""

import gc

import pytest
import torch

import keen_attn as ka
from hstu_problems import KINDS, Problem, assert_accurate
from sites import GPU, NAN, offsets

pytestmark = pytest.mark.gpu

SCRATCH = 48 << 20  # the allowance for memory that does not grow with the inputs


def extra_memory(call):
    """The most bytes that `call` holds at once, beyond what it returns."""
    gc.collect()  # another test's tensors would count if they were freed during the call
    torch.cuda.reset_peak_memory_stats()
    results = call()
    requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]  # not rounded to blocks
    del results
    return requested["peak"] - requested["current"]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.large
def test_memory_is_at_most_an_fp32_copy_of_each_gradient(deterministic):
    # Each slice takes 128 MiB, so a copy of one would show.
    projection = torch.randn(32 * 4096, 4, 4, 128, dtype=torch.bfloat16, device=GPU.device)
    dout, q, k, v = projection.unbind(1)
    arguments = q, k, v, offsets([4096] * 32, GPU.device)
    options = {"scaling_seqlen": 4096, "causal": True, "deterministic": deterministic, "backend": GPU.backend}
    assert extra_memory(lambda: ka.hstu_attention_forward(*arguments, **options)) <= SCRATCH
    out, dq, dk, dv = torch.empty_like(projection).unbind(1)
    assert extra_memory(lambda: ka.hstu_attention_forward(*arguments, out=out, **options)) <= SCRATCH
    extra = extra_memory(lambda: ka.hstu_attention_backward(dout, *arguments, dq=dq, dk=dk, dv=dv, **options))
    assert extra <= 3 * 4 * q.numel() + SCRATCH


def test_a_paged_call_does_not_copy_the_cache():
    cache = torch.randn(8192, 2, 32, 4, 64, dtype=torch.bfloat16, device=GPU.device)  # 256 MiB
    q = torch.randn(8 * 16, 4, 64, dtype=torch.bfloat16, device=GPU.device)
    cu_q, cu_k, indptr = (offsets([n] * 8, GPU.device) for n in (16, 32768, 1024))
    arguments = q, cache, cu_q, cu_k, torch.arange(8192, device=GPU.device), indptr
    options = {"scaling_seqlen": 4096, "causal": True, "backend": GPU.backend}
    assert extra_memory(lambda: ka.hstu_attention_paged(*arguments, **options)) <= SCRATCH


@pytest.mark.large
def test_more_than_65535_heads():
    problem = Problem(GPU, [3], heads=(65540, 65540), dims=(32, 32))
    results, expected = problem.autograd(), problem.expected()
    problem.compare(results, expected)
    problem.compare(*([x[:, 65500:] for x in xs] for xs in (results, expected)))


def test_strided_rows_past_2_to_the_31_elements():
    problem = Problem(GPU, [1000, 2900, 400])
    buffer = problem.q.new_empty(4300, 4096, 2, 64)  # row 4,096 starts at element 2 ** 31
    for column, name in enumerate(("q", "k", "v", "dout")):
        setattr(problem, name, buffer[:, column].copy_(getattr(problem, name)))
    out, dq, dk, dv = buffer[:, 4:8].fill_(NAN).unbind(1)
    problem.verify(problem.forward(out=out), *problem.backward(dq=dq, dk=dk, dv=dv))


@pytest.mark.large
def test_dense_rows_past_2_to_the_31_elements():
    """Here the kernels' own accumulators pass the limit too."""
    if torch.cuda.mem_get_info()[1] < 64 << 30:
        pytest.skip("needs a GPU with 64 GiB")
    problem = Problem(GPU, [130, 71], heads=(8, 8), dims=(128, 128), alpha=1 / 128)
    problem.k = problem.v = problem.dout = problem.q
    expected, cu = problem.expected(), problem.cu_q
    repeats = 2**31 // problem.q.numel() + 3
    problem.k = problem.v = problem.dout = problem.q = problem.q.repeat(repeats, 1, 1)
    problem.cu_q = problem.cu_k = offsets(problem.len_q * repeats, GPU.device)

    def verify(name, got, want):
        for period in (0, repeats // 2, repeats - 3, repeats - 2, repeats - 1):
            assert_accurate(name, got.unflatten(0, (repeats, -1))[period], want, cu)

    verify("out", problem.forward(), expected[0])
    for name, got, want in zip(("dq", "dk", "dv"), problem.backward(), expected[1:], strict=True):
        verify(name, got, want)


def test_pages_past_2_to_the_31_elements():
    problem = Problem(GPU, [20, 130], [700, 300])
    pages = problem.pages(32)
    cache = pages["kv_cache"]
    first = 2**31 // cache[0].numel() - len(cache) // 2
    large = cache.new_empty(first + len(cache), *cache.shape[1:])
    large[first:] = cache
    problem.verify(problem.paged(pages, kv_cache=large, page_ids=pages["page_ids"] + first))


def garbage_like(x, generator):
    """Plausible values out of order, mixed with the extremes of the dtype."""
    limits = torch.iinfo(x.dtype)
    extremes = torch.tensor([limits.min, limits.max, -1, 0, 2**31 - 1, -(2**31), 2**30, 65536], dtype=x.dtype)
    plausible = torch.randint(-50, 900, x.shape, generator=generator, dtype=x.dtype)
    extreme = extremes[torch.randint(len(extremes), x.shape, generator=generator)]
    return torch.where(torch.rand(x.shape, generator=generator) < 0.3, extreme, plausible)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("len_q", [[130, 5, 300, 0, 64], [1, 2, 1, 0, 3]], ids=["many", "few"])
@pytest.mark.parametrize("mask", [*KINDS, "meta"])
def test_garbage_metadata_stays_in_bounds_and_ends(mask, len_q, index_dtype):
    problem = Problem(GPU, len_q, [130, 40, 2300, 7, 64], mask, heads=(4, 2), index_dtype=index_dtype)
    pages = problem.pages(32, beside=mask in ("groups", "meta"))
    metadata = [problem.cu_q, problem.cu_k, pages["page_ids"], pages["page_indptr"]]
    metadata += [x for x in problem.options.get("mask", ()) if isinstance(x, torch.Tensor)]
    originals = [x.clone() for x in metadata]

    # A far access faults. A near write lands on the sevens around each output.
    guard = 1024
    outputs = problem.q, problem.q, problem.q, problem.k, problem.v
    buffers = [x.new_full((guard + len(x) + guard, *x.shape[1:]), 7) for x in outputs]
    paged, out, dq, dk, dv = (x[guard:-guard] for x in buffers)

    generator = torch.Generator().manual_seed(0)
    for victims in [[x] for x in metadata] * 3 + [metadata] * 6:
        for x in victims:
            x.copy_(garbage_like(x, generator))
        problem.paged(pages, out=paged)
        problem.forward(out=out)
        for deterministic in (False, True):
            problem.backward(dq=dq, dk=dk, dv=dv, deterministic=deterministic)
        assert all((x[:guard] == 7).all() and (x[-guard:] == 7).all() for x in buffers)
        for x, original in zip(metadata, originals, strict=True):
            x.copy_(original)

    # No scratch state is left damaged.
    problem.check()
    problem.check(deterministic=True)
    problem.verify(problem.paged(pages))
