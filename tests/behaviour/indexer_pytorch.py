"""The indexer among PyTorch's features: autograd, autocast, deterministic mode and compilation."""

import pytest
import torch

import keen_attn as ka
from indexer_problems import Problem
from sites import offsets


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_inputs_that_require_grad(site, dtype):
    problem = Problem(site, 20, 700, 36, heads=24, dtype=dtype)
    leaves = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in problem.tensors.items()}
    assert problem.check(**leaves).grad_fn is None
    with torch.inference_mode():
        problem.check(**leaves, out=problem.starts.new_empty(20, 36))


def test_autograd_notices_overwritten_ids(site):
    problem = Problem(site, 20, 700, 36)
    ids = problem.select()
    gathered = torch.nn.functional.embedding(ids, problem.k.float().requires_grad_())
    problem.select(out=ids)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gathered.sum().backward()


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_autocast_casts_q_and_k_alone(site, dtype):
    problem = Problem(site, 20, 3000, 512, dtype=dtype, exact=False)
    expected = problem.check()
    q = problem.q.float() * (1 + 2.0**-12) if dtype == "bf16" else problem.q
    with torch.autocast(site.device, torch.bfloat16):
        results = problem.select(q=q), problem.select(q=q, out=torch.empty_like(expected))
    assert all(torch.equal(ids, expected) for ids in results)


def test_deterministic_mode(site):
    problem = Problem(site, 20, 700, 36).scatter_ranges()
    torch.use_deterministic_algorithms(True)  # which also fills every new tensor with NaN or the largest int
    try:
        ids = problem.select()
    finally:
        torch.use_deterministic_algorithms(False)
    problem.verify(ids)


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_one_compiled_graph_serves_every_length_offset_and_topk(site, dtype, fresh_compiler):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def layer(q, k, weights, k_scale, cu, offset, topk):
        ranges = ka.causal_ranges(cu, q.shape[0], offset=offset)
        return ka.dsa_topk(q, k, weights, *ranges, topk, k_scale=k_scale, backend=site.backend)

    for step, (rows, lengths, offset, topk) in enumerate(
        [(20, [90, 300], 350, 36), (45, [5, 0, 700], 600, 9)]
    ):
        problem, cu = Problem(site, rows, sum(lengths), topk, dtype=dtype), offsets(lengths, site.device)
        problem.starts, problem.ends = ka.causal_ranges(cu, rows, offset=offset)
        weights = problem.weights.clone().requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            problem.verify(layer(problem.q, problem.k, weights, problem.k_scale, cu, offset, topk))


def test_a_compiled_call_fills_out(site, fresh_compiler):
    problem = Problem(site, 20, 700, 36)
    out = problem.starts.new_full((20, 40), 7)[:, 2:-2]
    problem.select(torch.compile(ka.dsa_topk, fullgraph=True, backend="aot_eager"), out=out)
    problem.verify(out)
