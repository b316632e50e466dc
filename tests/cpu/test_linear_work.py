"""The torch backend's work, in both passes, is linear in the pairs that a mask shows."""

import pytest
import torch

import keen_attn as ka
from hstu_problems import Problem
from keen_attn.eager import hstu, softmax, strips
from keen_attn.masks import FlatMask
from keen_attn.options import HstuOptions, SoftmaxOptions
from sites import CPU
from softmax_problems import Packed
from watcher import Watcher, both_passes_of


@pytest.fixture(autouse=True)
def strips_of_long_sequences(monkeypatch):
    monkeypatch.setattr(strips, "most_scores", lambda x: 1 << 16)


def work(operator, length, mask, allowed=None):
    x, cu = torch.ones(length, 1, 2), torch.tensor([0, length])
    if operator == "padded":
        x, cu = x[None].transpose(1, 2), None
        mask = mask if mask.bounds is None else mask._replace(bounds=mask.bounds[None])
        allowed = None if allowed is None else allowed.expand(1, 1, length, length)
    if operator == "hstu":
        return both_passes_of(
            hstu, Watcher(), x, HstuOptions(cu, cu, mask, 1.0, 1.0, False, "torch")
        ).elements
    options = SoftmaxOptions(cu, cu, allowed, mask, scale=1.0, centered=True, backend="torch")
    return both_passes_of(softmax, Watcher(), x, options).elements


def assert_linear(work_at):
    """Equal steps in length add equal work. The lengths are all past the last change of block size."""
    small, middle, large = map(work_at, (1280, 1792, 2304))
    assert 0 < large - middle <= 1.001 * (middle - small)


def sinks_and_window(p):
    return FlatMask(bounds=torch.stack([0 * p, 0 * p + 4, p - 64, p + 1], 1).view(-1, 2, 2))


MASKS = {
    "window": lambda p: FlatMask(left=64, right=0),
    "intervals": sinks_and_window,
    "targets": lambda p: FlatMask(targets=True, num_targets=8, num_contexts=4, max_attn_len=64),
}


@pytest.mark.parametrize("operator", ["hstu", "packed", "padded"])
@pytest.mark.parametrize("mask", MASKS)
def test_narrow_masks(operator, mask):
    assert_linear(lambda n: work(operator, n, MASKS[mask](torch.arange(n))))


@pytest.mark.parametrize("shown", ["window", "few keys", "few rows"])
def test_boolean_masks_that_broadcast(shown):
    def work_at(n):
        p = torch.arange(n)
        masks = {
            "window": (FlatMask(left=64, right=0), p > 5),
            "few keys": (FlatMask(), p < 70),
            "few rows": (FlatMask(), p[:, None] < 70),
        }
        return work("padded", n, *masks[shown])

    assert_linear(work_at)


def test_many_intervals_in_a_row():
    """Comparing every interval with every key would take several times the work."""

    def stripes(count):
        starts = torch.arange(0, 512, 512 // count)
        return FlatMask(bounds=torch.stack([starts, starts + 256 // count], 1).expand(512, count, 2))

    assert work("hstu", 512, stripes(64)) < 1.5 * work("hstu", 512, stripes(8))


@pytest.mark.parametrize("kind", [Problem, Packed])
def test_many_intervals_show_the_right_keys(kind):
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(-50, 450, (370, 9), generator=generator)
    bounds = torch.stack([starts, starts + torch.randint(-20, 140, (370, 9), generator=generator)], 2)
    limits = torch.iinfo(torch.int64)
    bounds[:100, 0], bounds[100:170, 0] = torch.tensor([limits.min, 200]), limits.min
    bounds[170:, 0] = torch.tensor([320, limits.max])
    mask = {"mask": ka.Intervals(bounds)}
    kind(CPU, [300, 30, 40], [400, 35, 50], mask, dims=(5, 3), dtype=torch.float64).check()
