"""Softmax attention with head sizes from 257 to 512, against the oracle."""

import pytest
import torch
from test_hstu_streams import capture
from test_softmax_accuracy import EDGES, truth_of

import keen_attn as ka
from behaviour.softmax_precision import assert_within_limits, dtypes, one_head
from sites import GPU
from softmax_oracle import BF16, CASES, FP16
from softmax_problems import Packed, Padded, precisions

pytestmark = pytest.mark.gpu


@dtypes
@pytest.mark.parametrize("case", CASES)
def test_hard_inputs(case, dtype):
    inputs = CASES[case](1024, 512, dtype)
    truth = truth_of(inputs)
    for precision in precisions(GPU):
        assert_within_limits(one_head(GPU, *inputs, precision=precision), truth, dtype)


@dtypes
@pytest.mark.parametrize("length", [513, 2049])
def test_zero_covariance_gives_a_dq_of_exactly_zero(length, dtype):
    assert not one_head(GPU, *CASES["zero_covariance"](length, 512, dtype), precision="highest")[1].any()


@pytest.mark.parametrize(
    ("dtype", "dims", "mask"),
    [(BF16, (512, 512), mask) for mask in ("causal", "window", "groups")]
    + [(BF16, dims, "full") for dims in [(257, 257), (320, 64), (20, 400), (24, 264)]]
    + [(FP16, (512, 512), "intervals")],
    ids=str,
)
def test_packed_head_sizes(dtype, dims, mask):
    Packed(GPU, EDGES, None, mask, heads=(4, 2), dims=dims, dtype=dtype, spare=(5, 5)).check()


def test_queries_without_keys_and_keys_without_queries():
    Packed(GPU, [130, 0, 70, 400], [0, 90, 300, 65], "causal", heads=(2, 1), dims=(512, 512)).check()


def test_boolean_masks_that_hide_whole_tiles():
    problem = Padded(GPU, 2, 300, 500, "boolean", heads=(4, 2), dims=(512, 512))
    kinds = torch.randint(3, (2, 4, 3, 4), generator=torch.Generator().manual_seed(0)).cuda()
    kinds = kinds.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :300, :500]
    problem.options["mask"] = (kinds == 0) | (kinds == 1) & problem.options["mask"]
    problem.check()


def test_many_more_tiles_than_multiprocessors():
    Padded(GPU, 12, 333, heads=(16, 4), dims=(512, 512)).check()


@pytest.mark.parametrize("lengths", [(511, 512, 513), (513, 512, 511)], ids=str)
def test_lengths_around_512_in_one_process(lengths):
    for length in lengths:
        Padded(GPU, 1, length, dims=(512, 512)).check()


@pytest.mark.parametrize("length", [512, 2048])
def test_a_replay_sees_saturated_inputs(length):
    static = torch.zeros(4, 1, 1, length, 512, dtype=BF16, device="cuda")

    def step():
        leaves = [x.detach().requires_grad_() for x in static[:3]]
        out = ka.attention(*leaves, backend="cute")
        return out.detach(), *torch.autograd.grad(out, leaves, static[3])

    graph, results = capture(step)
    for case in ("normal", "saturated_deep"):
        inputs = CASES[case](length, 512, BF16)
        static[:, 0, 0] = torch.stack(inputs)
        graph.replay()
        assert_within_limits([x[0, 0].cpu() for x in results], truth_of(inputs), BF16)
