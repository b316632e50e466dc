"""The behaviour that every backend shares, on the torch backend."""

import pytest

from behaviour.hstu_layouts import *  # noqa: F403
from behaviour.hstu_precision import *  # noqa: F403
from behaviour.hstu_pytorch import *  # noqa: F403
from behaviour.hstu_values import *  # noqa: F403
from sites import CPU


@pytest.fixture
def site():
    return CPU
