"""The ranges and ids of pooled keys and of a window."""

import pytest
import torch

import keen_attn as ka
from sites import offsets


@pytest.mark.parametrize("ratio", [1, 4, 128])
@pytest.mark.parametrize("offset", [0, 11])
def test_a_query_sees_its_documents_finished_pools(site, ratio, offset):
    lengths, expected, first = [9, 0, 3, 130, 8], [[], []], 0
    for length in lengths:
        expected += [list(range(first, first + (token + 1) // ratio)) for token in range(length)]
        first += length // ratio
    expected = [*expected, [], []][offset:]
    starts, ends = ka.pooled_ranges(offsets(lengths, site.device, 2), len(expected), ratio, offset=offset)
    assert starts.dtype == ends.dtype == torch.int32
    assert [list(range(*pair)) for pair in zip(starts.tolist(), ends.tolist(), strict=True)] == expected


def test_ids_are_the_last_keys_of_a_range(site):
    ranges = torch.tensor([[0, 2], [3, 9], [5, 5], [7, 2], [-4, 1], [2**31 - 2, 2**40]], device=site.device)
    ids = ka.range_ids(*ranges.T, 3)
    assert ids.dtype == torch.int32
    assert ids.tolist() == [[0, 1, -1], [6, 7, 8], [-1] * 3, [-1] * 3, [0, -1, -1], [2**31 - 2, -1, -1]]
    assert ka.range_ids(*ranges.T, 0).shape == (6, 0)


def test_ids_of_pools_in_one_graph(site, fresh_compiler):
    def ids(cu_seqlens, x):
        return ka.range_ids(*ka.pooled_ranges(cu_seqlens, len(x), 4), len(x) // 4)

    compiled = torch.compile(ids, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, lengths in enumerate([[9, 14], [5, 20, 17]]):
        arguments = offsets(lengths, site.device), torch.empty(sum(lengths))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert torch.equal(compiled(*arguments), ids(*arguments))
