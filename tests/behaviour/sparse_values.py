"""What sparse MLA and the indexer's loss compute, for any sizes, ids and sinks."""

import math

import pytest
import torch

import keen_attn as ka
from sites import NAN, offsets
from sparse_problems import Attention, Loss, assert_same, both


@both
@pytest.mark.parametrize("rope", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dtypes_and_head_sizes(site, kind, dtype, rope):
    kind(site, 150, 400, 200, heads=64, rope=rope, dtype=dtype).skip_some().check()


@both
@pytest.mark.parametrize("heads", [1, 3, 16, 17, 32, 63, 64, 65, 96, 127, 128])
def test_head_counts(site, kind, heads):
    kind(site, heads=heads).skip_some().check()


@pytest.mark.parametrize("heads", [1, 5, 16, 32, 33, 64])
def test_index_head_counts(site, heads):
    Loss(site, index_heads=heads).skip_some().check()


@both
@pytest.mark.parametrize("count", [1, 2, 63, 64, 65, 127, 128, 129, 513, 2048, 2051])
def test_id_counts(site, kind, count):
    kind(site, 20, 3000, count).check()


@both
@pytest.mark.parametrize("queries", [1, 2, 5, 131, 133, 300])
def test_query_counts(site, kind, queries):
    kind(site, queries, 3000, 700).skip_some().check()


@both
def test_more_than_65535_queries(site, kind):
    kind(site, 65536 + 3, 5000, 3, heads=2, index_heads=2).skip_some().check()


@both
@pytest.mark.parametrize("sizes", [(0, 150, 70), (20, 0, 70), (20, 150, 0), (0, 0, 0)], ids=str)
def test_no_queries_keys_or_ids(site, kind, sizes):
    problem, shapes = kind(site, *sizes), {}
    results = problem.autograd()
    for name, x in results.items():
        assert (x == (-math.inf if name == "lse" else 0)).all(), name
        shapes[name] = x.shape
    wanted = {"out": problem.dout.shape, "lse": problem.q.shape[:2], "loss": problem.dloss.shape}
    wanted |= {f"d{name}": getattr(problem, name).shape for name in kind.leaves}
    assert shapes.items() <= wanted.items()


@both
@pytest.mark.parametrize("poison", [math.inf, NAN])
def test_one_id_then_padding_among_poisoned_rows(site, kind, poison):
    problem = kind(site)
    problem.ids.fill_(-1)[:, 0] = 0
    problem.ids[::2, 5] = len(problem.kv)
    expected = problem.expected()
    for name in ("kv", "index_k"):
        x = getattr(problem, name)
        buffer = x.new_full((len(x) + 2, x.shape[1]), poison)
        buffer[1] = x[0]
        setattr(problem, name, buffer[1:-1])
    for deterministic in (False, True):
        problem.verify(problem.autograd(deterministic=deterministic), expected)


@both
def test_keys_that_no_id_names_may_hold_nan(site, kind):
    problem = kind(site)
    problem.ids.clamp_(1, len(problem.kv) - 2)
    expected = problem.skip_some().expected()
    for x in (problem.kv, problem.index_k):
        x[0] = x[-1] = NAN  # where clamping or wrapping would send a skipped id
    problem.verify(problem.autograd(), expected)


@both
@pytest.mark.parametrize("empty", [slice(0, 1), slice(5, None), slice(None)], ids=["first", "last", "all"])
def test_rows_with_no_key_may_hold_nan(site, kind, empty):
    problem = kind(site)
    problem.ids[empty] = -1
    expected = problem.expected()
    for x in (problem.q, problem.index_q, problem.weights, problem.dout, problem.dloss):
        x[empty] = NAN
    for deterministic in (False, True):
        problem.verify(problem.autograd(deterministic=deterministic), expected)


@both
def test_nan_stays_in_its_document(site, kind):
    problem = kind(site, 20, 150)
    problem.ids %= 75
    problem.ids[9:] += 75
    expected = problem.skip_some().expected()
    for x in (problem.q, problem.index_q, problem.dout, problem.dloss):
        x[9:] = NAN
    problem.kv[75:] = problem.index_k[75:] = NAN
    results = problem.autograd()
    results.pop("dsink", None)  # which all documents share
    for name, x in results.items():
        others = slice(75 if name in ("dkv", "dindex_k") else 9, None)
        x[others] = expected[name][others]
    problem.verify(results, expected)


@both
@pytest.mark.parametrize(
    "skipped", [slice(35, 36), slice(0, 192), slice(64, 256), slice(0, -1), slice(1, None, 2)], ids=str
)
@pytest.mark.parametrize("past_the_end", [False, True])
def test_skipped_ids_may_stand_anywhere(site, kind, skipped, past_the_end):
    problem = kind(site, count=300)
    problem.ids[:, skipped] = len(problem.kv) if past_the_end else -1
    problem.check()


@both
@pytest.mark.parametrize("distinct", [2, 9])
def test_all_queries_repeat_a_few_ids(site, kind, distinct):
    problem = kind(site, 140)
    problem.ids = (problem.ids % distinct).sort().values
    problem.check()


def test_a_repeated_id_counts_twice(site):
    problem = Attention(site).replace(sink=None)
    once, twice = (problem.forward(ids=problem.ids.repeat(1, times)) for times in (1, 2))
    problem.verify({"out": twice["out"]})
    torch.testing.assert_close(twice["lse"], once["lse"] + math.log(2), rtol=0, atol=1e-3)


@both
def test_the_indexers_own_ids(site, kind):
    """They ascend, end in -1, and are mostly shared by neighbours. The last rows are spare."""
    problem = kind(site, 420, 420)
    ranges = ka.causal_ranges(offsets([300, 1, 0, 110], site.device), 420)
    indexer = problem.index_q, problem.index_k, problem.weights
    problem.ids = ka.dsa_topk(*indexer, *ranges, 130, backend=site.backend)
    problem.check()


@both
@pytest.mark.parametrize("factor", [-1.0, 0.0, 3.0])
def test_scales_of_any_sign(site, kind, factor):
    problem = kind(site).skip_some()
    problem.replace(scale=factor * problem.scale).check()
    problem.replace(index_scale=factor * problem.index_scale).check()


@both
@pytest.mark.parametrize("shift", [-300.0, 300.0])
def test_logits_far_from_zero(site, kind, shift):
    problem = kind(site).skip_some()
    problem.q[..., -1], problem.kv[:, -1] = shift / problem.scale, 1
    problem.index_q[:, 0], problem.index_k[:, -1] = 0, 1
    problem.index_q[:, 0, -1], problem.weights[:, 0] = 64, shift / problem.index_scale / 64
    problem.sink += shift
    problem.verify(problem.forward())
    assert all(x.isfinite().all() for name, x in problem.autograd().items() if name != "lse")


@pytest.mark.parametrize("scale", [1e4, 1e8])
def test_targets_of_huge_logits(site, scale):
    """The scores are whole numbers, so that no rounding decides which is a head's highest."""
    problem = Loss(site).skip_some()
    problem.replace(q=problem.q.round(), kv=problem.kv.round(), scale=scale).check()


@both
def test_huge_values_in_a_query_without_keys(site, kind):
    problem = kind(site).skip_some()
    expected = problem.expected()
    for x in (problem.q, problem.dout, problem.index_q, problem.weights, problem.dloss):
        x[3::7] = 1e6 if x is not problem.dout else 1e12
    problem.verify(problem.autograd(deterministic=True), expected)


def test_a_target_that_underflows(site):
    problem = Loss(site, heads=1).skip_some()
    problem.replace(scale=100 * problem.scale).check()


@pytest.mark.parametrize("rope", [True, False])
def test_no_sink(site, rope):
    Attention(site, rope=rope).skip_some().replace(sink=None).check()


@pytest.mark.parametrize("queries", [4, 140])
def test_extreme_sinks(site, queries):
    problem = Attention(site, queries, count=300).skip_some()
    problem.sink[:8] = problem.sink.new_tensor([-math.inf, -1e30, -200, 20, 200, 1e30, math.inf, 0])
    problem.check()


def test_a_sink_of_minus_infinity_is_no_sink(site):
    problem = Attention(site).skip_some()
    results = problem.replace(sink=torch.full_like(problem.sink, -math.inf)).autograd()
    assert not results.pop("dsink").any()
    problem.replace(sink=None).verify(results)


@both
def test_the_deterministic_backward_repeats_its_bits(site, kind):
    problem = kind(site, 300, 90, 130).skip_some()
    first = problem.autograd(deterministic=True)
    problem.verify(first)
    for _ in range(3):
        assert_same(problem.autograd(deterministic=True), first)


@both
def test_the_deterministic_backward_keeps_nan_to_its_keys(site, kind):
    problem = kind(site, 12, 150)
    problem.ids %= 75
    problem.ids[5:] += 75
    name, expected = "dkv" if kind is Attention else "dindex_k", problem.expected()
    problem.dout[5:] = problem.dloss[5:] = NAN
    gradient = problem.autograd(deterministic=True)[name]
    assert gradient[problem.ids[5:]].isnan().all()
    gradient[75:] = expected[name][75:]
    problem.verify({name: gradient}, expected)
