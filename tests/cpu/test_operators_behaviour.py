"""What all operators share, on the torch backend."""

import pytest
import torch
from torch.utils import _pytree as pytree

from behaviour.second_derivatives import *  # noqa: F403
from behaviour.tensor_kinds import *  # noqa: F403
from keen_attn.eager import hstu, indexer, indexer_loss, softmax, sparse
from sites import CPU


@pytest.fixture
def site():
    return CPU


@pytest.fixture(autouse=True)
def backends_read_memory(monkeypatch):
    """The torch backend would cope with any tensor. Hold it to those that a kernel can read."""

    def strict(run):
        def checked(*arguments):
            for x in filter(torch.is_tensor, pytree.tree_leaves(arguments)):
                assert type(x) is torch.Tensor and not x.is_neg() and (x.data_ptr() or not x.numel())
            return run(*arguments)

        return checked

    for backend in (hstu, indexer, indexer_loss, softmax, sparse):
        for name in {"forward", "backward", "paged", "select"} & set(vars(backend)):
            monkeypatch.setattr(backend, name, strict(getattr(backend, name)))
