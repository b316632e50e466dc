"""Small problems that reach each kernel for wide heads and sparse ids, to run under compute-sanitizer."""

import pytest
from test_softmax_sanitizer import check

from sites import CPU, GPU
from softmax_problems import Packed
from sparse_problems import both

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]


def test_dense():
    check(Packed, [130, 0, 3, 200], [200, 9, 3, 200], "causal", heads=(2, 1), dims=(512, 320))


@both
@pytest.mark.parametrize("queries", [2, 135])
def test_sparse(kind, queries):
    """Most queries have no keys, which keeps the run short. The first blocks get a second one."""
    twin = kind(CPU._replace(backend="cute"), queries, 90, 210, heads=3, index_heads=3).skip_some()
    twin.ids[2:-2] = -1
    tensors = twin.tensors | {"dout": twin.dout, "dloss": twin.dloss}
    problem, expected = (
        twin.replace(site=GPU, **{name: x.cuda() for name, x in tensors.items()}),
        twin.expected(),
    )
    for deterministic in (False, True):
        twin.verify(
            {name: x.cpu() for name, x in problem.autograd(deterministic=deterministic).items()}, expected
        )
