"""Which learned tables keep the anchored backward: only those in which no two distances share an element."""

import pytest
import torch

from keen_attn.kernels.launch import softmax
from keen_attn.kernels.launch.scoring import changes_of
from keen_attn.masks import FlatMask
from keen_attn.ops.scoring import compose


def anchors(index, size, band=(), lengths=(100, 100), offsets=None):
    table = torch.zeros(size, requires_grad=True)
    q, k = (torch.zeros((n, 2, 64) if offsets else (3, 2, n, 64), dtype=torch.bfloat16) for n in lengths)
    _, scoring = compose(q, k, 3, None, None, lambda score, b, h, i, j: score + table[index(h, i, j)])
    tensors = {"q": q, "k": k, "table0": table} | ({"cu_seqlens_q": torch.tensor(offsets)} if offsets else {})
    variant = softmax.variant_of(q.dtype, 64, 64, "band", True, changes=changes_of(scoring, tensors, 1))
    return softmax.may_anchor(variant, "sm_90a") and softmax.has_every_distance(
        variant, tensors, FlatMask(*band), scoring
    )


@pytest.mark.parametrize(
    ("index", "keywords", "least"),
    [
        (lambda h, i, j: j - i + 99, {}, 199),
        (lambda h, i, j: j - i + 120, {}, 220),
        (lambda h, i, j: j - i, {}, 199),
        (lambda h, i, j: (j - i) + (j - i), {}, 397),
        (lambda h, i, j: i - j, {"band": (-1, 0)}, 100),
        (lambda h, i, j: i - j, {"band": (15, 0)}, 16),
        (lambda h, i, j: i + 70 - j, {"band": (15, 0), "lengths": (30, 100)}, 16),
        (lambda h, i, j: j - i + 99, {"offsets": [0, 90, 95, 100]}, 199),
    ],
    ids=["exact", "shifted", "wrapping", "doubled", "causal", "window", "few queries", "packed"],
)
def test_a_table_needs_an_element_for_each_distance(index, keywords, least):
    assert anchors(index, least, **keywords) and not anchors(index, least - 1, **keywords)


@pytest.mark.parametrize(
    "index",
    [lambda h, i, j: (j - i) - (j - i), lambda h, i, j: j - i + h, lambda h, i, j: (j - i).clamp(-8, 8)],
    ids=["constant", "by head", "clamped"],
)
def test_other_indices_take_the_centered_backward(index):
    assert not anchors(index, 1000)
