"""Import these into a test module, to run the suites of `behaviour` on simulated kernels."""

import pytest

from keen_attn.runtime.compile import missing_toolchain
from simulator import simulate
from sites import Site


@pytest.fixture
def simulation(request):
    """Of sm_120a, unless the test names an architecture as an indirect parameter."""
    if problem := missing_toolchain():
        pytest.skip(problem)
    with simulate(getattr(request, "param", "sm_120a")) as running:
        yield running


@pytest.fixture
def site(simulation):
    return Site("cpu", "cute")
