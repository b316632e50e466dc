"""HSTU on strided inputs and given outputs."""

import pytest
import torch

import keen_attn as ka
from hstu_problems import KINDS, Problem
from sites import NAN


def reversed_axes(x):
    axes = list(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


def every_other(x):
    return torch.stack([x, torch.full_like(x, 77)], -1)[..., 0]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def odd_row_stride(x):
    return torch.cat([x, x[..., :1]], -1)[..., :-1]


def heads_first(x):
    return x.transpose(0, -2).contiguous().transpose(0, -2)


layouts = pytest.mark.parametrize(
    "layout", [reversed_axes, every_other, misaligned, odd_row_stride, heads_first]
)


def test_slices_of_one_projection_and_one_gradient_buffer(site):
    problem = Problem(site, [300, 1, 129], heads=(4, 4), dims=(128, 128))
    projection = torch.cat([x.flatten(1) for x in (problem.dout, problem.v, problem.q, problem.k)], 1)
    assert projection.shape == (430, 2048)
    _, problem.v, problem.q, problem.k = projection.view(430, 4, 4, 128).unbind(1)
    buffer = torch.full_like(projection, 7)
    untouched, dv, dq, dk = buffer.view(430, 4, 4, 128).unbind(1)
    for deterministic in (False, True):
        grads = problem.backward(dq=dq, dk=dk, dv=dv, deterministic=deterministic)
        assert all(got is given for got, given in zip(grads, (dq, dk, dv), strict=True))
        problem.verify(problem.forward(), *grads)
        assert (untouched == 7).all()


def test_inputs_and_outputs_interleaved_within_each_head(site):
    problem = Problem(site, [100, 60])
    buffer = torch.cat([problem.q, problem.k, problem.v, *[torch.full_like(problem.q, NAN)] * 4], 2)
    problem.q, problem.k, problem.v, out, dq, dk, dv = buffer.split(64, 2)
    problem.verify(problem.forward(out=out), *problem.backward(dq=dq, dk=dk, dv=dv))


@layouts
def test_any_strides(site, layout):
    problem = Problem(site, [100, 31], [140, 31], heads=(4, 2), spare=(3, 4))
    for name in ("q", "k", "v", "dout"):
        setattr(problem, name, layout(getattr(problem, name)))
    problem.check()
    out, dq, dk, dv = (layout(torch.full_like(x, NAN)) for x in (problem.dout, *problem.inputs[:3]))
    assert problem.forward(out=out) is out
    problem.backward(dq=dq, dk=dk, dv=dv)
    problem.verify(out, dq, dk, dv)


@layouts
def test_any_strides_when_paged(site, layout):
    problem = Problem(site, [50, 31], [140, 31], "groups", heads=(4, 2))
    pages = problem.pages(32, beside=True)
    pages |= {name: layout(pages[name]) for name in ("kv_cache", "k", "v")}
    pages |= {name: every_other(pages[name]) for name in ("page_ids", "page_indptr")}
    problem.q = layout(problem.q)
    out = layout(torch.full_like(problem.q, NAN))
    assert problem.paged(pages, out=out) is out
    problem.verify(out)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_stride_zero(site, name, axes):
    problem = Problem(site, [100, 31])
    x = getattr(problem, name)
    setattr(problem, name, x[tuple(slice(1 if axis in axes else None) for axis in range(3))].expand_as(x))
    problem.check()


@pytest.mark.parametrize("mask", KINDS)
def test_strided_metadata_of_mixed_dtypes(site, mask):
    problem = Problem(site, [100, 31, 64], [140, 31, 70], mask)
    problem.cu_q, problem.cu_k = every_other(problem.cu_q.long()), every_other(problem.cu_k)
    if mask == "groups":
        targets, contexts, *rest = problem.options["mask"]
        problem.options["mask"] = ka.Targets(every_other(targets), contexts[1:2].long().expand(3), *rest)
    if mask == "intervals":
        problem.options["mask"] = ka.Intervals(reversed_axes(problem.options["mask"].bounds))
    problem.check()


@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
def test_each_given_gradient_is_optional(site, name):
    problem = Problem(site, [100, 31])
    given = torch.full_like(problem.q, NAN)
    grads = problem.backward(**{name: given})
    assert grads[["dq", "dk", "dv"].index(name)] is given
    problem.verify(problem.forward(), *grads)


def test_padded_head_sizes_write_only_their_own_columns(site):
    problem = Problem(site, [100, 31], dims=(40, 56))
    buffers = problem.q.new_full((4, 131, 2, 64), 7)
    out, dq, dk, dv = (x[..., :dim] for x, dim in zip(buffers, (56, 40, 40, 56), strict=True))
    for name in ("q", "k", "v", "dout"):  # and read only their own
        x = getattr(problem, name)
        setattr(problem, name, torch.cat([x, torch.full_like(x, NAN)], 2)[..., : x.shape[2]])
    problem.verify(problem.forward(out=out), *problem.backward(dq=dq, dk=dk, dv=dv))
    assert (buffers[..., 56:] == 7).all() and (buffers[1:3, ..., 40:] == 7).all()


def test_overlapping_outputs_are_refused(site):
    problem = Problem(site, [100, 31], mask="intervals")
    buffer = problem.q.new_empty(132, 2, 64)
    with pytest.raises(ValueError, match="out must not overlap v"):
        problem.forward(out=problem.v)
    with pytest.raises(ValueError, match="out must not overlap itself"):
        problem.forward(out=buffer[:1].expand(131, 2, 64))
    with pytest.raises(ValueError, match="dq must not overlap dout"):
        problem.backward(dq=problem.dout)
    with pytest.raises(ValueError, match="dv must not overlap dk"):
        problem.backward(dk=buffer[1:], dv=buffer[:-1])

    integers = buffer.view(torch.int32).flatten()
    with pytest.raises(ValueError, match="out must not overlap mask.bounds"):
        problem.forward(out=buffer[:-1], mask=ka.Intervals(integers[:262].view(131, 1, 2)))
    pages = problem.pages(32)
    with pytest.raises(ValueError, match="out must not overlap page_ids"):
        problem.paged(pages, out=buffer[:-1], page_ids=integers[:5])
    with pytest.raises(ValueError, match="out must not overlap kv_cache"):
        problem.paged(pages, out=pages["kv_cache"].flatten(0, 2)[:131])
    problem.cu_k = integers[:3]
    with pytest.raises(ValueError, match="dq must not overlap cu_seqlens_k"):
        problem.backward(dq=buffer[:-1])
