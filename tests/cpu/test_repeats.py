"""A repeated call skips its validation and most of its launcher. A recorder stands in for the kernels."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import keen_attn as ka
from keen_attn.kernels.launch import attention
from keen_attn.kernels.specs.attention import Addresses
from keen_attn.ops import backends, hstu, registrar, repeats, sdpa
from keen_attn.runtime.devices import Device
from operator_calls import CALLS, DIFFERENTIABLE, first_of, leaves_of
from sites import CPU

functions = pytest.mark.parametrize("function", [ka.hstu_attention, ka.hstu_attention_forward])


@pytest.fixture
def launches(monkeypatch):
    """Each launch's arguments, less the addresses of its outputs and scratch."""
    found = []

    def load(spec, device):
        def kernel(*arguments):
            *tensors, factors, numbers, addresses = arguments
            named = dict(zip(spec.operands, tensors, strict=True))
            layouts = [x if x is None else (x.shape, x.stride(), x.dtype) for x in tensors]
            inputs = [named[name].data_ptr() for name in spec.inputs if name != "out"]
            count = len(Addresses._fields)  # those of a call's `Scoring` follow
            fixed = Addresses(*addresses[:count])._replace(scratch=0, stats=0)
            found.append((inputs, spec, layouts, factors, numbers, fixed, addresses[count:]))

        return kernel

    monkeypatch.setattr(backends, "_find", lambda *_: Device("sm_90a", 132, "sm_90a"))
    monkeypatch.setattr(attention, "load", load)
    return found


def moved(call, factor=0.5):
    """Its arguments, with tensors of the same layouts at other addresses and other floats in them."""

    def move(x):
        other = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
        return other.copy_(x.float() * factor if x.is_floating_point() else x)

    return pytree.tree_map_only(torch.Tensor, move, call.keywords)


@pytest.mark.parametrize("name", CALLS)
def test_every_operator_repeats_on_the_new_tensors(name, monkeypatch):
    call = CALLS[name](CPU)
    call(**moved(call))
    with monkeypatch.context() as patch:
        patch.delattr(registrar.Call, "__init__")
        repeated = pytree.tree_leaves(call(**moved(call, 2)))
    repeats.forget()
    expected = pytree.tree_leaves(call(**moved(call, 2)))
    for got, want in zip(repeated, expected, strict=True):
        assert torch.equal(got, want) and got.stride() == want.stride()


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_backward_repeats_on_the_new_tensors(name, monkeypatch):
    call = DIFFERENTIABLE[name](CPU)

    def gradients(factor):
        leaves = {name: (x.detach() * factor).requires_grad_() for name, x in leaves_of(call).items()}
        out = first_of(call(**leaves))
        return torch.autograd.grad(out, list(leaves.values()), out.detach())

    gradients(0.5)
    with monkeypatch.context() as patch:
        patch.delattr(registrar.Call, "__init__")
        repeated = gradients(2)
    repeats.forget()
    assert all(torch.equal(*pair) for pair in zip(repeated, gradients(2), strict=True))


@pytest.mark.parametrize("name", [name for name in CALLS if "hstu" in name or "attention" in name])
def test_every_kernel_is_launched_as_on_a_first_call(launches, name):
    call = CALLS[name](CPU)
    first, second = moved(call), moved(call)
    call(**first), call(**second)
    repeats.forget()
    call(**second)
    assert launches[0] != launches[1] == launches[2]


@pytest.mark.parametrize("change", ["dout", "saved"])
def test_a_repeated_forward_may_have_a_backward_with_other_layouts(launches, change):
    q, k, v, dout = torch.zeros(4, 1, 2, 5, 64, dtype=torch.bfloat16)
    leaves = [x.requires_grad_() for x in (q, k, v)]

    def relaid(x, kind):
        return torch.zeros(1, 2, 5, 128, dtype=x.dtype)[..., ::2] if kind == change and x.ndim == 4 else x

    def changed_step():
        def unpack(x):
            return relaid(x, "saved") if x.data_ptr() == k.data_ptr() else x

        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            torch.autograd.grad(ka.attention(*leaves), leaves, relaid(dout, "dout"))
        return launches[-1][2]

    torch.autograd.grad(ka.attention(*leaves), leaves, dout)
    repeated = changed_step()
    repeats.forget()
    assert repeated == changed_step() and all(layout is None or layout[1][-1] == 1 for layout in repeated)


@pytest.mark.parametrize("known_to_attention", [False, True])
def test_the_drop_in_repeats_without_its_own_validation(monkeypatch, known_to_attention):
    first, second = torch.randn(2, 3, 1, 2, 5, 8)
    if known_to_attention:
        ka.attention(
            *first, causal=True, window=None, mask=None, scale=None, precision="high", backend="auto"
        )
    ka.scaled_dot_product_attention(*first, is_causal=True)
    monkeypatch.delattr(sdpa, "check_operands")
    out = ka.scaled_dot_product_attention(*second, is_causal=True)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(*second, is_causal=True))


@pytest.mark.parametrize(
    ("shapes", "keywords"),
    [
        ([(1, 2, 3, 8), (1, 2, 5, 8)], lambda n: {"is_causal": True}),
        ([(1, 2, 5, 8), (1, 2, 3, 8)], lambda n: {"is_causal": True}),
        ([(2, 5, 8), (2, 5, 8)], lambda n: {}),
        ([(2, 2, 5, 8), (1, 2, 5, 8)], lambda n: {}),
        ([(1, 2, 5, 8)] * 2, lambda n: {"scale": torch.tensor(float(n))}),
        ([(1, 2, 5, 8)] * 2, lambda n: {"attn_mask": torch.arange(5)[None] <= n}),
        ([(1, 2, 5, 8)] * 2, lambda n: {"attn_mask": torch.arange(5.0)[None] * n}),
    ],
)
def test_the_drop_in_still_changes_its_arguments_on_a_repeat(shapes, keywords):
    for n in (1, 2, 3):
        qkv = [torch.randn(shape) for shape in (*shapes, shapes[1])]
        out = ka.scaled_dot_product_attention(*qkv, **keywords(n))
        torch.testing.assert_close(out, F.scaled_dot_product_attention(*qkv, **keywords(n)))


def test_operands_that_were_one_tensor_may_differ_later():
    q, k, v = torch.randn(3, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    ka.attention(q, q, q)
    torch.testing.assert_close(
        ka.attention(q, k, v), torch.nn.functional.scaled_dot_product_attention(q, k, v)
    )


def test_autocast_and_the_mode_of_gradients_are_seen():
    q = torch.zeros(1, 2, 5, 8, dtype=torch.bfloat16, requires_grad=True)
    for dtype in (torch.bfloat16, torch.float16) * 2:
        with torch.autocast("cpu", dtype):
            assert ka.attention(q, q, q).dtype == dtype
    for enabled in (False, True) * 2:
        with torch.set_grad_enabled(enabled):
            assert ka.attention(q, q, q).requires_grad == enabled


def test_a_repeat_still_refuses_an_output_that_overlaps():
    arguments, spare = draw(), draw()
    ka.hstu_attention_forward(**arguments, out=spare["k"])
    with pytest.raises(ValueError, match="out must not overlap k"):
        ka.hstu_attention_forward(**arguments, out=arguments["k"][:])


def draw(**changes):
    q, k, v = torch.zeros(3, 40, 2, 64, dtype=torch.bfloat16)
    offsets = {name: torch.tensor([0, 10, 40]) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    return {"q": q, "k": k, "v": v, **offsets, "scaling_seqlen": 1, "causal": True} | changes


@functions
@pytest.mark.parametrize("changes", [{}, {"cu_seqlens_k": None}, {"window": (3, None)}], ids=str)
def test_a_repeat_launches_as_a_first_call_would(launches, monkeypatch, function, changes):
    first, second = draw(**changes), draw(**changes)
    function(**first)
    with monkeypatch.context() as patch:
        patch.delattr(hstu, "check_qkv")
        function(**second)
    ka.hstu_attention_forward(**second, out=torch.empty_like(second["q"]))
    assert launches[0] != launches[1] == launches[2]


@functions
@pytest.mark.parametrize(
    "change",
    [
        {"alpha": 0.5},
        {"scaling_seqlen": 2},
        {"causal": False},
        {"window": (3, 0)},
        {"cu_seqlens_k": torch.tensor([0, 10, 40], dtype=torch.int32)},
        {"cu_seqlens_k": torch.tensor([0, 0, 10, 0, 40])[::2]},
        {"v": torch.zeros(40, 2, 32, dtype=torch.bfloat16)},
        {"mask": ka.Targets(2), "causal": False},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_difference_is_seen(launches, function, change):
    arguments = draw()
    function(**arguments)
    function(**arguments | change)
    repeats.forget()
    function(**arguments | change)
    assert launches[0] != launches[1] == launches[2]


def test_a_misaligned_input_is_still_copied(launches):
    ka.hstu_attention_forward(**draw())
    ka.hstu_attention_forward(**draw(k=torch.zeros(5121, dtype=torch.bfloat16)[1:].view(40, 2, 64)))
    assert launches[1][0][1] % 16 == 0


@functions
@pytest.mark.parametrize(
    "change",
    [{"causal": 1}, {"scaling_seqlen": True}, {"window": (3.0, 0)}, {"alpha": []}, {"k": None}],
    ids=str,
)
def test_an_equal_value_of_a_wrong_type_is_still_refused(launches, function, change):
    function(**draw(window=(3, 0)))
    with pytest.raises(TypeError, match=next(iter(change))):
        function(**draw(window=(3, 0)) | change)


def test_gradients_and_checks_are_not_skipped(launches, monkeypatch):
    ka.hstu_attention(**draw())
    assert ka.hstu_attention(**draw(v=draw()["v"].requires_grad_())).grad_fn is not None
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match="must not fall"):
        ka.hstu_attention(**draw(cu_seqlens_q=torch.tensor([0, 30, 20])))


def test_no_tensor_is_kept_alive(launches):
    arguments = draw()
    ka.hstu_attention(**arguments)
    references = [weakref.ref(x) for x in arguments.values() if torch.is_tensor(x)]
    del arguments
    gc.collect()
    assert [reference() for reference in references] == [None] * 5
