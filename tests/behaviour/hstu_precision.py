"""HSTU on logits so negative that `1 + tanh` would lose their weights."""

import pytest
import torch

from hstu_problems import Problem, assert_accurate


def with_logits_near(problem, logit, rows=slice(None)):
    """Those of these queries. They scatter by about 1."""
    problem.q[..., 0] = 0
    problem.q[rows, :, 0], problem.k[..., 0] = 4, logit / 4 / problem.options["alpha"]
    return problem


@pytest.mark.parametrize("logit", [-3, -5, -8, -12, -16, -20, -40, -60])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_only_very_negative_logits(site, dim, logit):
    problem = with_logits_near(Problem(site, [300, 17, 129], heads=(2, 1), dims=(dim, dim)), logit)
    expected = problem.expected()
    for deterministic in (False, True):
        problem.compare(problem.autograd(deterministic=deterministic), expected)


@pytest.mark.parametrize("logit", [-3, -4, -5, -6, -8])
def test_negative_logits_in_fp16(site, logit):
    problem = Problem(site, [300, 17], mask="intervals", dtype=torch.float16, scaling_seqlen=1)
    with_logits_near(problem, logit).check()


@pytest.mark.parametrize("mask", ["full", "diagonal", "window", "groups"])
@pytest.mark.parametrize("alpha", [0.125, -0.125])
def test_very_negative_logits_under_a_mask(site, alpha, mask):
    with_logits_near(Problem(site, [200, 70], [260, 70], mask, alpha=alpha), -30).check()


def test_one_sequence_of_very_negative_logits_among_others(site):
    with_logits_near(Problem(site, [100, 150, 30]), -40, slice(100, 250)).check()


@pytest.mark.parametrize(("ordinary", "logit"), [(1, 1), (8, 0.05), (8, 0.5), (128, 1)])
def test_many_very_negative_logits_after_ordinary_ones(site, ordinary, logit):
    """The values have one sign, so that the errors of the many would add up."""
    problem = with_logits_near(Problem(site, [70], [4000], "full", heads=(1, 1)), -15)
    problem.k[:ordinary], problem.v = 0, problem.v + 2
    problem.k[:ordinary, :, 0] = logit / 4 / problem.options["alpha"]
    problem.check()


def test_one_head_of_very_negative_logits_in_a_group(site):
    problem = with_logits_near(Problem(site, [600], heads=(2, 1), dims=(128, 128)), -20)
    problem.q[:, 0, 0] = 0
    assert_accurate("dq", problem.autograd()[1][:, 1:], problem.expected()[1][:, 1:], problem.cu_q)


def test_hidden_logits_that_are_ordinary(site):
    """Each query sees only its own key, and has its one very negative logit there."""
    problem = Problem(site, [64], mask="diagonal")
    problem.q = 16 * torch.eye(64, device=site.device).to(problem.q)[:, None].repeat(1, 2, 1)
    problem.k = problem.k / 4 - problem.q
    problem.check()


def test_very_negative_logits_in_pages(site):
    problem = with_logits_near(Problem(site, [20, 130], [700, 300], dims=(128, 128)), -30)
    problem.verify(problem.paged(problem.pages(32)))
