"""What the kernels of `ka.attention_paged` make of bad metadata: NaN for its requests, and a warning."""

import warnings

import pytest
import torch

import keen_attn as ka
from behaviour.bad_metadata import assert_spoiled
from paged_problems import Paged

_LENGTHS = [1, 3, 20], [40, 300, 70]  # offsets 0, 1, 4 and 24


def assert_reported_once(site, cause, healthy=None):
    if site.device == "cuda":
        torch.cuda.synchronize()
    healthy = healthy or Paged(site, [1], [5])
    with pytest.warns(ka.MetadataWarning, match=cause):
        healthy.call()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ka.MetadataWarning)
        healthy.verify(healthy.call())


@pytest.mark.parametrize(
    ("name", "place", "value", "rows"),
    [
        ("block_table", (1, 0), -1, slice(1, 4)),
        ("block_table", (1, 18), 29, slice(1, 4)),
        ("block_table", (1, 7), 2**32 + 1, slice(1, 4)),
        ("seqlens_k", 1, -1, slice(1, 4)),
        ("seqlens_k", 1, 321, slice(1, 4)),
        ("seqlens_k", 1, 2**32 + 300, slice(1, 4)),
        ("cu_seqlens_q", 2, 999, slice(1, 24)),
    ],
    ids=str,
)
def test_bad_metadata_spoils_its_requests_alone(site, name, place, value, rows):
    problem = Paged(site, *_LENGTHS, index_dtype=torch.int64)
    sound = problem.call()
    getattr(problem, name)[place] = value
    assert_spoiled([problem.call()], [sound], rows)
    assert_reported_once(site, f"at sequence 1,.*{name}")


def test_a_stray_page_spoils_all_the_splits_and_tiles_of_its_request(site):
    """Under the window, only the first queries see it."""
    problem = Paged(site, [1, 30], [900, 2000], heads=(16, 2), window=(1500, 0))
    sound = problem.call()
    problem.block_table[1, 29] = -1
    assert_spoiled([problem.call()], [sound], slice(1, 31))
    assert_reported_once(site, "at sequence 1,.*block_table")


def test_the_largest_offset_beside_a_window(site):
    problem = Paged(site, [1, 1, 1], [20, 20, 20], page_size=1, window=(32, 0))
    problem.cu_seqlens_q[1] = 2**31 - 1
    assert problem.call()[:2].isnan().all()
    assert_reported_once(site, "at sequence 0,.*cu_seqlens_q")


def test_more_keys_than_a_lone_page_holds(site):
    problem = Paged(site, *_LENGTHS, table=False, page_size=300)
    sound = problem.call()
    problem.seqlens_k[1] = 301
    assert_spoiled([problem.call()], [sound], slice(1, 4))
    assert_reported_once(site, "at sequence 1,.*seqlens_k")


def test_keys_in_a_cache_without_pages(site):
    problem = Paged(site, [1, 2], [0, 20])
    out = problem.call(k_cache=problem.k_cache[:0], v_cache=problem.v_cache[:0])
    assert not out[:1].any() and out[1:].isnan().all()
    assert_reported_once(site, "at sequence 1,")
