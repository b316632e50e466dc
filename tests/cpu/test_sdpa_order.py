"""The order of the drop-in's result: beside PyTorch's on a CPU, and by its rules for each kind of GPU."""

import pytest
import torch

from behaviour.sdpa_order import *  # noqa: F403
from behaviour.sdpa_order import LAYOUTS, moved, order, sized
from keen_attn.ops import sdpa_order
from keen_attn.ops.sdpa_order import CUDNN, EFFICIENT, FLASH
from sites import CPU

BY_HEAD, BY_TOKEN = [3, 2, 1, 0], [3, 1, 2, 0]


@pytest.fixture
def site():
    return CPU


class OnGpu(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize(
    ("name", "on_ampere", "on_hopper"),
    [
        ("plain", BY_HEAD, BY_HEAD),
        ("mask", BY_TOKEN, BY_HEAD),
        ("value size", BY_TOKEN, BY_HEAD),
        ("causal with fewer queries", BY_TOKEN, BY_HEAD),
        ("learned mask", BY_TOKEN, BY_TOKEN),
        ("wide heads", BY_TOKEN, BY_TOKEN),
        ("strided mask", BY_HEAD, BY_HEAD),
    ],
)
def test_a_contiguous_query_is_copied_only_for_the_efficient_kernel(monkeypatch, name, on_ampere, on_hopper):
    call = {key: moved(x, "cpu") for key, x in (sized(8) | LAYOUTS[name]).items()}
    rest = call["key"], call["value"], call.get("attn_mask"), 0.0, call.get("is_causal", False), False
    by_token, by_head = (x.as_subclass(OnGpu) for x in (call["query"], call["query"].contiguous()))
    for widest, want in ((0, on_ampere), (256, on_hopper)):
        monkeypatch.setattr(sdpa_order, "_cudnns_widest", lambda _, widest=widest: widest)
        found = sdpa_order.in_pytorchs_order(by_head, *rest, FLASH + EFFICIENT + CUDNN)
        assert order(found) == want and (found is by_head) == (want == BY_HEAD)
        if want == BY_TOKEN:
            assert sdpa_order.in_pytorchs_order(by_token, *rest, FLASH + EFFICIENT + CUDNN) is by_token
