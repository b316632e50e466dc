"""The behaviour of `ka.attention_paged` that every backend shares, on the kernels."""

import pytest

from behaviour.decoding import *  # noqa: F403
from behaviour.paged_bad_metadata import *  # noqa: F403
from behaviour.paged_pytorch import *  # noqa: F403
from behaviour.paged_values import *  # noqa: F403
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU
