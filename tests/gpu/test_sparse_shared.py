"""The behaviour of sparse MLA and the indexer's loss that every backend shares, on the kernels."""

import pytest

from behaviour.sparse_layouts import *  # noqa: F403
from behaviour.sparse_precision import *  # noqa: F403
from behaviour.sparse_pytorch import *  # noqa: F403
from behaviour.sparse_values import *  # noqa: F403
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU
