"""The behaviour that every backend shares, on the kernels."""

import pytest

from behaviour.hstu_layouts import *  # noqa: F403
from behaviour.hstu_pytorch import *  # noqa: F403
from behaviour.hstu_values import *  # noqa: F403
from hstu_problems import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU
