"""Modified scores under PyTorch's compiler, export, checkpointing and other modes."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import keen_attn as ka
import scored_problems
from behaviour.tensor_kinds import kinds
from hstu_problems import Problem
from keen_attn.ops import softmax_dispatch
from scored_problems import (
    assert_near,
    by_distance,
    check,
    compare,
    everything,
    learn,
    normal,
    packed,
    padded,
    run,
)
from softmax_oracle import BF16
from softmax_problems import Padded
from watcher import Watcher

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


class Layer(torch.nn.Module):
    """Its `score_mod` captures a parameter, a tensor that the forward computes, and a length."""

    def __init__(self, site):
        super().__init__()
        self.table, self.sink = (torch.nn.Parameter(normal(site, *shape)) for shape in ((4, 32), (4,)))
        self.backend = site.backend

    def forward(self, q, k, v):
        length, slopes = q.shape[2], self.table[:, 0].sigmoid()

        def score_mod(score, b, h, i, j):
            return by_distance(score, b, h, i, j, self.table) - slopes[h] * abs(i - j) / length

        return ka.attention(q, k, v, score_mod=score_mod, sink=self.sink, backend=self.backend)


def assert_same_layer(site, layer, other, length):
    problem = learn(Padded(site, 2, length, length + 9, heads=(4, 2)))
    results = []
    for each in (layer, other):
        out = each(problem.q, problem.k, problem.v)
        results.append((out, *torch.autograd.grad(out, [problem.q, *each.parameters()], problem.dout)))
    for want, got in zip(*results, strict=True):
        assert_near(got, want, BF16)


def test_one_compiled_layer_serves_all_lengths(site, fresh_compiler):
    layer, counter = Layer(site), CompileCounter()
    counted = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    assert_same_layer(site, layer, counted, 41)
    count = counter.frame_count
    assert_same_layer(site, layer, counted, 70)
    assert counter.frame_count == count


@pytest.mark.parametrize("strict", [False, True])
def test_a_layer_exported_without_gradients_has_them(site, strict):
    layer, problem = Layer(site), Padded(site, 2, 30, 45, heads=(4, 2))
    queries, keys = ({2: torch.export.Dim(name, min=2)} for name in ("queries", "keys"))
    with torch.no_grad():
        operands = problem.q, problem.k, problem.v
        program = torch.export.export(layer, operands, dynamic_shapes=(queries, keys, keys), strict=strict)
    assert_same_layer(site, layer, program.module(), 70)


@pytest.fixture
def drawn_seed(monkeypatch):
    """On a GPU a compiled graph has generators of its own, so the oracle takes the first forward's seed."""
    forward, seeds = softmax_dispatch.scored.forward, []

    def run(tensors, *arguments, run=forward.run):
        seeds.append(tensors["seed"].clone())
        return run(tensors, *arguments)

    monkeypatch.setattr(forward, "run", run)
    monkeypatch.setattr(scored_problems, "seed_after", lambda *_: seeds[0])


@pytest.mark.parametrize("return_lse", [False, True])
def test_everything_compiled(site, fresh_compiler, drawn_seed, return_lse):
    problem = packed(site)
    check(problem, compiled(ka.attention_packed), **everything(site, problem), return_lse=return_lse)


def test_compiled_hstu(site, fresh_compiler):
    features = {
        "bias": normal(site, 131, 131, learns=False),
        "score_mod": by_distance,
        "tables": [normal(site, 4, 32)],
    }
    check(packed(site, "causal", Problem), compiled(ka.hstu_attention), **features)


def test_a_compiled_block_mask(site, fresh_compiler):
    mask = create_block_mask(lambda b, h, i, j: ~(i + 53 < j), None, None, 150, 203, site.device, 64)
    visible = torch.ones(2, 4, 150, 203, dtype=torch.bool, device=site.device).tril(53)
    check(padded(site, "full"), compiled(ka.attention), visible=visible, mask=mask)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_everything_checkpointed(site, fresh_compiler, drawn_seed, wrap):
    def checkpointed(q, k, v, **keywords):
        return checkpoint(lambda *qkv: ka.attention(*qkv, **keywords), q, k, v, use_reentrant=False)

    problem = padded(site)
    check(problem, wrap(checkpointed), **everything(site, problem))


def test_two_checkpointed_layers_with_dynamic_shapes(site, fresh_compiler):
    """Dynamo fails if they share a symbolic float, which a default argument could be."""

    def layers(q, k, v):
        return checkpoint(layer, checkpoint(layer, q, k, v, use_reentrant=False), k, v, use_reentrant=False)

    layer, problem = Layer(site), padded(site)
    operands = problem.q, problem.k, problem.v
    assert_near(compiled(layers, dynamic=True)(*operands), layers(*operands), BF16)


def test_everything_through_the_operator(site):
    problem = padded(site)
    with Watcher():
        check(problem, **everything(site, problem))


def test_autocast_leaves_tables_and_the_lse_in_fp32(site):
    problem = learn(padded(site))
    features = everything(site, problem) | {"return_lse": True}
    wanted = run(problem, **features)
    with torch.autocast(site.device, BF16):
        got = run(problem, lambda q, k, v, **more: ka.attention(q.float(), k, v, **more), **features)
    assert [x.dtype for x in got.values()] == [x.dtype for x in wanted.values()]
    compare(got, wanted, BF16)


@kinds
@pytest.mark.parametrize("name", ["bias", "sink", "tables"])
def test_tables_whose_memory_does_not_hold_their_values(site, name, kind):
    problem = learn(padded(site))
    features = everything(site, problem)
    forms = [
        x.requires_grad_() for x in kind((features[name][0] if name == "tables" else features[name]).detach())
    ]
    got, wanted = (run(problem, **features | {name: [x] if name == "tables" else x}) for x in forms)
    compare({name: x.clone() for name, x in got.items()}, wanted, BF16)


@pytest.mark.parametrize("path", [nullcontext, Watcher], ids=["direct", "operator"])
def test_tables_have_no_second_or_forward_derivative(site, path):
    problem, bias = padded(site), normal(site, 150, 203)
    with path():
        (grad,) = torch.autograd.grad(problem.forward(bias=bias), bias, problem.dout, create_graph=True)
        with pytest.raises(ka.UnsupportedError, match="cannot differentiate twice"):
            torch.autograd.grad(grad.square().sum() + bias.sum(), bias)
    with forward_ad.dual_level(), pytest.raises(ka.UnsupportedError, match="no forward-mode derivative"):
        dual = forward_ad.make_dual(bias.detach(), bias.detach())
        problem.forward(score_mod=lambda score, b, h, i, j: score + dual[i, j])


def test_a_second_call_reads_what_its_function_captures_then(site):
    problem, captured = padded(site), {}

    def score_mod(score, b, h, i, j):
        return score * captured["gain"] + captured["table"][j].to(score.device)

    for gain in (0.5, 2.0):
        captured.update(gain=gain, table=normal(site, 203, learns=False) * gain)
        got = problem.forward(score_mod=score_mod)
        assert_near(got, problem.forward(scale=gain / 8, bias=captured["table"]), BF16)
