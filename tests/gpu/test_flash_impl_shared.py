"""PyTorch's flash attention operators, on the kernels."""

import pytest
import torch
from torch.nn.attention import SDPBackend, restore_flash_attention_impl, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import keen_attn as ka
from behaviour.flash_impl import *  # noqa: F403
from behaviour.flash_impl import activate
from override_tools import passes  # noqa: F401
from sites import GPU
from softmax_problems import Padded

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU


def imported_early(q, k, v, dropout_p=0.0, **_):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, dropout_p=dropout_p, is_causal=True)


def causal():
    return Padded(GPU, 2, 70, mask={"causal": True}, heads=(2, 2), dims=(64, 64))


def test_a_name_imported_early_runs_the_kernels_until_restored(passes):  # noqa: F811
    problem = causal()
    problem.compare(problem.autograd(imported_early), problem.expected())
    assert passes == ["forward", "forward", "backward"]
    restore_flash_attention_impl()
    problem.autograd(imported_early)
    assert len(passes) == 3


def test_auto_leaves_dropout_to_pytorch(monkeypatch, passes):  # noqa: F811
    monkeypatch.setattr("keen_attn.errors._warned", set())
    problem = causal()

    def step():
        torch.manual_seed(0)
        return problem.autograd(imported_early, dropout_p=0.25)

    activate("auto")
    with pytest.warns(ka.FallbackWarning, match="dropout_p"):
        results = step()
    restore_flash_attention_impl()
    torch.testing.assert_close(results, step())
    assert not passes
