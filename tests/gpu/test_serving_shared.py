"""The behaviour of the serving functions that every backend shares, on the kernels."""

import pytest

from behaviour.batch_invariance import (  # noqa: F401
    determinism,
    test_paged_sparse_rows_in_batches_of_any_size,
    test_the_indexer_needs_no_switch,
)
from behaviour.cache_writes import *  # noqa: F403
from behaviour.compat_flash_mla import *  # noqa: F403
from behaviour.decoding import *  # noqa: F403
from behaviour.dsa_paged import *  # noqa: F403
from behaviour.dsa_paged_bad_metadata import *  # noqa: F403
from behaviour.paged_bad_metadata import *  # noqa: F403
from behaviour.paged_pytorch import *  # noqa: F403
from behaviour.paged_values import *  # noqa: F403
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU
