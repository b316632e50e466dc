"""Tensors whose memory does not hold their values act as plain ones, in any argument of any function."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils import _pytree as pytree

import keen_attn as ka
from operator_calls import CALLS, DIFFERENTIABLE, GIVEN_OUTPUTS, first_of, leaves_of
from override_tools import needs_torchscript


def wrapped(x):
    return AsyncCollectiveTensor(x.clone()), x.clone()


def negated(x):
    """What `z.conj().imag` is, for any dtype with a sign."""
    return (torch._neg_view(-x), x.clone()) if x.itemsize > 1 else None


def zero(x):
    """What autograd passes on for a gradient that it knows to be zero."""
    if not x.is_floating_point() or x.itemsize == 1:
        return None
    return torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device), torch.zeros_like(x)


# Each gives a tensor of its kind and a plain one of equal values, or None if `x` can have no such form.
kinds = pytest.mark.parametrize("kind", [wrapped, negated, zero])


def assert_equal(got, wanted, where):
    for a, b in zip(pytree.tree_leaves(got), pytree.tree_leaves(wanted), strict=True):
        assert torch.equal(a.clone(), b), where


def variants(arguments, kind):
    """For each tensor in turn, those in masks too: its name, and the arguments with each of its forms."""
    paths, structure = pytree.tree_flatten_with_path(arguments)
    values = [x for _, x in paths]
    for i, (path, x) in enumerate(paths):
        if torch.is_tensor(x) and (forms := kind(x)):
            yield path[0].key, [structure.unflatten([*values[:i], form, *values[i + 1 :]]) for form in forms]


@kinds
@pytest.mark.parametrize("name", CALLS)
def test_any_argument(site, name, kind):
    call = CALLS[name](site)
    call()  # HSTU then remembers its launch
    for key, (odd, plain) in variants(call.keywords, kind):
        if kind is zero and key in GIVEN_OUTPUTS:
            with pytest.raises(RuntimeError, match="ZeroTensors are immutable"):
                call(**odd)
        else:
            wanted = pytree.tree_map(torch.clone, call(**plain))
            assert_equal(call(**odd), wanted, key)
            if key in GIVEN_OUTPUTS:
                assert any(torch.equal(odd[key].clone(), x) for x in pytree.tree_leaves(wanted)), key


@kinds
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_with_any_argument(site, name, kind):
    call = DIFFERENTIABLE[name](site)
    names, dout = leaves_of(call), first_of(call()).cos()

    def gradients(dout, **arguments):
        leaves = {name: arguments[name].detach().requires_grad_() for name in names}
        return torch.autograd.grad(first_of(call(**arguments | leaves)), list(leaves.values()), dout)

    for key, (odd, plain) in variants(call.keywords | {"dout": dout}, kind):
        assert_equal(gradients(**odd), gradients(**plain), key)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_saved_metadata_that_comes_back_wrapped(site, name):
    def unpack(x):
        return x if x.is_floating_point() else AsyncCollectiveTensor(x)

    def gradients():
        leaves = leaves_of(call)
        return torch.autograd.grad(first_of(call(**leaves)).sum(), list(leaves.values()))

    call = DIFFERENTIABLE[name](site)
    plain = gradients()  # which the next call repeats
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        assert_equal(gradients(), plain, name)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", CALLS)
def test_jit_trace_is_refused(site, name):
    call = CALLS[name](site)
    call()
    key, x = next(iter(call.keywords.items()))
    with pytest.raises(ka.UnsupportedError, match="torch.jit.trace cannot record"):
        torch.jit.trace(lambda x: call(**{key: x}), x)
