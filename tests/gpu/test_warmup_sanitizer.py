"""Small problems that reach each kernel of the warm-up loss, and `extra_lse`, for compute-sanitizer."""

import pytest
import torch

from behaviour.warmup_loss import Elsewhere, Warmup
from sites import CPU, GPU

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]

TWIN = CPU._replace(backend="cute")


def check(twin):
    """The oracle stays on the CPU, where the sanitizer does not slow it."""
    twin.extra_lse = twin.normal(torch.float32, *twin.q.shape[:2])
    moved = {name: x.cuda() for name, x in vars(twin).items() if torch.is_tensor(x)}
    twin.verify({name: x.cpu() for name, x in twin.replace(site=GPU, **moved).autograd().items()})


@pytest.mark.parametrize(("dim", "kv_heads"), [(192, 3), (576, None)])
def test_warmup(dim, kv_heads):
    check(Warmup(TWIN, 135, 330, heads=3, kv_heads=kv_heads, index_heads=5, dim=dim))


def test_extra_lse():
    check(Elsewhere(TWIN, 5, 90, 70, heads=3, index_heads=3).skip_some())
