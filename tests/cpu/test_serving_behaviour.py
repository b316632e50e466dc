"""The behaviour of the serving functions that every backend shares, on the torch backend."""

import pytest

from behaviour.paged_pytorch import *  # noqa: F403
from behaviour.paged_values import *  # noqa: F403
from sites import CPU


@pytest.fixture
def site():
    return CPU
