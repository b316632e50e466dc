"""Small problems that reach each kind of kernel, to run under compute-sanitizer.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m pytest -m sanitizer

Without PyTorch's cache each tensor is its own allocation, so memcheck sees an access just past its end. The
oracle runs on the CPU, where the sanitizer does not slow it.
"""

import pytest

from hstu_problems import CPU, GPU, Problem

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]

RAGGED = [130, 0, 3, 330], [200, 9, 3, 330]
SPLIT = [2, 17], [2100, 300]


def twins(lengths, mask, dim):
    return (Problem(site, *lengths, mask, heads=(2, 1), dims=(dim, dim)) for site in (GPU, CPU))


@pytest.mark.parametrize(
    ("dim", "mask", "deterministic"),
    [
        (64, "intervals", False),
        (64, "causal", True),
        (128, "window", False),
        (128, "window", True),
        (256, "groups", False),
        (256, "meta", True),
    ],
)
def test_forward_and_backward(dim, mask, deterministic):
    problem, twin = twins(RAGGED, mask, dim)
    twin.verify(*(x.cpu() for x in (problem.forward(), *problem.backward(deterministic=deterministic))))


@pytest.mark.parametrize("dim", [64, 128])
def test_blocks_that_take_several_items(dim):
    problem, twin = (Problem(site, [3, 140] * 30, heads=(8, 8), dims=(dim, dim)) for site in (GPU, CPU))
    twin.verify(*(x.cpu() for x in (problem.forward(), *problem.backward())))


def test_split_keys():
    problem, twin = twins(SPLIT, "window", 128)
    twin.verify(problem.forward().cpu())


@pytest.mark.parametrize("lengths", [RAGGED, SPLIT], ids=["ragged", "split"])
@pytest.mark.parametrize(("dim", "page_size", "mask"), [(64, 16, "causal"), (256, 32, "targets")])
def test_paged(lengths, dim, page_size, mask):
    problem, twin = twins(lengths, mask, dim)
    twin.verify(problem.paged(problem.pages(page_size, beside=mask == "targets")).cpu())
