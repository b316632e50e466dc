"""What all operators share, on the kernels."""

import pytest

from behaviour.flops import *  # noqa: F403
from behaviour.second_derivatives import *  # noqa: F403
from behaviour.tensor_kinds import *  # noqa: F403
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU
