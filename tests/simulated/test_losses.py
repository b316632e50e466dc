"""The warm-up loss, and `extra_lse` in the indexer's loss, on the simulator."""

import pytest
import torch

import sass
from behaviour import warmup_loss as shared
from behaviour.warmup_loss import Elsewhere, Warmup
from behaviour.warmup_slabs import *  # noqa: F403
from simulator.fixtures import simulation, site  # noqa: F401

pytestmark = pytest.mark.parametrize("simulation", ["sm_90a", "sm_120a"], indirect=True)


def test_shared_keys_and_the_code_of_every_kernel(site, simulation):  # noqa: F811
    Warmup(site, 20, 270, heads=2, index_heads=7).check()
    sass.assert_all_sound(simulation)


def test_a_nan_stays_in_its_document(site):  # noqa: F811
    for name in ("index_k", "dloss"):
        shared.test_a_nan_stays_in_its_document_in_the_warmup(site, name)


def test_extra_lse_weighs_heads_across_blocks(site):  # noqa: F811
    problem = Elsewhere(site, 4, 150, 70, heads=70).skip_some()
    problem.extra_lse = 3 * problem.normal(torch.float32, 4, 70) + torch.tensor([[0], [5], [150], [0]])
    problem.verify(problem.forward())
