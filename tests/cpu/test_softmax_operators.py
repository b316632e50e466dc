"""The softmax attention operators, what tracers see of them, and what they hand to a backend."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import keen_attn as ka
from behaviour.hstu_layouts import every_other, odd_row_stride, reversed_axes
from keen_attn.masks import FlatMask
from keen_attn.ops import softmax_dispatch
from keen_attn.ops.flat_mask import split_mask
from sites import CPU
from softmax_problems import Packed, Padded

SMALL = {"heads": (4, 2), "dims": (6, 3), "dtype": torch.float32}


@pytest.mark.parametrize("padded", [False, True])
def test_operators_pass_pytorchs_own_checks(padded):
    if padded:
        problem = Padded(CPU, 2, 5, 7, **SMALL)
        problem.q, metadata = reversed_axes(problem.q), (None, None, problem.coins(5, 7))
    else:
        problem = Packed(CPU, [5, 9], [7, 20], **SMALL)
        metadata = problem.cu_q, problem.cu_k, None
    call = *metadata, *split_mask(FlatMask(right=0)), None, False, "auto"
    operands, operators = (problem.q, problem.k, problem.v), torch.ops.keen_attn
    saved = operators.softmax_forward_v4(*operands, *call, True)
    torch.library.opcheck(operators.softmax_backward_v4, (problem.dout, *operands, *saved, *call))
    torch.library.opcheck(
        operators.softmax_forward_v4, (*(x.requires_grad_() for x in operands), *call, True)
    )
    assert operators.softmax_forward_v4(*operands, *call, False)[1].numel() == 0


@pytest.mark.parametrize("sizes", [(2, 4, 5, 6), (1, 4, 1, 6), (2, 1, 5, 1)], ids=str)
@pytest.mark.parametrize(
    "layout", [reversed_axes, every_other, odd_row_stride, lambda x: x[:1].expand_as(x), torch.clone]
)
def test_fake_results_have_the_real_strides(layout, sizes):
    def results(*leaves):
        out = ka.attention(*leaves)
        return [(x.shape, x.stride()) for x in (out, *torch.autograd.grad(out.sum(), leaves))]

    leaves = [layout(torch.ones(*sizes[:3], width)).requires_grad_() for width in (sizes[3], sizes[3], 3)]
    real = results(*leaves)
    with FakeTensorMode() as mode:
        assert results(*map(mode.from_tensor, leaves)) == real


def test_meta_tensors():
    q, k, v = (torch.empty(x, device="meta", requires_grad=True) for x in [(9, 4, 8), (11, 2, 8), (11, 2, 6)])
    out = ka.attention_packed(q, k, v, torch.empty(3, dtype=torch.int32, device="meta"))
    grads = torch.autograd.grad(out.sum(), (q, k, v))
    assert [x.shape for x in (out, *grads)] == [(9, 4, 6), q.shape, k.shape, v.shape]


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_without_gradients_can_train(strict, handed):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return ka.attention(q, k, v, causal=True)

    first, second = Padded(CPU, 2, 20, 30), Padded(CPU, 3, 70, 9)
    shapes = [dict.fromkeys((0, 2), torch.export.Dim.DYNAMIC)] * 3
    program = torch.export.export(Layer(), (first.q, first.k, first.v), dynamic_shapes=shapes, strict=strict)
    second.verify(*second.autograd(lambda q, k, v, **_: program.module()(q, k, v)))
    assert handed[-1]["stats"] is handed[-2]["stats"] is not None


def test_forward_mode_differentiation_is_refused():
    problem = Padded(CPU, 1, 20)
    with pytest.raises(ka.UnsupportedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda k: problem.call(problem.q, k, problem.v), (problem.k,), (problem.k,))
    with torch.autograd.forward_ad.dual_level():
        problem.verify(problem.forward())


@pytest.fixture
def handed(monkeypatch):
    """The arguments of each call that reaches the torch backend. The kernels get the same."""
    calls = []

    def recording(function):
        def run(tensors, options):
            calls.append(tensors | options._asdict() | {"options": options})
            function(tensors, options)

        return run

    for name in ("forward", "backward"):
        monkeypatch.setattr(softmax_dispatch.eager, name, recording(getattr(softmax_dispatch.eager, name)))
    return calls


@pytest.mark.parametrize(("dtype", "wide"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)])
def test_a_backend_gets_padded_operands_and_expanded_masks(handed, dtype, wide):
    problem = Padded(CPU, 3, 5, 7, heads=(4, 2), dtype=dtype)
    mask = problem.coins(3, 1, 1, 7)
    results = dict(zip(("out", "dq", "dk", "dv"), problem.autograd(mask=mask), strict=True))
    for call in handed:
        for name in call.keys() & {"dout", "q", "k", "v", *results}:
            assert call[name].is_set_to((vars(problem) | results)[name])
        assert call["cu_seqlens_q"] is None and call["cu_seqlens_k"] is None
        assert call["mask"] == FlatMask(right=0) and call["options"].scale_for(64) == 1 / 8
        assert call["allowed"].is_set_to(mask.expand(3, 4, 5, 7))
        assert (call["stats"].shape, call["stats"].dtype) == ((3, 5, 4, 2), wide)
        assert call["stats"].is_contiguous() and call["stats"] is handed[0]["stats"]

    bounds = torch.zeros(1, 5, 2, 2, dtype=torch.int32)
    problem.forward(mask=ka.Intervals(bounds))
    assert handed[2]["mask"].bounds.is_set_to(bounds.expand(3, 5, 2, 2))
    assert "stats" not in handed[2] and handed[2]["allowed"] is None


def test_a_backend_gets_packed_operands_themselves(handed):
    problem = Packed(CPU, [5, 9], [7, 20])
    problem.autograd()
    for call in handed:
        assert all(call[name].is_set_to(getattr(problem, name)) for name in "qkv")
        assert call["cu_seqlens_q"].is_set_to(problem.cu_q) and call["cu_seqlens_k"].is_set_to(problem.cu_k)
    assert [call["stats"].shape for call in handed] == [(14, 2, 2)] * 2


def test_highest_precision_or_either_determinism_asks_for_the_centered_backward(handed):
    problem = Padded(CPU, 1, 5)
    for options in ({}, {"precision": "highest"}, {"deterministic": True}):
        problem.autograd(**options)
    torch.use_deterministic_algorithms(True)
    try:
        problem.verify(*problem.autograd())
    finally:
        torch.use_deterministic_algorithms(False)
    assert [call["centered"] for call in handed[1::2]] == [False, True, True, True]


def test_a_compiled_forward_without_gradients_keeps_no_statistics(handed, fresh_compiler):
    problem = Padded(CPU, 1, 5)
    problem.verify(problem.forward(function=torch.compile(ka.attention, fullgraph=True, backend="aot_eager")))
    assert ["stats" in call for call in handed] == [False]
