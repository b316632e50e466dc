"""diffusers models, on the kernels."""

import pytest

from override_tools import passes  # noqa: F401
from sites import GPU

pytest.importorskip("diffusers")

from behaviour.diffusers_models import *  # noqa: E402, F403

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU
