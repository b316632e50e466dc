"""Dropout: one mask in every pass and backend."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import keen_attn as ka
from scored_problems import check, normal, packed, padded
from softmax_oracle import BF16, FP16
from softmax_problems import precisions


@pytest.mark.parametrize("make", [padded, packed])
@pytest.mark.parametrize("p", [0.1, 0.9])
def test_dropout_has_the_documented_mask(site, make, p):
    for precision in precisions(site):
        check(make(site, dtype=FP16, precision=precision), dropout_p=p)


def test_dropout_leaves_the_lse_alone(site):
    check(padded(site), dropout_p=0.5, return_lse=True)


def test_dropping_everything(site):
    got = check(padded(site), dropout_p=1, sink=normal(site, 4))
    assert not any(x.any() for x in got.values())


def shown_weights(site, function=ka.attention, p=0.5, size=64):
    """With q = k = 0 and v = `dout` = the identity, the output and `dv` are the weights."""
    v = torch.eye(size, dtype=BF16, device=site.device).repeat(2, 2, 1, 1).requires_grad_()
    q = torch.zeros_like(v)
    out = function(q, q, v, dropout_p=p, backend=site.backend)
    return out.detach(), torch.autograd.grad(out, v, v.detach())[0]


@pytest.mark.parametrize("p", [0.01, 0.5, 0.75])
def test_the_rate_is_met_and_each_head_and_call_has_its_own_mask(site, p):
    torch.manual_seed(0)
    masks = torch.cat([shown_weights(site, p=p, size=128)[0].flatten(0, 1) == 0 for _ in range(3)])
    assert abs(masks.float().mean() - p) < 1 / 256
    assert len(masks.unique(dim=0)) == len(masks)


def checkpointed(*operands, **keywords):
    return checkpoint(ka.attention, *operands, use_reentrant=False, **keywords)


@pytest.mark.parametrize("function", [ka.attention, checkpointed])
@pytest.mark.parametrize("budget", [None, 0, 1], ids=["eager", "no memory", "compiled"])
def test_both_passes_drop_the_same_weights(site, fresh_compiler, function, budget):
    if budget is not None:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=budget or 0):
        (out, dv), (other, _) = shown_weights(site, function), shown_weights(site, function)
    assert torch.equal(dv, out.mT) and not torch.equal(out, other)
    assert out.unique().tolist() == [0, 2 / 64]


def test_inductor_keeps_the_mask_without_memory(site, fresh_compiler):
    with torch._functorch.config.patch(activation_memory_budget=0):
        out, dv = shown_weights(site, torch.compile(ka.attention, fullgraph=True))
    assert out.any() and torch.equal(dv, out.mT)


def test_two_calls_in_one_compiled_graph_differ(site, fresh_compiler):
    def twice(*operands, **keywords):
        return ka.attention(*operands, **keywords) - ka.attention(*operands, **keywords)

    out, dv = shown_weights(site, torch.compile(twice, fullgraph=True, backend="aot_eager"))
    assert out.any() and torch.equal(dv, out.mT)
