"""`FlopCounterMode` on the torch backend, and without values."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

import keen_attn as ka
from behaviour.flops import *  # noqa: F403
from behaviour.flops import counted, stock
from sites import CPU


@pytest.fixture
def site():
    return CPU


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_sequences_without_values_count_as_equally_long(mode):
    with mode():
        q, offsets = torch.empty(60, 2, 16), torch.empty(4, dtype=torch.int32)
        assert counted(lambda: ka.attention_packed(q, q, q, offsets)) == stock(2, [20] * 3, [20] * 3, 16, 16)


@pytest.mark.parametrize("keys", [3, 5, 20])
def test_causal_sdpa_counts_every_key(keys):
    q, k, v = (torch.ones(2, 3, *shape, requires_grad=True) for shape in ((5, 8), (keys, 8), (keys, 4)))
    got = counted(lambda: ka.scaled_dot_product_attention(q, k, v, is_causal=True).sum().backward())
    assert got == stock(3, [5] * 2, [keys] * 2, 8, 4, passes=2)


def test_hidden_keys_count_for_their_module():
    class Attend(torch.nn.Module):
        def forward(self, q, k):
            return ka.scaled_dot_product_attention(q, k, k, is_causal=True)

    with FlopCounterMode(display=False) as counter:
        Attend()(torch.ones(1, 3, 5, 8), torch.ones(1, 3, 20, 8))
    assert sum(counter.get_flop_counts()["Attend"].values()) == stock(3, [5], [20], 8, 8)


def test_a_counter_may_be_older_than_an_operator():
    q, attention = torch.randn(1, 2, 20, 16), ka.attention
    counter = FlopCounterMode(display=False)
    counter.flop_registry.clear()
    with counter:
        attention(q, q, q)
    assert counter.get_total_flops() == stock(2, [20], [20], 16, 16)


def test_every_operator_with_products_has_a_formula():
    for name in ka.__all__:
        getattr(ka, name)
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("keen_attn::")]
    lacking = [name for name in names if getattr(torch.ops.keen_attn, name[11:]) not in flop_registry]
    assert names and all("ranges" in name or "write_cache" in name for name in lacking), lacking
