"""What the kernels of HSTU and softmax attention share, and the torch backend has no need of."""

import pytest

from behaviour.bad_metadata import *  # noqa: F403
from behaviour.long_walks import *  # noqa: F403
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU
