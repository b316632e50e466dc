"""The behaviour of programmable scores that every backend shares, on the kernels."""

import pytest
import torch

import keen_attn as ka
from behaviour.bias import *  # noqa: F403
from behaviour.block_masks import *  # noqa: F403
from behaviour.dropout import *  # noqa: F403
from behaviour.score_mods import *  # noqa: F403
from behaviour.scored_precision import *  # noqa: F403
from behaviour.scored_pytorch import *  # noqa: F403
from behaviour.sinks_and_lse import *  # noqa: F403
from behaviour.softcap import *  # noqa: F403
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU


def test_two_replays_of_a_graph_drop_different_weights(site):
    v = torch.eye(64, dtype=torch.bfloat16, device=site.device)[None, None]
    q, graph = torch.zeros_like(v), torch.cuda.CUDAGraph()
    ka.attention(q, q, v, dropout_p=0.5, backend=site.backend)
    with torch.cuda.graph(graph):
        out = ka.attention(q, q, v, dropout_p=0.5, backend=site.backend)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first) and out.unique().tolist() == [0, 2 / 64]
