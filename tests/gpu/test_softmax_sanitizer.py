"""Small problems that reach each softmax kernel, to run under compute-sanitizer."""

import pytest
import torch

from behaviour import softmax_verdicts
from sites import CPU, GPU
from softmax_problems import Packed, Padded

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]


def check(kind, *arguments, **keywords):
    problem, twin = (kind(site, *arguments, **keywords) for site in (GPU, CPU))
    expected = twin.expected()
    for precision in ("high", "highest"):
        twin.compare([x.cpu() for x in problem.autograd(precision=precision)], expected)


@pytest.mark.parametrize(("dim", "mask"), [(64, "intervals"), (128, "window"), (256, "causal")])
def test_packed(dim, mask):
    check(Packed, [130, 0, 3, 400], [200, 9, 3, 400], mask, heads=(2, 1), dims=(dim, dim))


@pytest.mark.parametrize("dims", [(72, 72), (192, 128)], ids=str)
def test_sizes_that_are_no_power_of_two(dims):
    check(Packed, [130, 0, 3], [200, 9, 3], "causal", heads=(2, 1), dims=dims)


def test_a_group_of_heads(each_grouping):
    check(Packed, [130, 0, 3], [200, 9, 3], "causal", heads=(3, 1), dims=(128, 128))


@pytest.mark.parametrize("dim", [64, 128])
def test_padded_with_a_boolean_mask(dim):
    check(Padded, 2, 137, 193, "boolean", heads=(2, 1), dims=(dim, dim))


def test_fp16_in_chunks_with_spare_rows_and_no_last_queries(short_chunks):
    check(Packed, [300, 3, 0], [400, 9, 5], heads=(2, 1), dims=(128, 128), dtype=torch.float16, before=2)


def test_split_keys():
    problem, twin = (Packed(site, [5], [2100], dims=(128, 128)) for site in (GPU, CPU))
    twin.compare([problem.forward().cpu()], twin.expected(gradients=False))


def test_heads_that_are_redone():
    softmax_verdicts.check(GPU, [["outlying_anchor", "tied_same_kv"]], 140, 128, torch.bfloat16)
