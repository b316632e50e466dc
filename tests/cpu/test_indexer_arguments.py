"""What the indexer's functions refuse, and what they hand to the kernel."""

import inspect

import numpy
import pytest
import torch

import keen_attn as ka
from indexer_problems import E4M3, Problem
from keen_attn.ops import indexer_dispatch
from keen_attn.runtime.devices import Device
from sites import CPU


def ints(*shape, **keywords):
    return torch.zeros(shape, dtype=torch.int32, **keywords)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
        ({"q": torch.zeros(5, 8)}, ValueError, r"q must have shape \[Q, Hi, D\], got \[5, 8\]"),
        (
            {"q": torch.zeros(5, 2, 8).to(torch.float8_e5m2)},
            TypeError,
            "q must have dtype .*e4m3fn, got .*e5m2",
        ),
        ({"q": torch.zeros(5, 0, 8).to(E4M3)}, ValueError, "q must have at least one head"),
        ({"k": torch.zeros(9, 8)}, TypeError, "k must have dtype torch.float8_e4m3fn, got torch.float32"),
        ({"k": torch.zeros(9, 1, 8).to(E4M3)}, ValueError, r"k must have shape \[K, D\]"),
        ({"k": torch.zeros(9, 4).to(E4M3)}, ValueError, "k must have q's head size 8, got 4"),
        ({"k": torch.zeros(8).to(E4M3).expand(2**31, 8), "k_scale": None}, ValueError, "k must have at most"),
        (
            {"weights": torch.zeros(5, 3)},
            ValueError,
            r"weights must have shape \[Q, Hi\] = \[5, 2\], got \[5, 3\]",
        ),
        ({"weights": ints(5, 2)}, TypeError, "weights must have dtype"),
        ({"starts": 0}, TypeError, "starts must be a tensor, got int"),
        ({"starts": torch.zeros(5)}, TypeError, "starts must have dtype torch.int32 or torch.int64"),
        ({"ends": ints(4)}, ValueError, r"ends must have shape \[Q\] = \[5\], got \[4\]"),
        ({"ends": ints(5, device="meta")}, ValueError, "ends must be on cpu"),
        ({"topk": 0}, ValueError, "topk must be at least 1, got 0"),
        ({"topk": 3.0}, TypeError, "topk must be an int, got float"),
        ({"topk": True}, TypeError, "topk must be an int, got bool"),
        ({"k_scale": torch.ones(8)}, ValueError, r"k_scale must have shape \[K\] = \[9\], got \[8\]"),
        ({"k_scale": 1.0}, TypeError, "k_scale must be a tensor, got float"),
        ({"q": torch.zeros(5, 2, 8), "k": torch.zeros(9, 8)}, ValueError, "k_scale needs q and k of dtype"),
        ({"out": ints(5, 4)}, ValueError, r"out must have shape \[Q, topk\] = \[5, 3\], got \[5, 4\]"),
        ({"out": ints(5, 3).long()}, TypeError, "out must have dtype torch.int32, got torch.int64"),
        ({"stream": 0}, TypeError, "stream must be a torch.cuda.Stream"),
        ({"stream": torch.Stream(device="cpu")}, ValueError, "stream needs inputs on a CUDA device"),
        ({"backend": "triton"}, ValueError, "backend must be 'auto', 'cute' or 'torch'"),
        ({"backend": "cute", "topk": 4097}, ka.UnsupportedError, "inputs are on cpu.*4097"),
    ],
)
def test_bad_input_to_dsa_topk(change, error, message):
    with pytest.raises(error, match=message):
        Problem(CPU, 5, 9, 3, heads=2, dim=8, dtype="e4m3").select(**change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens": [0, 4]}, TypeError, "cu_seqlens must be a tensor, got list"),
        ({"cu_seqlens": torch.zeros(2)}, TypeError, "cu_seqlens must have dtype"),
        ({"cu_seqlens": ints(1, 2)}, ValueError, r"cu_seqlens must have shape \[B \+ 1\]"),
        ({"cu_seqlens": ints(0)}, ValueError, "cu_seqlens must have .* at least one"),
        ({"num_queries": -1}, ValueError, "num_queries must be at least 0, got -1"),
        ({"num_queries": torch.tensor(4)}, TypeError, "num_queries must be an int, got Tensor"),
        ({"offset": -1}, ValueError, "offset must be at least 0, got -1"),
        ({"offset": 2**31 - 4}, ValueError, r"offset \+ num_queries must fit in int32"),
    ],
)
def test_bad_input_to_causal_ranges(change, error, message):
    with pytest.raises(error, match=message):
        ka.causal_ranges(**{"cu_seqlens": torch.tensor([0, 4]), "num_queries": 4} | change)


def test_numpy_integers():
    problem = Problem(CPU, 5, 9, 3)
    starts, ends = ka.causal_ranges(torch.tensor([0, 9]), numpy.int64(5), offset=numpy.int32(4))
    problem.check(starts=starts, ends=ends, topk=numpy.int64(3))


@pytest.fixture
def launches(monkeypatch):
    """Send calls to the kernel's side, and record them there."""
    calls, signature = [], inspect.signature(indexer_dispatch.kernels.select)
    monkeypatch.setattr(indexer_dispatch, "choose", lambda *arguments: Device("sm_90a", 132, "sm_90a"))
    monkeypatch.setattr(
        indexer_dispatch.kernels, "select", lambda *x: calls.append(signature.bind(*x).arguments)
    )
    return calls


def test_the_kernel_gets_the_callers_own_tensors(launches):
    problem = Problem(CPU, 5, 9, 3, dtype="e4m3")
    out = problem.select()
    assert all(launches[0][name] is x for name, x in (problem.tensors | {"out": out}).items())


def test_the_kernel_gets_no_fp64_weights_and_only_fp32_scales(launches):
    problem = Problem(CPU, 5, 9, 3, dtype="e4m3")
    problem.select(weights=problem.weights.double(), k_scale=problem.k_scale.bfloat16())
    assert launches[0]["weights"].dtype == launches[0]["k_scale"].dtype == torch.float32
