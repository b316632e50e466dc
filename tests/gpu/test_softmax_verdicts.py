"""The check of the anchored backward, which only Hopper's kernels have."""

import pytest

from behaviour.softmax_verdicts import *  # noqa: F403
from hstu_problems import GPU
from keen_attn.kernels.targets import HOPPER
from keen_attn.runtime.devices import describe

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    if describe(0).arch != HOPPER:
        pytest.skip("the other families run the centered backward")
    return GPU
