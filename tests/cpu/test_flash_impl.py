"""PyTorch's flash attention operators, on the torch backend."""

import pytest
import torch
from torch.nn import attention

import keen_attn as ka
from behaviour.flash_impl import *  # noqa: F403
from behaviour.flash_impl import activate, aten
from keen_attn.integrations.flash import register
from override_tools import passes  # noqa: F401
from sites import CPU


@pytest.fixture
def site():
    return CPU


def test_auto_leaves_dropout_to_the_kernel_that_was_there(monkeypatch, passes):  # noqa: F811
    monkeypatch.setattr("keen_attn.errors._warned", set())
    q, calls = torch.randn(1, 2, 8, 16), []

    def stock(query, key, value, dropout_p=0.0, *, scale=None):
        calls.append((dropout_p, scale))
        return query + 1, query, None, None, 8, 8, query, query, query

    attention.restore_flash_attention_impl()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", stock, "CPU")
        activate("auto")
        with pytest.warns(ka.FallbackWarning, match="PyTorch's flash attention: .* no dropout_p"):
            assert torch.equal(aten._scaled_dot_product_flash_attention(q, q, q, 0.5, scale=2.0)[0], q + 1)
        aten._scaled_dot_product_flash_attention(q, q, q)
        assert (calls, passes) == ([(0.5, 2.0)], ["forward"])
        attention.restore_flash_attention_impl()
        aten._scaled_dot_product_flash_attention(q, q, q)
        assert (calls, passes) == ([(0.5, 2.0), (0.0, None)], ["forward"])


def test_auto_raises_where_pytorch_has_no_kernel():
    activate("auto")
    q = torch.randn(1, 2, 8, 16)
    with pytest.raises(ka.UnsupportedError, match="no dropout_p"):
        aten._scaled_dot_product_flash_attention(q, q, q, 0.5)


def test_bad_options():
    with pytest.raises(ValueError, match="backend must be"):
        register(backend="cuda")
