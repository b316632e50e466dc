"""The check of the anchored backward, which only Hopper's kernels have."""

import pytest

from behaviour.softmax_verdicts import *  # noqa: F403
from keen_attn.runtime.devices import describe
from keen_attn.runtime.targets import HOPPER
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    if describe(0).arch != HOPPER:
        pytest.skip("the other families run the centered backward")
    return GPU
