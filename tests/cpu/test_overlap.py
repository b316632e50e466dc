"""The overlap check against a count of the bytes that views really touch."""

import random

import pytest
import torch

from keen_attn.runtime.overlap import check_disjoint

MEMORY = torch.zeros(4096, dtype=torch.uint8)


def accepted(output, other=None):
    try:
        check_disjoint({"out": output}, {"other": other})
    except ValueError:
        return False
    return True


def bytes_of(x):
    width = x.element_size()
    strides = *(stride * width for stride in x.stride()), 1
    addresses = torch.arange(len(MEMORY)).as_strided((*x.shape, width), strides, x.storage_offset() * width)
    return set(addresses.flatten().tolist())


def random_view(rng):
    shape = [rng.randint(0, 20) // 5 + (rng.random() < 0.9) for _ in range(rng.randint(1, 3))]
    strides = [rng.choice([0, 1, 2, 3, 4, 7, 8, 16, 24]) for _ in shape]
    return MEMORY.view(rng.choice([torch.int16, torch.int32])).as_strided(shape, strides, rng.randint(0, 30))


def test_random_views():
    rng = random.Random(0)
    outcomes = []
    for _ in range(2000):
        a, b = random_view(rng), random_view(rng)
        if accepted(a):
            assert len(bytes_of(a)) == a.nbytes
            outcomes.append(accepted(a, b))
            assert outcomes[-1] != bool(bytes_of(a) & bytes_of(b))
    assert 100 < sum(outcomes) < len(outcomes) - 100


def test_large_interleaved_slices_are_proved_disjoint():
    buffer = torch.empty(100_000, 4, 2, 8, dtype=torch.float16)
    assert accepted(buffer[:, 0], buffer[:, 1])
    assert accepted(buffer[:, :, 0], buffer[:, :, 1])
    assert accepted(buffer[..., ::2], buffer[..., 1::2])
    assert accepted(buffer[::2], buffer[1::2].transpose(0, 2))
    assert accepted(buffer[5:, :3, :, :3], buffer[:-7, 1:, :, 3:])
    assert accepted(buffer[:, 0], buffer.flatten(1)[:, 16:40].unflatten(1, (3, 8)))
    assert not accepted(buffer[:, :2], buffer[-1:, 1:])


def test_separate_storages_over_the_same_memory():
    memory = bytearray(64)
    a, b = (torch.frombuffer(memory, dtype=torch.int32, count=8, offset=offset) for offset in (0, 28))
    with pytest.raises(ValueError, match="out must not overlap other"):
        check_disjoint({"out": a}, {"other": b})
    assert accepted(a, b[1:])
