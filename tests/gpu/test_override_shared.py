"""`ka.override_sdpa` on the kernels."""

import pytest
import torch

import keen_attn as ka
from behaviour.override import *  # noqa: F403
from behaviour.override import layer
from behaviour.sdpa_order import *  # noqa: F403
from override_tools import no_override_outlives_a_test, passes  # noqa: F401
from sites import GPU
from softmax_problems import Padded

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU


@pytest.mark.filterwarnings("error::keen_attn.FallbackWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_auto_gives_the_bits_of_the_kernel(compiled, fresh_compiler):
    problem = Padded(GPU, 2, 70)
    function = torch.compile(layer, fullgraph=True, dynamic=True) if compiled else layer
    with ka.override_sdpa():
        out = function(problem.q, problem.k, problem.v)
    assert torch.equal(out, problem.forward(backend="cute"))
