"""The behaviour of programmable scores that every backend shares, on the torch backend."""

import pytest

from behaviour.bias import *  # noqa: F403
from behaviour.block_masks import *  # noqa: F403
from behaviour.dropout import *  # noqa: F403
from behaviour.score_mods import *  # noqa: F403
from behaviour.scored_precision import *  # noqa: F403
from behaviour.scored_pytorch import *  # noqa: F403
from behaviour.sinks_and_lse import *  # noqa: F403
from behaviour.softcap import *  # noqa: F403
from sites import CPU


@pytest.fixture
def site():
    return CPU
