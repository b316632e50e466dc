"""Sparse MLA and the indexer's loss in the warp-level family, on the simulator."""

import math

import pytest
import torch

from behaviour import sparse_precision
from behaviour.sparse_values import (  # noqa: F401
    test_keys_that_no_id_names_may_hold_nan,
    test_one_id_then_padding_among_poisoned_rows,
    test_rows_with_no_key_may_hold_nan,
    test_the_deterministic_backward_keeps_nan_to_its_keys,
)
from keen_attn.runtime.compile import missing_toolchain
from simulator import simulate
from sites import Site
from sparse_problems import Attention, both

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason="needs the toolchain")

SITE = Site("cpu", "cute")


@pytest.fixture
def site():
    with simulate("sm_120a", sm_count=16):
        yield SITE


@both
@pytest.mark.parametrize("heads", [3, 17, 70])
def test_each_height_of_block(site, kind, heads):
    kind(site, 4, 150, 130, heads=heads, index_heads=heads).skip_some().check()


@pytest.mark.parametrize("heads", [16, 32, 70])
def test_scalar_additions_and_the_tiles_of_more_shared_memory(heads):
    with simulate("sm_80"):
        problem = Attention(SITE, 4, 150, 70, heads=heads, rope=False, dtype=torch.float16).skip_some()
        problem.verify(problem.autograd())


@pytest.mark.parametrize("heads", [16, 32, 64])
@pytest.mark.parametrize(("sm_count", "kernels"), [(1, 1), (16, 2)], ids=["whole", "split"])
def test_scores_that_keep_rising(heads, sm_count, kernels):
    problem = Attention(SITE, 2, 300, 300, heads=heads)
    problem.ids = problem.ids.sort().values
    problem.q[..., -1], problem.kv[:, -1] = 8, torch.linspace(-60, 60, 300)
    problem.sink[:3] = problem.sink.new_tensor([-math.inf, 20, 1e30])
    with simulate("sm_120a", sm_count) as simulation:
        problem.verify(problem.forward())
    assert len(simulation.launches) == kernels


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_small_and_large_gradients_in_fp16(arch):
    with simulate(arch):
        sparse_precision.test_small_and_large_gradients_in_fp16(SITE, "normal", 3e-4, 16, False)
