"""The indexer's behaviour that every backend shares, on the torch backend."""

import pytest

from behaviour.indexer_layouts import *  # noqa: F403
from behaviour.indexer_pytorch import *  # noqa: F403
from behaviour.indexer_values import *  # noqa: F403
from behaviour.ranges import *  # noqa: F403
from indexer_problems import FEW
from sites import CPU


@pytest.fixture
def site():
    return CPU


@pytest.fixture
def queries():
    return FEW
