"""The indexer's behaviour that every backend shares, on the kernel."""

import pytest

from behaviour.indexer_layouts import *  # noqa: F403
from behaviour.indexer_pytorch import *  # noqa: F403
from behaviour.indexer_values import *  # noqa: F403
from behaviour.ranges import *  # noqa: F403
from indexer_problems import FEW, MANY
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU


@pytest.fixture(params=[FEW, MANY], ids=["few", "many"])
def queries(request):
    return request.param
