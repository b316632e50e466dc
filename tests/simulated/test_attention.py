"""HSTU and softmax attention against the oracles, with each family's kernels in the simulator.

The specs are among those that `tests/compile` builds.
"""

import pytest
import torch

from behaviour.softmax_precision import assert_within_limits, one_head
from hstu_problems import Problem
from keen_attn.kernels.launch import attention
from keen_attn.runtime.compile import missing_toolchain
from simulator import simulate
from sites import Site
from softmax_oracle import BF16, CASES, FP16, oracle
from softmax_problems import Packed, Padded

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

SITE = Site("cpu", "cute")
RAGGED = [1, 300, 0, 17, 129], [140, 333, 20, 0, 129]
families = pytest.mark.parametrize("arch", ["sm_120a", "sm_100a"])


@pytest.fixture(autouse=True)
def every_length_is_long(monkeypatch):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 0)


@families
@pytest.mark.parametrize("mask", ["groups", "meta_exempt"])
def test_hstu(arch, mask):
    problem = Problem(SITE, *RAGGED, mask, heads=(4, 2), dims=(100, 120), spare=(3, 70), before=5)
    expected = problem.expected()
    with simulate(arch):
        for deterministic in (False, True):
            problem.compare(problem.autograd(deterministic=deterministic), expected)


def test_hstu_with_the_widest_heads():
    problem = Problem(SITE, [1, 150, 0, 17], [140, 133, 20, 0], heads=(2, 1), dims=(256, 200), spare=(3, 70))
    expected = problem.expected()
    with simulate("sm_89"):
        for deterministic in (False, True):
            problem.compare(problem.autograd(deterministic=deterministic), expected)


@pytest.mark.parametrize("arch", ["sm_80", "sm_103a"])
def test_hstu_with_intervals(arch):
    with simulate(arch):
        Problem(SITE, *RAGGED, "intervals", dims=(64, 40), dtype=FP16).check()


@families
@pytest.mark.parametrize("lengths", [([40, 3, 150], [90, 3, 300]), ([5], [2100])], ids=["ragged", "split"])
def test_paged(arch, lengths):
    problem = Problem(SITE, *lengths, "groups", heads=(2, 1), dims=(128, 128))
    with simulate(arch, sm_count=8) as simulation:
        problem.verify(problem.paged(problem.pages(16, beside=True)))
    assert len(simulation.launches) == 2 + (len(lengths[0]) == 1)


@families
@pytest.mark.parametrize("dims", [(128, 99), (300, 512)], ids=str)
def test_softmax(arch, dims):
    with simulate(arch):
        problem = Packed(SITE, *RAGGED, "causal", heads=(2, 1), dims=dims, spare=(3, 70))
        problem.verify(*problem.autograd())


def test_narrow_slices_of_wide_heads(monkeypatch):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 512)
    with simulate("sm_100a"):
        problem = Packed(SITE, [70, 33], dims=(512, 400), heads=(2, 1))
        problem.verify(*problem.autograd())


@pytest.mark.parametrize("arch", ["sm_86", "sm_103a"])
def test_softmax_with_a_boolean_mask(arch):
    problem = Padded(SITE, 2, 150, 200, "boolean", heads=(2, 1), dims=(256, 256))
    problem.options["mask"][0, 0, :, :128], problem.options["mask"][1, :, 7] = False, False
    with simulate(arch):
        problem.verify(*problem.autograd())


@pytest.mark.parametrize("case", ["saturated_deep", "tied_same_kv"])
def test_deltas_cancel_where_products_are_rounded_in_eights(case):
    inputs = CASES[case](129, 256, BF16)
    with simulate("sm_86"):
        results = one_head(SITE, *inputs, mask=torch.ones(129, 129, dtype=torch.bool))
    assert_within_limits(results, oracle(*inputs), BF16)


@families
@pytest.mark.parametrize("dim", [128, 512])
@pytest.mark.parametrize("case", ["logits_1e7_exact", "saturated_deep", "tied_same_kv", "zero_covariance"])
def test_hard_inputs(arch, dim, case):
    inputs = CASES[case](129, dim, BF16)
    with simulate(arch):
        results = one_head(SITE, *inputs)
    assert_within_limits(results, oracle(*inputs), BF16)
    assert case != "zero_covariance" or not torch.any(results[1])
