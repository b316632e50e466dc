"""The ranges that transformers' offsets give where only the kernel of `causal_ranges` looks at them."""

import pytest
import torch

from simulator.fixtures import simulation  # noqa: F401

pytest.importorskip("transformers")

from keen_attn.integrations.transformers import visibility  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("simulation"),
    pytest.mark.filterwarnings("ignore::keen_attn.MetadataWarning"),
]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("cu_q", "cu_k", "documents"),
    [
        ([0, 10, 10, 30], None, [(0, 10, 0, 10), (10, 30, 10, 30)]),
        ([5], None, []),
        ([0, 10, -5, 100, 20, 30], None, [(0, 10, 0, 10), (20, 30, 20, 30)]),
        ([0, 10, 25, 20, 30, 40], None, [(0, 10, 0, 10), (30, 40, 30, 40)]),
        ([-5, 100, 2, 6, 30], None, [(2, 6, 2, 6), (6, 30, 6, 30)]),
        ([-5, 30, 10, 30], None, [(10, 30, 10, 30)]),
        ([0, 10, 25, 40, 0, 0], None, [(0, 10, 0, 10), (10, 25, 10, 25), (25, 40, 25, 40)]),
        ([-5, 30, 10, 30], [0, 3, 7, 20], [(10, 30, 7, 20)]),
        ([0, 10, 20, 30, 40], [0, 5, -1, 25, 40], [(0, 10, 0, 5), (30, 40, 25, 40)]),
    ],
    ids=str,
)
def test_a_token_sees_its_own_document_or_nothing(cu_q, cu_k, documents, dtype, monkeypatch):
    """`documents` are those clear of the bad offsets, each with its range of queries and of keys."""
    monkeypatch.setattr(visibility, "check_rising", lambda *_: None)  # as on a GPU
    offsets = (None if x is None else torch.tensor(x, dtype=dtype) for x in (cu_q, cu_k))
    expected = torch.zeros(40, 40, dtype=torch.bool)
    for top, bottom, first, end in documents:
        expected[top:bottom, first:end] = True
    seen = visibility.Visibility().within(*offsets, 1, 40, 40).dense(40, 40, expected.device)
    assert torch.equal(seen[0, 0], expected)
