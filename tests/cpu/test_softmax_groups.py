"""When Hopper's five-product backward shares out the query heads of a group."""

import pytest

from keen_attn.kernels.launch.attention import Extent
from keen_attn.kernels.launch.softmax import _splits_groups
from keen_attn.masks import FlatMask

CAUSAL, FULL = FlatMask(right=0), FlatMask()


@pytest.mark.parametrize(
    ("waves", "features", "len_q", "len_k", "mask", "splits"),
    [
        pytest.param(1, 256, 512, 512, FULL, True, id="idle SMs"),
        pytest.param(4, 512, 4096, 4096, CAUSAL, True, id="long causal"),
        pytest.param(4, 512, 8192, 8192, FlatMask(4096, 0), True, id="wide window"),
        pytest.param(4, 256, 4096, 4096, CAUSAL, False, id="small groups"),
        pytest.param(4, 512, 512, 512, CAUSAL, False, id="short"),
        pytest.param(4, 512, 4096, 4096, FlatMask(256, 0), False, id="narrow window"),
        pytest.param(4, 512, 4096, 4096, FULL, False, id="even work"),
        pytest.param(4, 512, 1024, 8192, CAUSAL, False, id="mostly history"),
    ],
)
def test_groups_are_split_only_where_that_pays(waves, features, len_q, len_k, mask, splits):
    assert (
        _splits_groups(waves, features, Extent(4, 4 * len_q, 4 * len_k, 8, 2, (len_q, len_k)), mask) is splits
    )
