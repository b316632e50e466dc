"""`ka.override_sdpa` on the torch backend: the shared behaviour, the switch itself, and fallbacks."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import keen_attn as ka
from behaviour.override import *  # noqa: F403
from behaviour.override import STOCK, layer
from keen_attn.integrations import sdpa
from override_tools import needs_torchscript, no_override_outlives_a_test, passes  # noqa: F401
from sites import CPU
from softmax_problems import Padded


@pytest.fixture
def site():
    return CPU


def test_an_exception_ends_the_block():
    with pytest.raises(ZeroDivisionError), ka.override_sdpa():
        raise ZeroDivisionError
    assert F.scaled_dot_product_attention is STOCK


def test_overrides_nest_and_end_in_any_order():
    theirs = F.scaled_dot_product_attention = lambda *arguments: None
    q = torch.randn(1, 2, 5, 8)
    first, strict = ka.override_sdpa(), ka.override_sdpa(backend="cute")
    with ka.override_sdpa(backend="torch"):
        assert layer(q, q, q).shape == q.shape
    first.restore()
    with pytest.raises(ka.UnsupportedError, match="inputs are on cpu"):
        layer(q, q, q)
    strict.restore()
    strict.restore()
    assert F.scaled_dot_product_attention is theirs
    with first:
        assert layer(q, q, q).shape == q.shape
    assert F.scaled_dot_product_attention is theirs


@pytest.mark.parametrize("keyword", ["precision", "backend"])
def test_a_bad_option_switches_nothing(keyword):
    with pytest.raises(ValueError, match=f"{keyword} must be"):
        ka.override_sdpa(**{keyword: "best"})
    assert F.scaled_dot_product_attention is STOCK


@pytest.mark.parametrize("keywords", [{"dropout_p": 0.5}, {"attn_mask": torch.eye(5)}], ids=["drop", "add"])
def test_dropout_and_float_masks_come_here(keywords, passes):  # noqa: F811
    q = torch.randn(1, 2, 5, 8)
    torch.manual_seed(0)
    want = ka.attention(q, q, q, bias=keywords.get("attn_mask"), dropout_p=keywords.get("dropout_p", 0.0))
    torch.manual_seed(0)
    with ka.override_sdpa():
        assert torch.equal(F.scaled_dot_product_attention(q, q, q, **keywords), want)
    assert passes == ["forward"] * 2


@pytest.mark.parametrize("replaced", [False, True])
def test_a_lower_right_bias_keeps_its_meaning_in_a_fallback(replaced, monkeypatch):
    monkeypatch.setattr("keen_attn.ops.sdpa._left_to_pytorch", lambda *_: ["fp32 on a GPU"])
    problem = Padded(CPU, 2, 4, 8, dtype=torch.float32)
    if replaced:
        F.scaled_dot_product_attention = ka.scaled_dot_product_attention
    operands = problem.q, problem.k, problem.v
    problem.verify(ka.scaled_dot_product_attention(*operands, causal_lower_right(4, 8)))


def test_a_lower_right_bias_compiles(fresh_compiler):
    problem = Padded(CPU, 2, 4, 8)
    with ka.override_sdpa():
        call = torch.compile(
            lambda *x: F.scaled_dot_product_attention(*x), fullgraph=True, backend="aot_eager"
        )
        problem.verify(call(problem.q, problem.k, problem.v, causal_lower_right(4, 8)))


def test_a_causal_bias_must_fit_the_call():
    q, k = torch.ones(1, 2, 4, 8), torch.ones(1, 2, 8, 8)
    with pytest.raises(
        ValueError, match=r"must be causal_lower_right\(4, 8\) .* got causal_lower_right\(4, 9\)"
    ):
        ka.scaled_dot_product_attention(q, k, k, causal_lower_right(4, 9))
    with pytest.raises(ValueError, match="attn_mask must be None when is_causal=True"):
        ka.scaled_dot_product_attention(q, k, k, causal_lower_right(4, 8), is_causal=True)


def test_pytorchs_own_modules_come_here(passes):  # noqa: F811
    module, x = torch.nn.MultiheadAttention(16, 2), torch.randn(9, 3, 16)
    want = module(x, x, x, need_weights=False)[0]
    with ka.override_sdpa():
        torch.testing.assert_close(module(x, x, x, need_weights=False)[0], want)
    assert passes == ["forward"]


def pretend_gpu(monkeypatch, target, missing=None):
    monkeypatch.setattr(sdpa, "_gpu", torch.compiler.assume_constant_result(lambda device: (target, missing)))
    monkeypatch.setattr("keen_attn.errors._warned", set())


@pytest.mark.parametrize(
    ("target", "missing", "size", "reason"),
    [("sm_70", None, 64, "sm_70"), ("sm_90a", "run pip", 64, "run pip"), ("sm_90a", None, 520, "520")],
)
def test_a_gpu_call_without_a_kernel_stays_with_pytorch(
    target, missing, size, reason, passes, monkeypatch, fresh_compiler  # noqa: F811
):  # fmt: skip
    pretend_gpu(monkeypatch, target, missing)
    q = torch.randn(1, 2, 5, size, dtype=torch.bfloat16)
    want = layer(q, q, q)
    with ka.override_sdpa():
        with pytest.warns(ka.FallbackWarning, match=reason):
            assert torch.equal(layer(q, q, q), want)
        assert torch.equal(torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(q, q, q), want)
    assert passes == []


def test_a_learned_mask_that_must_repeat_stays_with_pytorch(passes, monkeypatch):  # noqa: F811
    pretend_gpu(monkeypatch, "sm_90a")
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    q, mask = torch.randn(1, 2, 5, 8, dtype=torch.bfloat16), torch.randn(5, 5, requires_grad=True)
    with ka.override_sdpa():
        with pytest.warns(ka.FallbackWarning, match="in varying order"):
            assert torch.equal(F.scaled_dot_product_attention(q, q, q, mask), STOCK(q, q, q, mask))
        assert passes == []
        F.scaled_dot_product_attention(q, q, q, mask.detach())
    assert passes == ["forward"]


def test_a_kernel_is_judged_by_the_autocast_dtype(passes, monkeypatch, fresh_compiler):  # noqa: F811
    pretend_gpu(monkeypatch, "sm_90a")
    q = torch.randn(1, 2, 5, 8)
    with ka.override_sdpa(), torch.autocast("cpu", torch.bfloat16):
        layer(q, q, q)
        torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(q, q, q)
    assert passes == ["forward"] * 2


def test_the_default_backend_compiles_whole(passes, fresh_compiler):  # noqa: F811
    problem = Padded(CPU, 2, 20)
    with ka.override_sdpa():
        problem.verify(torch.compile(layer, fullgraph=True, backend="eager")(problem.q, problem.k, problem.v))
    assert passes == ["forward"]


def test_symbolic_trace_records_pytorchs_function():
    with ka.override_sdpa():
        graph = torch.fx.symbolic_trace(lambda q, k, v: layer(q, k, v))
    assert [node.target for node in graph.graph.nodes if node.op == "call_function"] == [STOCK]
    q = torch.randn(1, 2, 5, 8)
    assert torch.equal(graph(q, q, q), layer(q, q, q))


@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
@needs_torchscript
def test_torchscript_compiles_pytorchs_function():
    module, x = torch.nn.MultiheadAttention(16, 2), torch.randn(5, 1, 16)
    with ka.override_sdpa():
        scripted = torch.jit.script(module)
    torch.testing.assert_close(*(each(x, x, x, need_weights=False)[0] for each in (scripted, module)))


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = F.scaled_dot_product_attention

    def forward(self, q):
        return self.attend(q, q, q, is_causal=True, scale=0.5)


@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
@needs_torchscript
def test_a_module_that_holds_the_function_is_saved_copied_and_scripted(passes):  # noqa: F811
    q = torch.randn(1, 2, 5, 8)
    with ka.override_sdpa():
        module = Holder()
        saved, scripted = pickle.dumps(module), torch.jit.script(module)
        assert pickle.loads(saved).attend is module.attend
    assert pickle.loads(saved).attend is STOCK and b"keen_attn" not in saved
    assert torch.equal(scripted(q), Holder()(q)) and passes == []
    torch.testing.assert_close(copy.deepcopy(module)(q), Holder()(q))
    assert passes == ["forward"]


def test_a_class_may_hold_the_function():
    q = torch.randn(1, 2, 5, 8)
    with ka.override_sdpa():
        holder = type("Holder", (), {"attend": F.scaled_dot_product_attention})()
    torch.testing.assert_close(holder.attend(q, q, q), STOCK(q, q, q))


@pytest.mark.parametrize("name", ["dropout_p", "scale"])
@pytest.mark.parametrize("number", [False, True, np.False_, *map(torch.tensor, (0.0, 1, False))], ids=repr)
def test_takes_what_pytorch_takes_for_a_float(name, number):
    q, keywords = torch.randn(1, 2, 5, 8), {name: number}
    with ka.override_sdpa():
        for function in (F.scaled_dot_product_attention, ka.scaled_dot_product_attention):
            torch.testing.assert_close(function(q, q, q, **keywords), STOCK(q, q, q, **keywords))
