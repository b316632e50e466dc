"""Small problems that reach each kind of kernel, to run under compute-sanitizer.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m pytest -m sanitizer

Without PyTorch's cache each tensor is its own allocation, so memcheck sees an access just past its end. The
oracle runs on the CPU, where the sanitizer does not slow it.
"""

import pytest

from behaviour.hstu_precision import with_logits_near
from hstu_problems import Problem
from keen_attn.ops import backends
from keen_attn.runtime.devices import describe
from sites import CPU, GPU

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]

RAGGED = [130, 0, 3, 330], [200, 9, 3, 330]
SPLIT = [2, 17], [2100, 300]


def twins(lengths, mask, dim):
    return (Problem(site, *lengths, mask, heads=(2, 1), dims=(dim, dim)) for site in (GPU, CPU))


def check(problem, twin, each_sweep):
    for deterministic in each_sweep():
        twin.verify(*(x.cpu() for x in (problem.forward(), *problem.backward(deterministic=deterministic))))


@pytest.mark.parametrize(("dim", "mask"), [(64, "intervals"), (128, "window"), (256, "groups")])
def test_forward_and_backward(dim, mask, each_sweep):
    check(*twins(RAGGED, mask, dim), each_sweep)


@pytest.mark.parametrize("dim", [64, 128])
def test_blocks_that_go_round_every_ring(dim, each_sweep, monkeypatch):
    """With two multiprocessors, each block reuses its places for steps and for items."""
    monkeypatch.setattr(backends, "_examine", lambda *_: (describe(0)._replace(sm_count=2), []))
    problems = (Problem(site, [3, 140] * 5, heads=(4, 4), dims=(dim, dim)) for site in (GPU, CPU))
    check(*problems, each_sweep)


@pytest.mark.parametrize("dim", [64, 128])
def test_very_negative_logits_in_chunks(dim, each_sweep, short_chunks):
    check(*(with_logits_near(problem, -20) for problem in twins(RAGGED, "causal", dim)), each_sweep)


def test_split_keys():
    problem, twin = twins(SPLIT, "window", 128)
    twin.verify(problem.forward().cpu())


@pytest.mark.parametrize("lengths", [RAGGED, SPLIT], ids=["ragged", "split"])
@pytest.mark.parametrize(("dim", "page_size", "mask"), [(64, 16, "causal"), (256, 32, "targets")])
def test_paged(lengths, dim, page_size, mask):
    problem, twin = twins(lengths, mask, dim)
    twin.verify(problem.paged(problem.pages(page_size, beside=mask == "targets")).cpu())
