"""What `ka.scaled_dot_product_attention` refuses, and what it hands to PyTorch."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import keen_attn as ka
from keen_attn.ops import sdpa

BIAS = torch.arange(35.0).view(5, 7).sin()


def arguments(**changes):
    generator = torch.Generator().manual_seed(0)
    shapes = {"query": (2, 4, 5, 8), "key": (2, 4, 7, 8), "value": (2, 4, 7, 3)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()} | changes


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor, got list"),
        ({"query": torch.ones(8)}, ValueError, r"query must have at least 2 dimensions, got shape \[8\]"),
        ({"key": torch.ones(7, 8).half()}, TypeError, "key must have query's dtype torch.float32, got"),
        ({"key": torch.ones(7, 8, device="meta")}, ValueError, "key must be on cpu with query, got meta"),
        ({"key": torch.ones(7, 9)}, ValueError, "key must have query's head size 8, got 9"),
        ({"key": torch.ones(2, 7, 8)}, ValueError, "grouped heads need enable_gqa=True"),
        ({"key": torch.ones(3, 7, 8), "enable_gqa": True}, ValueError, "heads that divides query's 4, got 3"),
        ({"value": torch.ones(6, 3)}, ValueError, "value must have a row for each of the 7 keys, got 6"),
        ({"value": torch.ones(3, 4, 7, 3)}, ValueError, r"value must .* broadcast with \[2, 4\]"),
        ({"attn_mask": [True]}, TypeError, "attn_mask must be a tensor or None, got list"),
        ({"attn_mask": BIAS.int()}, TypeError, "attn_mask must have a bool or floating dtype"),
        (
            {"attn_mask": BIAS.T > 0},
            ValueError,
            r"attn_mask must broadcast to .* \[2, 4, 5, 7\], got \[7, 5\]",
        ),
        ({"attn_mask": BIAS.T}, ValueError, "attn_mask must broadcast"),
        ({"attn_mask": BIAS[None, None, None] > 0}, ValueError, "attn_mask must broadcast"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, got 1.5"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a number"),
        ({"is_causal": 1}, TypeError, "is_causal must be a bool"),
        ({"enable_gqa": 1}, TypeError, "enable_gqa must be a bool"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
    ],
)
def test_errors_are_of_pytorchs_class_and_of_ours(changes, error, message):
    with pytest.raises((RuntimeError, TypeError)) as theirs, sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(**arguments(**changes))
    with pytest.raises(error, match=message) as ours:
        ka.scaled_dot_product_attention(**arguments(**changes))
    assert isinstance(ours.value, theirs.type)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": torch.ones(7, 8), "enable_gqa": True}, ValueError, "needs heads at dimension -3"),
        ({"query": torch.ones(5, 8).int()}, TypeError, "query must have dtype .* got torch.int32"),
        ({"precision": "low"}, ValueError, "precision must be"),
        ({"precision": "low", "dropout_p": 0.5}, ValueError, "precision must be"),
        ({"backend": "flash", "dropout_p": 0.5}, ValueError, "backend must be"),
    ],
)
def test_other_errors(changes, error, message):
    with pytest.raises(error, match=message):
        ka.scaled_dot_product_attention(**arguments(**changes))


def test_an_expanded_mask_reaches_the_operator_at_its_own_size(monkeypatch):
    monkeypatch.setattr(sdpa, "attention", lambda *_, bias, **__: bias)
    assert ka.scaled_dot_product_attention(**arguments(attn_mask=BIAS[0].expand(2, 4, 5, 7))).numel() == 7


def test_fp32_on_a_gpu_goes_to_pytorch_with_one_warning(monkeypatch):
    monkeypatch.setattr("keen_attn.errors._warned", set())
    monkeypatch.setattr(sdpa, "pytorch_attention", lambda *_, **__: "PyTorch")
    monkeypatch.setattr(sdpa, "attention", lambda *_, **__: "ours")
    with FakeTensorMode():
        single, half = (torch.empty(1, 1, 4, 8, device="cuda", dtype=x) for x in (torch.float32, torch.half))
    calls = [(single, "auto"), (single, "auto"), (single, "torch"), (half, "auto")]
    with pytest.warns(ka.FallbackWarning, match="float32") as caught:
        runners = [ka.scaled_dot_product_attention(x, x, x, backend=backend) for x, backend in calls]
    assert runners == ["PyTorch", "PyTorch", "ours", "ours"] and len(caught) == 1


def test_function_transforms_go_to_pytorch():
    def derivatives(function):
        def attend(x):
            return function(x, x, x)

        return torch.func.grad(lambda x: attend(x).sum())(BIAS), *torch.func.jvp(attend, (BIAS,), (BIAS,))

    got, want = derivatives(ka.scaled_dot_product_attention), derivatives(F.scaled_dot_product_attention)
    assert all(map(torch.equal, got, want))


def test_a_tangent_of_the_mask_alone_goes_to_pytorch():
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        call = arguments(attn_mask=forward_ad.make_dual(BIAS, BIAS))
        got, want = ka.scaled_dot_product_attention(**call), F.scaled_dot_product_attention(**call)
        assert torch.equal(forward_ad.unpack_dual(got).tangent, forward_ad.unpack_dual(want).tangent)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors_go_to_pytorch():
    x = torch.nested.nested_tensor([BIAS[None], BIAS[None, :3]])
    got, want = ka.scaled_dot_product_attention(x, x, x), F.scaled_dot_product_attention(x, x, x)
    assert all(map(torch.equal, got.unbind(), want.unbind()))
    for backend in ("torch", "cute"):
        with pytest.raises(ka.UnsupportedError, match=f"backend='{backend}' .*no nested tensors"):
            ka.scaled_dot_product_attention(x, x, x, backend=backend)


@pytest.mark.parametrize(
    "changes",
    [
        {"query": torch.ones(5, 0), "key": torch.ones(2, 4, 7, 0)},
        {"value": torch.ones(2, 4, 7, 0)},
        {"query": torch.ones(0, 5, 8), "key": torch.ones(0, 7, 8), "value": torch.ones(0, 7, 3)},
        {"key": torch.ones(2, 4, 0, 8), "value": torch.ones(2, 4, 0, 3), "is_causal": True},
        {"query": torch.ones(2, 4, 0, 8), "is_causal": True},
        {"scale": torch.tensor(0.5)},
    ],
    ids=["head size", "value size", "heads", "keys", "queries", "scale"],
)
def test_empty_operands_and_a_tensor_scale(changes):
    call = arguments(**changes)
    torch.testing.assert_close(
        ka.scaled_dot_product_attention(**call), F.scaled_dot_product_attention(**call)
    )


def test_an_override_of_the_functional_does_not_recurse(monkeypatch):
    """Even one that is in place before this module loads, as it may be since names load on first use."""
    call = arguments(query=torch.ones(5, 0), key=torch.ones(7, 0))  # which only PyTorch runs
    want = F.scaled_dot_product_attention(**call)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda **x: fresh.scaled_dot_product_attention(**x)
    )
    fresh = importlib.util.module_from_spec(sdpa.__spec__)
    sdpa.__spec__.loader.exec_module(fresh)
    assert torch.equal(F.scaled_dot_product_attention(**call), want)
