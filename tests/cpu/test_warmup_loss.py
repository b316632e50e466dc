"""The warm-up loss, `extra_lse` and pooled ranges: behaviour, errors, and the torch backend's work."""

import re

import pytest
import torch

import keen_attn as ka
from behaviour.pooled_ranges import *  # noqa: F403
from behaviour.warmup_loss import *  # noqa: F403
from behaviour.warmup_loss import Warmup
from keen_attn.eager import warmup_loss
from keen_attn.options import LossOptions
from sites import CPU
from watcher import Watcher


@pytest.fixture
def site():
    return CPU


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("k", None, TypeError, "k must be a tensor, got NoneType"),
        ("k", torch.ones(9).bfloat16(), ValueError, "k must have shape [K, D] or [K, Hk, D], got [9]"),
        ("k", torch.ones(9, 28), TypeError, "k must have dtype torch.bfloat16"),
        ("k", torch.ones(9, 27).bfloat16(), ValueError, "k must have q's head size 28, got 27"),
        ("k", torch.ones(9, 3, 28).bfloat16(), ValueError, "heads that divides q's 4, got 3"),
        ("k", torch.ones(8, 28).bfloat16(), ValueError, "index_k must have shape [K, Di] = [8, 12]"),
        ("starts", torch.ones(5), TypeError, "starts must have dtype torch.int32 or torch.int64"),
        ("ends", torch.ones(4).int(), ValueError, "ends must have shape [Q] = [5], got [4]"),
        ("extra_lse", torch.ones(4, 5), ValueError, "extra_lse must have shape [Q, H] = [5, 4]"),
        ("attn_scale", float("nan"), ValueError, "attn_scale must be finite"),
        ("backend", "cute", ka.UnsupportedError, "kernels need a CUDA device"),
    ],
)
def test_bad_arguments(name, value, error, message):
    with pytest.raises(error, match=re.escape(message)):
        Warmup(CPU, 5, 9).forward(**{name: value})


def test_sizes_without_kernels_are_refused_with_every_reason():
    problem = Warmup(CPU, 5, 9, dim=580, dtype=torch.float32)
    wide = {"index_q": torch.ones(5, 6, 130), "index_k": torch.ones(9, 130)}
    with pytest.raises(ka.UnsupportedError, match="not torch.float32.*to 576, not 580.*to 128, not 130"):
        problem.forward(**wide, backend="cute")


def test_bad_arguments_of_the_helpers():
    rising = torch.tensor([0, 4, 9])
    with pytest.raises(ValueError, match="ratio must be at least 1, got 0"):
        ka.pooled_ranges(rising, 9, 0)
    with pytest.raises(ValueError, match="cu_seqlens"):
        ka.pooled_ranges(rising.flip(0), 9, 4)
    with pytest.raises(ValueError, match=re.escape("ends must have shape [Q] = [3], got [2]")):
        ka.range_ids(rising, rising[1:], 4)
    with pytest.raises(ValueError, match="count must be at least 0, got -1"):
        ka.range_ids(rising, rising, -1)


def test_the_operators_pass_pytorchs_own_checks():
    problem, operators = Warmup(CPU, 5, 9, kv_heads=2), torch.ops.keen_attn
    problem.forward()  # the first use of a function registers its operators
    tensors, options = [*problem.tensors.values()], (0.3, 0.2, False, "auto")
    norms = operators.dsa_warmup_loss_forward_v1(*tensors, None, *options, True)[1]
    learning = tensors[0].clone().requires_grad_(), *tensors[1:]
    for operator, arguments in [
        (operators.dsa_warmup_loss_forward_v1, (*learning, None, *options, True)),
        (operators.dsa_warmup_loss_backward_v1, (problem.dloss, *tensors, norms, *options)),
    ]:
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {"SUCCESS"}


def work(starts, ends):
    """What both passes do, with as many keys as queries."""
    x = torch.ones(len(starts), 2, 2)
    tensors = {"index_q": x, "q": x, "dloss": x[:, 0, 0], "starts": starts, "ends": ends}
    tensors |= dict.fromkeys(("index_k", "k", "weights"), x[:, 0])
    shapes = {"losses": (), "norms": (2, 3), "dq": (2, 2), "dk": (2,), "dweights": (2,)}
    tensors |= {name: torch.empty(len(x), *shape) for name, shape in shapes.items()}
    with Watcher() as watcher:
        for run in warmup_loss.forward, warmup_loss.backward:
            run(tensors, LossOptions(1.0, 1.0, False, "torch"))
    return watcher


def test_scratch_does_not_grow_with_the_ranges():
    short, long = (work(torch.zeros(n, dtype=torch.int64), torch.arange(n) + 1) for n in (256, 768))
    assert long.largest == short.largest


def test_work_follows_the_ranges_in_any_order():
    def scattered(length):
        starts = torch.randperm(length, generator=torch.Generator().manual_seed(0))
        ends = starts + 30
        starts[0], ends[0] = 0, length
        return work(starts, ends).elements

    assert scattered(2048) < 5 * scattered(512)
