"""Fixtures for the tests of `ka.override_sdpa`."""

import pytest
import torch
import torch.nn.functional as F

from keen_attn.integrations import sdpa
from keen_attn.ops import softmax_dispatch

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)


@pytest.fixture(autouse=True)
def no_override_outlives_a_test(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", F.scaled_dot_product_attention)
    monkeypatch.setattr(sdpa, "_stack", [])


@pytest.fixture
def passes(monkeypatch):
    """The passes of softmax attention that reach a backend, in order."""
    names = []

    def watch(differentiable, name):
        operator = getattr(differentiable, name)
        run = operator.run

        def counted(tensors, *options):
            """It keeps a `Launch` to itself, so that each pass comes here."""
            names.append(name)
            if launch := run(tensors, *options):
                launch(tensors)

        monkeypatch.setattr(operator, "run", counted)

    for differentiable in (softmax_dispatch.attention, softmax_dispatch.scored):
        watch(differentiable, "forward")
        watch(differentiable, "backward")
    return names
