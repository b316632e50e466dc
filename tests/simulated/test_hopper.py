"""Hopper's kernels are proven on a GPU, so these test the simulator's TMA, mbarriers and wgmma."""

import pytest
import torch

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


def test_the_last_additions_of_a_query_keep_its_keys_and_its_gain():
    """They are made during the next query's first step, or after the block's last."""
    problem = sparse_problems.Attention(SITE, queries=5, count=70, rope=False, dtype=torch.float16)
    problem.dout[::2] *= 2.0**-6
    problem.ids[1] = -1
    with simulate("sm_90a", sm_count=2):
        problem.verify(problem.autograd(deterministic=True))
