"""Hopper's kernels are proven on a GPU, so these test the simulator's TMA, mbarriers and wgmma."""

import pytest

import sparse_problems
from hstu_problems import Problem
from keen_attn.kernels.launch import attention
from keen_attn.runtime.compile import missing_toolchain
from simulator import simulate
from sites import Site
from softmax_problems import Packed

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

SITE = Site("cpu", "cute")


@pytest.mark.parametrize("long_columns", [0, 512], ids=["long", "short"])
@pytest.mark.parametrize("kind", [Problem, Packed], ids=["hstu", "softmax"])
def test_attention(kind, long_columns, monkeypatch):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", long_columns)
    problem = kind(SITE, [1, 300, 0, 17, 129], [140, 333, 20, 0, 129], heads=(2, 1), dims=(128, 128))
    with simulate("sm_90a"):
        problem.verify(*problem.autograd())


@pytest.mark.parametrize("kind", [sparse_problems.Attention, sparse_problems.Loss])
def test_sparse(kind):
    with simulate("sm_90a"):
        kind(SITE, queries=9, count=200).skip_some().check()
