"""diffusers models, on the torch backend."""

import pytest

from override_tools import passes  # noqa: F401
from sites import CPU

pytest.importorskip("diffusers")

from behaviour.diffusers_models import *  # noqa: E402, F403


@pytest.fixture
def site():
    return CPU
