"""The kernels of the warm-up loss, on slabs so small that a few hundred tokens have several."""

import pytest
import torch

import keen_attn as ka
from behaviour.warmup_loss import Warmup
from keen_attn.kernels.launch import warmup_loss
from sites import offsets
from sparse_problems import assert_same


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(warmup_loss, "_SLAB_QUERIES", 128)
    monkeypatch.setattr(warmup_loss, "_SLAB_KEYS", 256)


def test_ranges_that_cross_slabs(site, small_slabs):
    """The indexer's scores rise along the keys for some queries, so later slabs outweigh earlier ones."""
    problem = Warmup(site, 140, 530, heads=2, kv_heads=2, index_heads=3, dim=136)
    problem.index_k[:, 0] = torch.arange(530) // 32
    problem.extra_lse = 3 * problem.normal(torch.float32, 140, 2) + 4
    problem.verify(problem.autograd())


def test_skipping_empty_slabs_changes_no_bit(site, small_slabs, monkeypatch):
    problem = Warmup(site, 150, 400, heads=1, index_heads=1, dim=136)
    problem.starts, problem.ends = ka.causal_ranges(offsets([256, 20, 124], site.device), 150, offset=128)
    problem.verify(blind := problem.autograd())
    monkeypatch.setattr(warmup_loss, "_MOST_BLIND_SLABS", 0)
    assert_same(problem.autograd(), blind)


def test_tiles_of_queries_that_see_different_keys(site):
    """The first and third see the same keys, and the second others. The fifth begins a second split."""
    problem = Warmup(site, 520, 300, heads=1, index_heads=2, dim=136)
    tiles = torch.arange(520, device=site.device) // 128
    problem.starts = torch.where(tiles % 2 == 0, 3, 260)
    problem.ends = torch.where(tiles == 3, 0, problem.starts + 30)
    problem.verify(problem.autograd())
