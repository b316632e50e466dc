"""Differentiating twice raises, however it is asked for. A graph that is never used does no harm."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import keen_attn as ka
from keen_attn.compat import fbgemm, kohaku, meta, xtuner
from operator_calls import DIFFERENTIABLE, first_of, leaves_of
from watcher import Watcher

refused = partial(pytest.raises, ka.UnsupportedError, match="cannot differentiate twice")


@pytest.mark.parametrize("path", [nullcontext, Watcher], ids=["direct", "operator"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_no_second_derivative_is_dropped(site, name, path):
    call = DIFFERENTIABLE[name](site)
    leaves = leaves_of(call)
    with path():
        out, inputs = first_of(call(**leaves)), list(leaves.values())
        dout = out.detach().cos()
        wanted = torch.autograd.grad(out, inputs, dout, retain_graph=True)
        grads = torch.autograd.grad(out, inputs, dout, create_graph=True)
        assert all(map(torch.equal, grads, wanted))
        for grad in grads:
            for leaf in inputs:  # a penalty beside a term that has a gradient anyway
                with refused():
                    torch.autograd.grad(grad.square().sum() + leaf.sum(), leaf, retain_graph=True)

        grad, *_ = torch.autograd.grad(out, inputs, dout.requires_grad_(), create_graph=True)
        with refused():
            torch.autograd.grad(grad.sum() + dout.sum(), dout)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_batch_of_first_derivatives_is_served(site, name):
    """As `jacobian(..., vectorize=True)` asks for them."""
    call = DIFFERENTIABLE[name](site)
    leaves = leaves_of(call)
    out, inputs = first_of(call(**leaves)), list(leaves.values())
    douts = torch.stack([out.detach().cos(), out.detach().sin()])
    wanted = zip(*(torch.autograd.grad(out, inputs, x, retain_graph=True) for x in douts), strict=True)
    got = torch.autograd.grad(out, inputs, douts, is_grads_batched=True)
    assert all(map(torch.equal, got, map(torch.stack, wanted)))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_tangent_of_the_incoming_gradient_is_not_dropped(site, name):
    call = DIFFERENTIABLE[name](site)
    out = first_of(call(**leaves_of(call)))
    with forward_ad.dual_level(), refused():
        out.backward(forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out)))


@pytest.mark.parametrize("name", ["attention", "checkpointed", "kohaku", "fbgemm", "meta", "xtuner"])
def test_a_hessian_is_refused(site, name):
    cu, ids = torch.tensor([0, 2], device=site.device), torch.tensor([[[0, 1]]] * 2, device=site.device)
    attention = partial(ka.attention, backend=site.backend)
    shape, function = {
        "attention": ((1, 1, 2, 64), lambda x: attention(x, x, x)),
        "checkpointed": ((1, 1, 2, 64), lambda x: checkpoint(attention, x, x, x, use_reentrant=False)),
        "kohaku": ((1, 1, 2, 64), lambda x: kohaku.attention(x, x, x)),
        "fbgemm": ((2, 1, 64), lambda x: fbgemm.hstu_attn_varlen_func(x, x, x, cu, cu, None, None, 2, 2)),
        "meta": ((2, 1, 64), lambda x: meta.hstu_mha(2, 1.0, x, x, x, cu)),
        "xtuner": ((2, 1, 576), lambda x: xtuner.sparse_mla(x, x, ids, None, 512)[0]),
    }[name]
    x = torch.ones(shape, dtype=torch.bfloat16, device=site.device)
    with refused():
        torch.autograd.functional.hessian(lambda x: function(x).sum(), x)
