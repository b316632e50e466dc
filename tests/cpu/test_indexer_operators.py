"""The indexer's registered operators, and what tracers see of them."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import keen_attn as ka
from indexer_problems import Problem
from sites import CPU


class Layer(torch.nn.Module):
    def forward(self, q, k, weights, cu):
        ranges = ka.causal_ranges(cu, q.shape[0], offset=k.shape[0] - q.shape[0])
        return ka.dsa_topk(q, k, weights, *ranges, 6)


def inputs(problem):
    return problem.q, problem.k, problem.weights, torch.tensor([0, len(problem.k)])


def test_operators_pass_pytorchs_own_checks():
    problem, operators = Problem(CPU, 5, 20, 6), torch.ops.keen_attn
    Layer()(*inputs(problem))  # the first use of a function registers its operator
    operands = problem.q, problem.k, problem.weights.requires_grad_(), None, problem.starts, problem.ends
    for operator, arguments in [
        (operators.dsa_topk_v1, (*operands, 6, "auto")),
        (operators.causal_ranges_v1, (torch.tensor([0, 3, 9]), 5, 2)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_tensors_without_data(mode):
    with mode():
        q, k, weights = (torch.empty(shape, requires_grad=True) for shape in [(9, 4, 8), (11, 8), (9, 4)])
        ids = Layer()(q, k, weights, torch.empty(3, dtype=torch.int64))
    assert (ids.shape, ids.dtype, ids.requires_grad) == ((9, 6), torch.int32, False)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_lengths(strict):
    first, second = Problem(CPU, 5, 20, 6), Problem(CPU, 30, 70, 6)
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 3 + [None]
    program = torch.export.export(Layer(), inputs(first), dynamic_shapes=shapes, strict=strict)
    second.verify(program.module()(*inputs(second)))


def test_inductor_serves_every_length_with_one_graph(fresh_compiler):
    layer = torch.compile(Layer(), fullgraph=True, dynamic=True)
    for step, problem in enumerate([Problem(CPU, 5, 20, 6), Problem(CPU, 30, 70, 6)]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            problem.verify(layer(*inputs(problem)))
