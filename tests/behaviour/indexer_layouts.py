"""The indexer's operands in any strides and dtypes, and its given output."""

import pytest
import torch

from indexer_problems import Problem


def spread(x):
    """Every other element of a wider buffer, from an odd address."""
    return x.new_zeros(*x.shape[:-1], 2 * x.shape[-1] + 1)[..., 1::2].copy_(x)


def transposed(x):
    axes = tuple(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def shifted(x):
    """Dense, but one element past an aligned address."""
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)


def sliced(x):
    """Aligned rows of a wider buffer, as in a fused projection."""
    return x.new_zeros(*x.shape[:-1], x.shape[-1] + 32)[..., 16:-16].copy_(x)


@pytest.mark.parametrize("layout", [spread, transposed, shifted, sliced])
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_any_strides(site, queries, dtype, layout):
    problem = Problem(site, queries, 700, 36, dtype=dtype).scatter_ranges()
    expected = problem.check(sample=100)
    out = layout(torch.full_like(expected, 7))
    assert problem.select(**{name: layout(x) for name, x in problem.tensors.items()}, out=out) is out
    assert torch.equal(out, expected)


@pytest.mark.parametrize("name", ["q", "k", "weights", "starts", "ends", "k_scale"])
def test_an_operand_with_stride_0(site, name):
    problem = Problem(site, 20, 700, 36, dtype="e4m3")
    x = getattr(problem, name)
    problem.replace(**{name: x[:1].expand(x.shape)}).check()


def test_heads_with_stride_0(site):
    problem = Problem(site, 20, 700, 36)
    problem.replace(
        q=problem.q[:, :1].expand(-1, 32, -1), weights=problem.weights[:, :1].expand(-1, 32)
    ).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_weights_and_scales_of_any_float_dtype(site, dtype):
    problem = Problem(site, 20, 700, 36, dtype="e4m3")
    problem.check(weights=problem.weights.to(dtype), k_scale=problem.k_scale.to(dtype))


def test_e4m3_without_scales(site, queries):
    Problem(site, queries, 700, 36, dtype="e4m3").scatter_ranges().replace(k_scale=None).check(sample=100)


@pytest.mark.parametrize("wide", [("starts",), ("ends",), ("starts", "ends")], ids="+".join)
def test_int64_ranges_are_clipped_not_truncated(site, wide):
    problem = Problem(site, 20, 700, 36)
    for name in wide:
        x = getattr(problem, name).long()
        x[:6] = x.new_tensor([2**32 + 5, 5 - 2**32, 2**31, 2**63 - 1, -(2**63), -1])
        setattr(problem, name, x.roll(3) if name == "ends" else x)
    problem.check()


def test_out_leaves_its_neighbours_alone(site, queries):
    problem = Problem(site, queries, 700, 35).scatter_ranges()
    buffer = problem.starts.new_full((queries + 2, 39), 7)
    buffer[1:-1, 0], buffer[1:-1, 1] = problem.starts, problem.ends
    expected = buffer.clone()
    expected[1:-1, 3:-1] = problem.check(sample=100)
    problem.select(starts=buffer[1:-1, 0], ends=buffer[1:-1, 1], out=buffer[1:-1, 3:-1])
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize("name", ["q", "k", "weights", "starts", "ends", "k_scale"])
def test_out_must_not_overlap_an_input(site, name):
    problem = Problem(site, 20, 700, 1, dtype="e4m3")
    out = getattr(problem, name).flatten().view(torch.int32)[:20, None]
    with pytest.raises(ValueError, match=f"out must not overlap {name},"):
        problem.select(out=out)


def test_out_must_not_overlap_itself(site):
    problem = Problem(site, 20, 700, 4)
    with pytest.raises(ValueError, match="out must not overlap itself"):
        problem.select(out=problem.starts.new_zeros(4).expand(20, 4))
