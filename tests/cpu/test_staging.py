"""The copies that each family makes of what it reads."""

import pytest
import torch

from keen_attn.kernels.launch.staging import readable_in_eights, readable_with_room

PROBED = 128 << 10


def test_an_odd_head_size_is_filled_up_with_zeros():
    x = torch.full((5, 2, 16), torch.nan, dtype=torch.bfloat16)[..., :11].fill_(1)
    assert readable_in_eights(x)[0, 0].tolist() == [1] * 11 + [0] * 5
    assert readable_in_eights(whole := x[..., :8]) is whole


@pytest.mark.parametrize(
    ("shape", "view", "copied"),
    [
        ((16, 8, 128), lambda x: x, True),
        ((64, 8, 128), lambda x: x, False),
        ((64, 8, 128), lambda x: x[1:], True),
        ((64, 3, 8, 128), lambda x: x[:, 1], False),
        ((1, 8, 128), lambda x: x.expand(4096, 8, 128), True),
        ((2, 2, 16, 8, 128), lambda x: x, True),  # a cache of 128 KiB, whose values start later
        ((3, 2, 16, 8, 128), lambda x: x, False),
    ],
)
def test_blackwell_reads_nothing_that_ends_within_128_kib_of_its_start(shape, view, copied):
    x = view(torch.randn(shape, dtype=torch.bfloat16))
    read = readable_with_room(x)
    assert torch.equal(read, x) and (read is not x) == copied
    assert not copied or read.data_ptr() % PROBED == 0
    storage, start = read.untyped_storage(), read[:, 1] if read.ndim == 5 else read
    assert start.data_ptr() + PROBED <= storage.data_ptr() + storage.nbytes()
