"""What the kernels of `ka.dsa_topk_paged` make of bad metadata: -1 for its request, and a warning."""

import pytest
import torch

from behaviour.paged_bad_metadata import assert_reported_once
from dsa_paged_problems import Topk


def _assert_reported_once(site, cause):
    assert_reported_once(site, cause, Topk(site, [[5, 6]], 2))


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("block_table", 0, -1),
        ("block_table", 4, 2**31 - 1),
        ("block_table", 4, 12),
        ("block_table", 2, 2**32 + 1),
        ("seqlens_k", 0, -1),
        ("seqlens_k", 1, 385),
        ("seqlens_k", 1, 2**32 + 300),
    ],
    ids=str,
)
def test_bad_metadata_takes_the_slots_of_its_request_alone(site, name, place, value):
    """Even those of its first query, which needs only one page."""
    problem = Topk(site, [[70, 71], [9, 300], [130, 5]], 20)
    assert len(problem.arguments["k_cache"]) == 12 and problem.arguments["block_table"].shape[1] * 64 == 384
    expected, wrong = problem.call(), problem.arguments[name].long()
    expected[1], wrong[1, place] = -1, value
    assert torch.equal(problem.call(**{name: wrong}), expected)
    _assert_reported_once(site, f"at sequence 1,.*{name}")


@pytest.mark.parametrize("name", ["k_cache", "block_table"])
def test_keys_for_an_indexer_without_pages(site, name):
    problem = Topk(site, [[0, 0], [30, 31]], 20)
    whole = problem.arguments[name]
    assert (problem.call(**{name: whole[:0] if name == "k_cache" else whole[:, :0]}) == -1).all()
    _assert_reported_once(site, "at sequence 1,")
