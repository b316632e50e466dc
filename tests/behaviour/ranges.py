"""`causal_ranges`, on any device."""

import random

import pytest
import torch

import keen_attn as ka
from oracles.dsa import packed_ranges
from sites import offsets


def test_ranges_by_example(site):
    starts, ends = ka.causal_ranges(torch.tensor([2, 4, 4, 7], device=site.device), 8, offset=1)
    assert starts.tolist() == [2, 2, 2, 4, 4, 4, 7, 7]
    assert ends.tolist() == [2, 3, 4, 5, 6, 7, 7, 7]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_ranges_of_random_shards(site, dtype):
    rng = random.Random(0)
    for _ in range(40):
        lengths = [rng.choice([0, 1, rng.randint(2, 30)]) for _ in range(rng.randint(0, 6))]
        cu = offsets(lengths, site.device, rng.choice([0, 0, 3]), dtype).repeat_interleave(2)[::2]
        rows, offset = rng.choice([0, 1, 50]), rng.randint(0, sum(lengths) + 5)
        starts, ends = ka.causal_ranges(cu, rows, offset=offset)
        expected_starts, expected_ends = packed_ranges(cu, rows, offset)
        torch.testing.assert_close((starts, ends), (expected_starts, expected_ends.maximum(expected_starts)))


def test_ranges_at_the_end_of_int32(site):
    last = 2**31 - 1
    cu = torch.tensor([0, last - 1, 2**40], device=site.device)
    starts, ends = ka.causal_ranges(cu, 2, offset=last - 2)
    assert (starts.tolist(), ends.tolist()) == ([0, last - 1], [last - 1, last])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("values", "message"), [([0, 50, 40], "must not fall, got 50 then 40"), ([-1, 5], "must not be negative")]
)
def test_wrong_offsets_are_refused(site, monkeypatch, values, message, compiled, fresh_compiler):
    if site.device != "cpu":
        monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    function = (
        torch.compile(ka.causal_ranges, fullgraph=True, backend="eager") if compiled else ka.causal_ranges
    )
    with pytest.raises(ValueError, match=f"cu_seqlens {message}"):
        function(torch.tensor(values, device=site.device), 4)
