"""Softmax attention on strided inputs, and the layout of what it returns."""

from itertools import permutations

import pytest
import torch

import keen_attn as ka
from behaviour.hstu_layouts import every_other, layouts, reversed_axes
from softmax_problems import Packed, Padded

OPERANDS = ("q", "k", "v", "dout")


def in_order(x, order):
    """A dense copy whose dimensions lie in memory in this order."""
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


@layouts
def test_any_strides(site, layout):
    packed = Packed(site, [100, 31], [140, 31], heads=(4, 2), spare=(3, 4))
    for problem in (packed, Padded(site, 2, 70, 100, heads=(4, 2))):
        for name in OPERANDS:
            setattr(problem, name, layout(getattr(problem, name)))
        problem.check()


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (3,), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("name", ["q", "dout"])
def test_stride_zero(site, name, axes):
    problem = Padded(site, 2, 70)
    x = getattr(problem, name)
    setattr(problem, name, x[tuple(slice(1 if axis in axes else None) for axis in range(4))].expand_as(x))
    problem.check()
    assert all(result.is_contiguous() for result in problem.autograd())


def test_keys_and_values_shared_by_batch_and_heads(site):
    problem = Padded(site, 3, 70)
    problem.k, problem.v = (x[:1, :1].expand_as(x) for x in (problem.k, problem.v))
    problem.check()


def test_slices_of_one_projection(site):
    problem = Padded(site, 2, 100)
    projection = torch.stack([x.transpose(1, 2) for x in (problem.q, problem.k, problem.v)], 2)
    problem.q, problem.k, problem.v = projection.permute(2, 0, 3, 1, 4)
    problem.check()
    assert all(x.transpose(1, 2).is_contiguous() for x in problem.autograd())


@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_results_keep_their_inputs_order_of_dimensions(site, order):
    problem = Padded(site, 3, 20, 30, heads=(4, 2), dims=(64, 40))
    problem.q, problem.v = in_order(problem.q, order), in_order(problem.v, order[::-1])
    results = problem.autograd()
    likes = in_order(problem.dout, order), problem.q, problem.k, problem.v
    assert [x.stride() for x in results] == [x.stride() for x in likes]
    problem.verify(*results)


@pytest.mark.parametrize("layout", [reversed_axes, every_other])
@pytest.mark.parametrize("mask", ["intervals", "boolean"])
def test_strided_masks(site, mask, layout):
    problem = Padded(site, 2, 70, 100, mask, heads=(4, 2))
    given = problem.options["mask"]
    problem.options["mask"] = layout(given) if mask == "boolean" else ka.Intervals(layout(given.bounds))
    problem.check()


def test_strided_offsets_of_mixed_dtypes(site):
    problem = Packed(site, [100, 31, 64], [140, 31, 70])
    problem.cu_q, problem.cu_k = every_other(problem.cu_q.long()), every_other(problem.cu_k)
    problem.check()


@pytest.mark.parametrize("padded", [False, True])
def test_a_dout_whose_row_offset_passes_2_to_the_31(site, padded):
    """The buffer spans over 4 GiB, of which a CPU touches a page for each row."""
    problem = Padded(site, 1, 70) if padded else Packed(site, [40, 30])
    step = 2**25
    strides = (0, 64, step, 1) if padded else (step, 64, 1)
    assert 69 * step > 2**31
    problem.dout = problem.dout.new_empty_strided(problem.dout.shape, strides).copy_(problem.dout)
    problem.check()
