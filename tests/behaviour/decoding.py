"""A few queries over many keys, which kernels serve with their decoding sweep."""

import pytest
import torch

from scored_problems import alibi, check, normal
from softmax_problems import Packed, Padded


def check_forward(problem):
    problem.compare([problem.forward()], problem.expected(gradients=False))


@pytest.mark.parametrize("heads", [(1, 1), (8, 2), (40, 2)], ids=str)
@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 1, 2500), (3, 4, 300)])
def test_padded_decoding(site, batch, queries, keys, heads):
    check_forward(Padded(site, batch, queries, keys, heads=heads, dims=(64, 64)))


@pytest.mark.parametrize("mask", ["full", "causal", "window"])
def test_packed_decoding_beside_a_longer_sequence_and_spare_rows(site, mask):
    lengths = [1, 0, 11, 2, 1, 1], [1300, 40, 9, 333, 0, 17]
    check_forward(Packed(site, *lengths, mask, heads=(6, 2), dims=(64, 64), before=1, spare=(2, 3)))


@pytest.mark.parametrize("dims", [(20, 36), (128, 128), (192, 128), (512, 512)], ids=str)
def test_decoding_with_other_head_sizes(site, dims):
    check_forward(Padded(site, 2, 3, 400, heads=(6, 1), dims=dims, dtype=torch.float16))


def test_decoding_sums_in_chunks(site, short_chunks):
    problem = Padded(site, 9, 1, 1500, heads=(8, 8), dims=(64, 64))
    problem.k[:, :, 1000:] *= 4
    problem.v += 8
    check_forward(problem)


def test_decoding_with_modified_scores(site):
    problem, slopes = Padded(site, 2, 2, 1100, heads=(4, 2)), normal(site, 4, learns=False)
    features = {"softcap": 4, "score_mod": alibi, "tables": [slopes], "sink": normal(site, 4, learns=False)}
    check(problem, frozen=True, **features)
    check(problem, frozen=True, **features, return_lse=True)
