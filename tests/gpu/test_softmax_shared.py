"""The behaviour of softmax attention that every backend shares, on the kernels."""

import pytest

from behaviour.softmax_layouts import *  # noqa: F403
from behaviour.softmax_precision import *  # noqa: F403
from behaviour.softmax_pytorch import *  # noqa: F403
from behaviour.softmax_sdpa import *  # noqa: F403
from behaviour.softmax_values import *  # noqa: F403
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU
