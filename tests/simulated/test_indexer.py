"""A sample of the warp-level indexer's behaviour, on the simulator. Each target compiles one spec."""

import functools

import pytest
import torch

from behaviour import indexer_values
from indexer_problems import Problem
from keen_attn.runtime.compile import missing_toolchain
from simulator import simulate
from sites import NAN, Site

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason="needs the toolchain")

SITE = Site("cpu", "cute")
KINDS = {"sm_120a": {"dtype": "bf16", "heads": 32}, "sm_80": {"dtype": "e4m3", "heads": 47}}


@pytest.fixture(params=KINDS)
def make(request):
    """Makes problems for a GPU with room for four blocks."""
    with simulate(request.param, sm_count=2):
        yield functools.partial(Problem, SITE, **KINDS[request.param])


def test_blocks_take_several_groups_with_any_ranges(make):
    make(75, 700, 36).scatter_ranges().check()


def test_normal_inputs_whole_and_split_give_the_same_ids(make):
    problem = make(32, 2100, 300, exact=False)
    assert torch.equal(problem.check()[29:], problem.rows(slice(29, None)).select())


def test_lists_that_fill_with_ties(make):
    """The lowest ids come in scattered tiles, so every narrowing must keep some old and some new."""
    problem = make(12, 5003, 700).follow("constant")
    problem.ends[1:8] = 0
    problem.check()


def test_scores_in_one_bin_overflow_the_merges_shortlist(make):
    problem = make(1, 13000, 4096)
    problem.spell(problem.ids(), base=1.0, step=2.0**-23).check()


def test_splits_narrow_their_lists_or_have_no_keys(make):
    problem = make(3, 9001, 50).follow("bursts")
    problem.check()
    problem.starts[:], problem.ends[:] = 4000, 4090
    problem.check()


def test_nan_ranks_last(make):
    problem = make(3, 300, 200)
    q, k = problem.q.float(), problem.k.float()
    q[1, -1, 127], k[::4, 64], k[1::4, 3] = NAN, NAN, -NAN
    problem.replace(q=q.to(problem.q.dtype), k=k.to(problem.k.dtype)).check()


def test_every_e4m3_value(monkeypatch):
    monkeypatch.setattr(indexer_values, "Problem", functools.partial(Problem, heads=KINDS["sm_80"]["heads"]))
    with simulate("sm_80", sm_count=2):
        indexer_values.test_every_e4m3_value(SITE)
