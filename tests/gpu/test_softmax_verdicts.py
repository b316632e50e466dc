"""The check of the anchored backward, which Blackwell's kernels lack."""

import pytest
import torch

from attention_specs import softmax_spec
from behaviour.softmax_verdicts import *  # noqa: F403
from keen_attn.runtime.devices import describe
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site(request):
    dim = request.node.callspec.params.get("dim", 128)
    if not softmax_spec(torch.bfloat16, dim, dim, "band", True, True, arch=describe(0).arch).anchored:
        pytest.skip("this family runs the centered backward at this size")
    return GPU
