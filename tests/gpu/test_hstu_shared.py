"""The behaviour that every backend shares, on the kernels."""

import pytest

from behaviour.hstu_layouts import *  # noqa: F403
from behaviour.hstu_precision import *  # noqa: F403
from behaviour.hstu_pytorch import *  # noqa: F403
from behaviour.hstu_values import *  # noqa: F403
from keen_attn.kernels.launch import attention
from sites import GPU

pytestmark = pytest.mark.gpu

SHIPPED = attention._LONG_COLUMNS


@pytest.fixture(params=["long", "as_shipped"])
def site(request, monkeypatch):
    if request.param == "as_shipped":
        monkeypatch.setattr(attention, "_LONG_COLUMNS", SHIPPED)
    return GPU
