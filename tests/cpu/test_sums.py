"""The host's side of the sums that sparse backward kernels add to."""

import math

import pytest
import torch

from keen_attn.kernels.launch.sums import KeySumsBuffer, reach


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_terms_within_the_bound_add_up_exactly_in_any_order(size):
    terms = torch.randn(1000, generator=torch.Generator().manual_seed(0)).pow(5) * size
    bounds = torch.cat([terms.abs(), torch.tensor([math.nan, math.inf])])
    per_unit = KeySumsBuffer.like(torch.empty(1, 32), 32, bounds).per_unit
    units = (terms * per_unit).round().double().tolist()
    assert sum(units) == sum(sorted(units)) == sum(map(int, units))
    assert sum(units) / float(per_unit) == pytest.approx(float(terms.double().sum()), rel=1e-9, abs=0)


def test_a_bound_of_zero_gives_zeros():
    out = torch.full((3, 64), math.nan)
    KeySumsBuffer.like(out, 64, torch.zeros(5)).round(out, 0.5, "sm90", True)
    assert not out.any()


@pytest.mark.parametrize(
    ("family", "exact", "vector_adds", "first"),
    [
        ("sm90", False, True, [0, 1, 8, 9, 2, 3, 10, 11]),
        ("sm90", True, True, [0, 2, 4, 6, 16, 18, 20, 22]),
        ("sm80", False, True, [0, 8, 16, 24, 1, 9, 17, 25]),
        ("sm80", False, False, [*range(8)]),
        ("sm80", True, False, [*range(8)]),
    ],
)
def test_the_features_that_stand_first(family, exact, vector_adds, first):
    out = torch.empty(1, 32)
    sums = KeySumsBuffer.like(out, 32, torch.ones(1) if exact else None)
    sums.values[0] = torch.arange(32)
    sums.round(out, 1.0, family, vector_adds)
    assert out[0].argsort()[:8].tolist() == first


def test_the_reach_of_a_query_ignores_other_keys():
    keys = torch.tensor([[math.nan, 0.0], [3.0, 4.0], [0.0, 2.0], [math.inf, 0.0]])
    ids = torch.tensor([[1, 2, -1], [2, 4, -(2**31)], [2**31 - 1, -1, -7]], dtype=torch.int32)
    assert reach(keys, ids).tolist() == [5, 2, 0]
