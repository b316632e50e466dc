"""The FlashAttention adapters, on the kernels."""

import pytest
import torch

from behaviour.compat_flash import *  # noqa: F403
from behaviour.compat_flash_cache import *  # noqa: F403
from behaviour.compat_flash_cache import Step
from compat_tools import backend_of_site  # noqa: F401
from keen_attn.compat import flash_attn
from scored_problems import assert_near
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU


def test_a_graph_replays_a_step_at_new_lengths():
    step = Step(GPU, 16, rows=1, new=1).with_rotary(16, True)
    step.call(flash_attn, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step.call(flash_attn, causal=True)
    step.arguments["cache_seqlens"] += 1
    results, caches = step.expected(causal=True)
    graph.replay()
    assert_near(out, torch.stack([x for x, _ in results]), torch.bfloat16)
    step.assert_caches(caches)
