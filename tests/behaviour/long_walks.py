"""The kernels' carry and their jumps over hidden tiles, on inputs that are small enough to simulate."""

import pytest
import torch

import keen_attn as ka
from hstu_problems import Problem
from softmax_problems import Packed


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_hstu_in_chunks(site, dim, short_chunks):
    problem = Problem(site, [130, 3, 400], [640, 257, 400], heads=(2, 1), dims=(dim, dim))
    expected = problem.expected()
    for deterministic in (False, True):
        problem.compare(problem.autograd(deterministic=deterministic), expected)


@pytest.mark.parametrize("dims", [*((x, x) for x in (64, 80, 128, 192, 256, 512)), (192, 128)], ids=str)
def test_softmax_in_chunks_while_the_row_max_keeps_rising(site, dims, short_chunks):
    problem = Packed(site, [70, 3, 270], [640, 257, 270], heads=(2, 1), dims=dims)
    problem.q[..., 0], problem.k[..., 0] = 2, torch.linspace(0, 15 * dims[0] ** 0.5, len(problem.k))[:, None]
    problem.check()


def test_unmasked_tiles_that_go_through_the_heads_in_runs(site):
    """They have the same cost, so runs go on among the sorted items, where sequences meet."""
    Packed(site, [2600, 700, 640], [130, 140, 130], "full", heads=(8, 8), dims=(32, 32)).check()
    Packed(site, [70, 66, 70], [2600, 700, 640], "full", heads=(8, 8), dims=(32, 32)).check()


def test_split_keys_in_chunks(site, short_chunks):
    problem = Problem(site, [5], [2100], dims=(128, 128))
    problem.verify(problem.forward())


@pytest.mark.parametrize("queries", [5, 15])
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [(64, torch.float16), (80, torch.bfloat16), (128, torch.bfloat16), (256, torch.bfloat16)],
)
def test_softmax_splits_with_far_apart_maxima(site, dim, dtype, queries):
    """The first head's scores rise past where a row maximum is saved apart, and the second's fall.

    The fewer queries go to the decoding sweep.
    """
    problem = Packed(site, [queries, 0, 1], [2100, 9, 1500], heads=(2, 1), dims=(dim, dim), dtype=dtype)
    problem.q[..., 0], problem.k[..., 0] = (
        problem.q.new_tensor([8, -0.2]),
        torch.linspace(0, 30 * dim**0.5, 3609)[:, None],
    )
    problem.compare([problem.forward()], problem.expected(gradients=False))


def test_softmax_splits_that_see_nothing(site):
    """Rows see the first keys, the last, both or none. No row sees those of the middle splits."""
    problem = Packed(site, [4], [4000], {}, heads=(1, 1), dims=(128, 128))
    bounds = [[(0, 9), (0, 0)], [(3900, 4000), (0, 0)], [(0, 70), (3990, 4000)], [(0, 0), (0, 0)]]
    problem.options["mask"] = ka.Intervals(problem.cu_q.new_tensor(bounds))
    problem.compare([problem.forward()], problem.expected(gradients=False))


def test_intervals_with_long_gaps(site):
    """Five for each row, so two share a reach. The gaps are more than a walk sees at once."""
    problem, p = Problem(site, [200], [14000], {}, heads=(1, 1)), torch.arange(200)[:, None]
    starts = p * torch.tensor([0, 1, 3, 0, 1]) + torch.tensor([0, 13700, 4500, 9000, 200])
    bounds = torch.stack([starts, starts + torch.tensor([4, 100, 9, 0, 30])], 2)
    problem.options["mask"] = ka.Intervals(bounds.to(site.device))
    problem.check()


def test_few_keys_that_distant_queries_see(site):
    problem, p = Problem(site, [9000], [300], {}, heads=(1, 1)), torch.arange(9000)[:, None]
    ends = torch.cat([(p < 70) * 300, (p >= 8800) * (p - 8700)], 1)
    problem.options["mask"] = ka.Intervals(torch.stack([0 * ends, ends], 2).to(site.device))
    problem.check()


@pytest.mark.parametrize("exempt", [0, 3])
def test_a_narrow_window_among_many_tokens(site, exempt):
    mask = ka.Targets(num_targets=20, num_contexts=2, max_attn_len=70, min_full_attn_len=exempt)
    Problem(site, [4500], mask={"mask": mask}, heads=(1, 1)).check()
