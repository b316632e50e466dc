"""The FlashAttention adapters, on the torch backend."""

import pytest

from behaviour.compat_flash import *  # noqa: F403
from behaviour.compat_flash_cache import *  # noqa: F403
from compat_tools import backend_of_site  # noqa: F401
from sites import CPU


@pytest.fixture
def site():
    return CPU
