"""The behaviour of the serving functions that every backend shares, on the torch backend."""

import pytest

from behaviour.batch_invariance import *  # noqa: F403
from behaviour.cache_writes import *  # noqa: F403
from behaviour.compat_flash_mla import *  # noqa: F403
from behaviour.dsa_paged import *  # noqa: F403
from behaviour.paged_pytorch import *  # noqa: F403
from behaviour.paged_values import *  # noqa: F403
from sites import CPU


@pytest.fixture
def site():
    return CPU
