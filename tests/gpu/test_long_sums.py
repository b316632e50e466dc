"""Sums so long that the tensor cores' cuts, or fp16's small numbers, would show."""

import pytest
import torch
from test_hstu_streams import capture

import keen_attn as ka
from behaviour.softmax_precision import assert_within_limits, dtypes
from behaviour.sparse_precision import check_case
from hstu_problems import Problem
from sites import GPU
from softmax_oracle import BF16, FP16, long_oracle, with_offsets
from sparse_problems import Attention

pytestmark = [pytest.mark.gpu, pytest.mark.large]


def passes(inputs, attention=ka.attention, **keywords):
    leaves = [x.detach()[None, None].requires_grad_() for x in inputs[:3]]
    out = attention(*leaves, backend="cute", **keywords)
    return [x.detach()[0, 0] for x in (out, *torch.autograd.grad(out, leaves, inputs[3][None, None]))]


def check(inputs, causal=False):
    inputs = [x.cuda() for x in inputs]
    truth = long_oracle(*inputs, causal)
    for precision in ("high", "highest"):
        assert_within_limits(passes(inputs, causal=causal, precision=precision), truth, inputs[0].dtype)


@pytest.mark.parametrize(
    ("dtype", "length", "causal", "offset"),
    [(BF16, 4096, False, 1), (BF16, 32768, False, 1), (BF16, 32768, True, 4), (FP16, 32768, False, 1)]
    + [(BF16, 131072, False, 1), (BF16, 131072, False, 4)],
    ids=str,
)
def test_offsets_in_keys_and_values(dtype, length, causal, offset):
    check(with_offsets(length, length, offset, dtype), causal)


@dtypes
@pytest.mark.parametrize("dim", [64, 256, 512])
def test_offsets_at_other_head_sizes(dim, dtype):
    check(with_offsets(1024, 131072, 4, dtype, dim))


@dtypes
@pytest.mark.parametrize("loss_scale", [2.0**-4, 2.0**9])
def test_a_million_keys(loss_scale, dtype):
    q, k, v, dout = with_offsets(512, 2**20, 1, dtype)
    check((q, k, v, dout * loss_scale))


@dtypes
@pytest.mark.parametrize("dim", [128, 512])
def test_half_a_million_queries_that_pull_one_way(dim, dtype):
    q, k, v, dout = with_offsets(2**19, 512, 0, dtype, dim)
    check((q + 1, k, v, (dout + 2) / 64))


def test_a_small_dout_in_fp16():
    q, k, v, dout = with_offsets(2048, 32768, 0, FP16)
    check((q, k, v, dout / 128))


def test_a_sink_before_many_keys_too_light_for_fp16():
    """Each weighs 2e-8 of the sink, and together they make the output."""
    q, k, v, dout = with_offsets(512, 131072, 1, FP16)
    q, k, v[0] = q / 8, k / 8, 0
    q[:, 0], k[:, 0], k[0, 0] = 8, 0, 17.7 * 128**0.5 / 8
    check((q, k, v, dout * 256))


def test_a_stretch_of_keys_far_from_the_rest():
    """No query looks that way, so most anchors, and most keys that they are compared with, lie elsewhere."""
    q, k, v, dout = with_offsets(2048, 32768, 0, BF16)
    q[:, 0], k[4096:10240, 0] = 0, 300
    check((q / 2, k, v + 8, dout))


def test_a_replay_redoes_the_heads_that_now_need_it():
    static = [x.cuda() for x in with_offsets(1024, 65536, 0, BF16)]
    graph, results = capture(lambda: passes(static))
    for offset in (8, 0, 100):
        static[2].copy_(with_offsets(1024, 65536, offset, BF16)[2])
        graph.replay()
        assert_within_limits(results, long_oracle(*static), BF16)


def test_a_compiled_call_redoes_heads(fresh_compiler):
    inputs = [x.cuda() for x in with_offsets(1024, 65536, 8, BF16)]
    results = passes(inputs, torch.compile(ka.attention, fullgraph=True))
    assert_within_limits(results, long_oracle(*inputs), BF16)


@pytest.mark.parametrize("lengths", [([256], [2**19]), ([2**19], [256])], ids=["keys", "queries"])
def test_hstu_sums_of_one_sign(lengths):
    problem = Problem(GPU, *lengths, "full", heads=(1, 1), dtype=FP16, scaling_seqlen=2**19)
    problem.v, problem.dout = problem.v + 2, (problem.dout + 2) * 4
    problem.q, problem.k = problem.q + 0.25, problem.k + 0.25
    expected = problem.expected()
    for deterministic in (False, True):
        problem.compare(problem.autograd(deterministic=deterministic), expected)
    if lengths[0] == [256]:  # enough heads fill the GPU, so that the forward does not split the keys
        problem.q = problem.q.expand(-1, 140, -1)
        problem.compare([problem.forward()[:, :1]], expected[:1])


@dtypes
@pytest.mark.parametrize("copies", [1, 140])
def test_sparse_mla_with_many_ids(copies, dtype):
    check_case(GPU, "offset_16", dtype, 16, 70000, copies=copies)


def test_more_ids_than_the_sparse_backward_can_sum():
    problem = Attention(GPU, 1, 100, 2**17 + 1, dtype=FP16)
    problem.verify(problem.forward())
    with pytest.raises(ka.UnsupportedError, match="up to 131072 ids"):
        problem.autograd()
