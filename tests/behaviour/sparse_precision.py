"""Sparse MLA and the indexer's loss on inputs that break the usual backward."""

import math

import pytest
import torch

import keen_attn as ka
from behaviour.softmax_precision import dtypes
from oracles.sparse import CASES, SCALE, oracle
from softmax_oracle import BF16, FP16, LIMITS
from sparse_problems import Loss


def one_query(site, q, kv, dout, sink=None, dlse=None, copies=1, **keywords):
    """As the oracle. Further `copies` of the query see no key, and keep its ids from being split."""
    q, dout = (x.expand(copies, -1, -1) for x in (q, dout))
    leaves = [x.to(site.device).detach().requires_grad_() for x in (q, kv, sink) if x is not None]
    ids = torch.full((copies, len(kv)), -1, dtype=torch.int32, device=site.device)
    ids[0] = torch.arange(len(kv))
    sink = None if sink is None else leaves[2]
    out, lse = ka.sparse_mla(*leaves[:2], ids, scale=SCALE, sink=sink, backend=site.backend, **keywords)
    given = [(out, dout)] + ([] if dlse is None else [(lse, dlse.expand(copies, -1))])
    dq, *others = torch.autograd.grad([x for x, _ in given], leaves, [x.to(site.device) for _, x in given])
    return [x.detach().cpu() for x in (out[0], lse[0], dq[0], *others)]


def assert_within_limits(results, truths, dtype):
    """A truth below the dtype's smallest normal number is measured against that number."""
    for name, got, want in zip(("out", "lse", "dq", "dkv", "dsink"), results, truths, strict=False):
        size = max(float(want.norm()), torch.finfo(dtype).tiny * want.numel() ** 0.5)
        error = float((got - want).norm()) / size
        assert error <= (1e-5 if name == "lse" else LIMITS[dtype]), f"{name}: {error:.2e}"


def check_case(site, case, dtype, heads, keys, **keywords):
    inputs = CASES[case](heads, keys, dtype)
    assert_within_limits(one_query(site, *inputs, **keywords), oracle(*inputs), dtype)


@dtypes
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_hard_inputs(site, heads, case, dtype):
    check_case(site, case, dtype, heads, 2048)


@dtypes
@pytest.mark.parametrize("case", CASES)
def test_hard_inputs_among_many_queries(site, case, dtype):
    check_case(site, case, dtype, 20, 2048, copies=2 if site.backend == "torch" else 300, deterministic=True)


@pytest.mark.parametrize("case", ["offset_16", "peak_8", "size_1e4"])
def test_hard_inputs_with_keys_that_are_all_value(site, case):
    q, kv, dout = CASES[case](64, 1000, BF16)
    inputs = q[:, :512], kv[:, :512], dout
    assert_within_limits(one_query(site, *inputs), oracle(*inputs), BF16)


@dtypes
@pytest.mark.parametrize("case", ["normal", "offset_16", "rope_channel", "peak_8"])
@pytest.mark.parametrize("lead", [None, 12, 0, -4, -200])
def test_a_sink_and_the_gradient_of_lse(site, lead, case, dtype):
    """Either makes a row's gradients sum to more than 0, which the correction must leave alone."""
    inputs = CASES[case](24, 300, dtype)
    sink = None if lead is None else (oracle(*inputs)[1] - lead).float()
    for dlse in None, 4 * torch.randn(24, generator=torch.Generator().manual_seed(1)):
        assert_within_limits(one_query(site, *inputs, sink, dlse), oracle(*inputs, sink, dlse), dtype)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize(("case", "small"), [("normal", 3e-4), ("offset_16", 3e-4), ("peak_8", 0.1)])
def test_small_and_large_gradients_in_fp16(site, case, small, heads, deterministic):
    """Each query has keys of its own. The gradients of the first one's scores are far below 2^-14."""
    q, kv, dout = CASES[case](heads, 2048, FP16)
    large = 4 if deterministic else 300  # the deterministic sums have one unit for all queries
    douts = torch.stack([dout * size for size in (small, large, 1)])
    leaves = [x.to(site.device).requires_grad_() for x in (q.repeat(3, 1, 1), kv.repeat(3, 1))]
    ids = torch.arange(3 * 2048, device=site.device).view(3, -1)
    out, _ = ka.sparse_mla(*leaves, ids, scale=SCALE, deterministic=deterministic, backend=site.backend)
    dq, dkv = (x.cpu() for x in torch.autograd.grad(out, leaves, douts.to(site.device)))
    for own, *results in zip(douts, dq, dkv.chunk(3), strict=True):
        for got, want in zip(results, oracle(q, kv, own)[2:], strict=False):
            # Most of the first `dkv` is subnormal, so its own rounding is allowed for.
            assert (got - want).norm() <= max(LIMITS[FP16] * want.norm(), 1.02 * (want.half() - want).norm())


@pytest.mark.parametrize("size", [2.0**-8, 1, 2.0**6])
@pytest.mark.parametrize("of_lse", [False, True])
def test_gradients_that_reach_their_bound_in_fp16(site, of_lse, size):
    """Two keys share the weight, and their values point along `dout` and against it."""
    q, kv, dout = (torch.zeros(shape, dtype=FP16) for shape in [(16, 576), (2, 576), (16, 512)])
    q[:, 1], kv[0, 0], kv[1, 0], kv[:, 2], dout[:, 0] = 1, 6, -6, 0.5, size * (1 if of_lse else 36)
    dlse = torch.full((16,), 200.0 * size) if of_lse else None
    assert_within_limits(one_query(site, q, kv, dout, None, dlse), oracle(q, kv, dout, None, dlse), FP16)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_loss_of_lse_alone(site, deterministic):
    q, kv, dout = CASES["offset_1"](16, 200, BF16)
    leaves = [x.to(site.device).requires_grad_() for x in (torch.stack([q, q]), kv)]
    ids = torch.stack([torch.arange(200), torch.full((200,), -1)]).to(site.device)
    _, lse = ka.sparse_mla(*leaves, ids, scale=SCALE, deterministic=deterministic, backend=site.backend)
    # The second query has no keys, so its gradient may be anything.
    dq, dkv = torch.autograd.grad(lse, leaves, lse.new_tensor([1e3, math.nan])[:, None].expand(2, 16))
    truths = oracle(q, kv.detach(), 0 * dout, None, torch.full((16,), 1e3))
    assert_within_limits([truths[0], lse[0].detach().cpu(), dq[0].cpu(), dkv.cpu()], truths, BF16)
    assert not dq[1].any()


@dtypes
@pytest.mark.parametrize("case", CASES)
def test_the_loss_on_hard_attention(site, case, dtype):
    problem = Loss(site, 1, 500, 500, dtype=dtype)
    q, kv, _ = (x.to(site.device) for x in CASES[case](16, 500, dtype))
    ids = torch.arange(500, device=site.device)[None]
    problem = problem.replace(q=q[None], kv=kv, ids=ids, scale=SCALE)
    problem.verify(problem.autograd())


@dtypes
@pytest.mark.parametrize("size", [1, 4, 16])
def test_the_loss_with_an_offset_in_the_indexers_keys(site, size, dtype):
    problem = Loss(site, 4, 600, 500, dtype=dtype)
    problem.index_k += size * problem.index_k[0].round()
    problem.verify(problem.autograd())
