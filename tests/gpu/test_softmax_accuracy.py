"""The softmax kernels against the oracle, over head sizes, long sequences and graph replays."""

import pytest
import torch

import keen_attn as ka
from behaviour import softmax_precision
from behaviour.softmax_precision import assert_within_limits, dtypes, one_head
from keen_attn.runtime import compile as compiler
from sites import GPU
from softmax_oracle import BF16, CASES, FP16, oracle
from softmax_problems import Packed, Padded, precisions

pytestmark = pytest.mark.gpu

# Either side of every tile size, and long enough to wrap each pipeline many times.
EDGES = [1, 63, 64, 65, 0, 79, 80, 81, 127, 128, 129, 2, 255, 256, 257, 9, 1100]


def truth_of(inputs, visible=None):
    """The oracle runs on the GPU, where long sequences are quick."""
    truth = oracle(*(x.cuda() for x in inputs), visible=visible)
    return truth | {"o": truth["o"].cpu(), "grads": [x.cpu() for x in truth["grads"]]}


@dtypes
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("length", "dim"), [(4096, 128), (512, 64), (512, 256)])
def test_hard_inputs(length, dim, case, dtype):
    inputs = CASES[case](length, dim, dtype)
    truth = truth_of(inputs)
    for precision in precisions(GPU):
        assert_within_limits(one_head(GPU, *inputs, precision=precision), truth, dtype)


@pytest.mark.parametrize(
    ("dtype", "dims", "mask"),
    [(BF16, (dim, dim), mask) for dim in (32, 64, 128, 256) for mask in ("causal", "window")]
    + [(BF16, dims, "full") for dims in [(32, 64), (128, 20), (50, 256), (130, 128)]]
    + [(BF16, dims, "causal") for dims in [(72, 72), (88, 96), (192, 128), (160, 192)]]
    + [(FP16, (80, 80), "intervals"), (FP16, (192, 128), "causal")]
    + [(BF16, (64, 64), "intervals"), (FP16, (128, 128), "intervals"), (BF16, (256, 256), "intervals")],
    ids=str,
)
def test_packed_head_sizes(dtype, dims, mask, each_sweep):
    for _ in each_sweep():
        Packed(GPU, EDGES, None, mask, heads=(4, 2), dims=dims, dtype=dtype, spare=(5, 5)).check()


@pytest.mark.parametrize(
    ("dims", "mask"),
    [((64, 64), "causal"), ((128, 128), "window"), ((128, 20), "full"), ((80, 72), "full")],
    ids=str,
)
@pytest.mark.parametrize("heads", [(6, 2), (5, 1)], ids=str)
def test_groups_of_heads(heads, dims, mask, each_grouping):
    lengths_q, lengths_k = [129, 0, 300, 70, 1], [129, 200, 333, 0, 1]
    Packed(GPU, lengths_q, lengths_k, mask, heads=heads, dims=dims, spare=(5, 7)).check()
    Padded(GPU, 3, 137, 193, mask, heads=heads, dims=dims).check()


@dtypes
@pytest.mark.parametrize("case", CASES)
def test_hard_inputs_in_a_group(case, dtype, each_grouping):
    softmax_precision.test_hard_inputs_packed_and_causal_with_grouped_heads(GPU, case, dtype)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_boolean_masks_that_hide_whole_tiles(dim, each_sweep, each_grouping):
    """Each head of a group hides other tiles, shows others whole, and cuts the rest."""
    problem = Padded(GPU, 2, 700, 900, "boolean", heads=(4, 2), dims=(dim, dim))
    kinds = torch.randint(3, (2, 4, 3, 4), generator=torch.Generator().manual_seed(0)).cuda()
    kinds = kinds.repeat_interleave(256, 2).repeat_interleave(256, 3)[..., :700, :900]
    problem.options["mask"] = (kinds == 0) | (kinds == 1) & problem.options["mask"]
    for _ in each_sweep():
        problem.check()


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_more_tiles_than_multiprocessors(dim, each_sweep, each_grouping):
    for _ in each_sweep():
        Padded(GPU, 12, 333, heads=(16, 4), dims=(dim, dim)).check()


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_tiles_that_go_through_the_heads_in_runs(dim):
    """Whole runs, a short one, a sequence with none, and one that ends in the plan's tail."""
    Packed(GPU, [4300, 300, 2100, 1900], heads=(12, 12), dims=(dim, dim)).check()


@pytest.mark.parametrize("precision", ["high", "highest"])
@pytest.mark.parametrize("length", [512, 2048])
def test_a_replay_sees_saturated_inputs_and_a_new_mask(length, precision):
    static = torch.zeros(4, 1, 1, length, 128, dtype=BF16, device="cuda")
    mask = torch.ones(length, length, dtype=torch.bool, device="cuda")

    def step():
        leaves = [x.detach().requires_grad_() for x in static[:3]]
        out = ka.attention(*leaves, mask=mask, precision=precision, backend="cute")
        return out.detach(), *torch.autograd.grad(out, leaves, static[3])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for case, diagonal in [("normal", 0), ("saturated_deep", length), ("normal", 200)]:
        inputs = CASES[case](length, 128, BF16)
        static[:, 0, 0] = torch.stack(inputs)
        mask.fill_(True).tril_(diagonal)
        graph.replay()
        assert_within_limits([x[0, 0].cpu() for x in results], truth_of(inputs, mask), BF16)


def test_lengths_share_their_compiled_kernels():
    Padded(GPU, 2, 137, 193).check()
    loaded = set(compiler._loaded)
    for lengths in [(144, 208), (201, 269)]:
        Padded(GPU, 2, *lengths).check()
        Packed(GPU, lengths).check()
    assert set(compiler._loaded) == loaded
