"""The behaviour of softmax attention that every backend shares, on the torch backend."""

import pytest

from behaviour.softmax_layouts import *  # noqa: F403
from behaviour.softmax_precision import *  # noqa: F403
from behaviour.softmax_pytorch import *  # noqa: F403
from behaviour.softmax_sdpa import *  # noqa: F403
from behaviour.softmax_values import *  # noqa: F403
from sites import CPU


@pytest.fixture
def site():
    return CPU
