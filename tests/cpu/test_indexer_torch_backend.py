"""What only the indexer's torch backend offers: wide dtypes, any size, and bounded work in plain PyTorch."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from indexer_problems import Problem
from keen_attn.eager import indexer as eager
from sites import CPU, NAN, matmul_precision


def run(problem):
    """Call the backend itself, since a dispatch mode sees the public function as one operator."""
    out = problem.starts.new_empty(len(problem.q), problem.topk)
    eager.select(problem.q, problem.k, problem.weights, problem.k_scale, problem.starts, problem.ends, out)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, "e4m3"], ids=str)
@pytest.mark.parametrize("topk", [5, 20000])
def test_many_spans_of_keys(dtype, topk):
    Problem(CPU, 70, 50000, topk, heads=3, dim=5, dtype=dtype).scatter_ranges().check(sample=20)


def test_more_and_wider_heads_than_a_kernel_takes():
    Problem(CPU, 20, 1500, 100, heads=70, dim=200, dtype=torch.float32, exact=False).check()


def test_fp64_inputs_have_fp64_scores():
    problem = Problem(CPU, 4, 300, 10, dtype=torch.float64).see_all()
    problem.weights = problem.weights.double()
    ids = problem.spell(problem.ids(), base=1.0, step=2.0**-50).select()
    assert (ids == problem.ids()[-10:]).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_order_of_special_values(dtype):
    limits = torch.finfo(dtype)
    tiny = limits.tiny * limits.eps
    rising = torch.tensor(
        [NAN, -torch.inf, limits.min, -1, -tiny, 0, tiny, 1, limits.max, torch.inf], dtype=dtype
    )
    ranks = eager._ranks(rising, torch.tensor(False))
    assert (ranks[1:] > ranks[:-1]).all() and eager._ranks(rising, torch.tensor(True)).max() < ranks[0]
    assert torch.equal(eager._ranks(-rising[[0, 5]], torch.tensor(False)), ranks[[0, 5]])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.product_dtypes = 0, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, result.numel())
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            self.product_dtypes.add(result.dtype)
        return result


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_a_lower_matmul_precision_does_not_reach_the_scores(precision):
    problem = Problem(CPU, 20, 3000, 512, dtype=torch.float32, exact=False)
    with matmul_precision(precision):
        with Recorder() as recorder:
            ids = run(problem)
        assert torch.get_float32_matmul_precision() == precision
    assert recorder.product_dtypes == {torch.float64}  # few CPUs would show it in the result
    problem.verify(ids)


def test_no_temporary_grows_with_the_lengths():
    def largest(queries, keys):
        problem = Problem(CPU, queries, keys, 8, heads=2, dim=2)
        with Recorder() as recorder:
            run(problem)
        return recorder.largest

    assert largest(130, 100000) == largest(64, 40000)


def test_only_keys_near_a_crowded_range_are_scored():
    def flops(problem):
        with FlopCounterMode(display=False) as counter:
            ids = run(problem)
        problem.verify(ids)
        return counter.get_total_flops()

    problem = Problem(CPU, 16, 20000, 64, heads=2, dim=8)
    assert flops(problem.replace(starts=problem.ends - 64)) == 0
    assert 0 < flops(problem.replace(starts=problem.ends - 500)) <= flops(problem) / 10


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_the_comparison_notices_one_wrong_id(dtype, exact):
    problem = Problem(CPU, 6, 300, 10, dtype=dtype, exact=exact)
    ids = problem.check()
    ids[3, 0] = next(s for s in range(300) if s not in ids[3])
    with pytest.raises(AssertionError, match=r"\[3\]"):
        problem.verify(ids.sort().values)
