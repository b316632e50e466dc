"""The adapters for other libraries, on the torch backend."""

import pytest

from behaviour.compat_cudnn import *  # noqa: F403
from behaviour.compat_flex import *  # noqa: F403
from behaviour.compat_hstu import *  # noqa: F403
from behaviour.compat_kohaku import *  # noqa: F403
from behaviour.compat_xtuner import *  # noqa: F403
from compat_tools import backend_of_site  # noqa: F401
from sites import CPU


@pytest.fixture
def site():
    return CPU
