"""A repeated HSTU forward skips its validation. A recorder stands in for the kernel."""

import gc
import weakref

import pytest
import torch

import keen_attn as ka
from keen_attn.kernels.launch import hstu as kernels
from keen_attn.kernels.specs.attention import Numbers
from keen_attn.ops import hstu, hstu_dispatch, repeats
from keen_attn.runtime.devices import Device

functions = pytest.mark.parametrize("function", [ka.hstu_attention, ka.hstu_attention_forward])


@pytest.fixture
def launches(monkeypatch):
    """Each launch's addresses, factors and numbers, less those of its output and scratch."""
    found = []

    def kernel(q, k, v, out, alpha, scale, numbers):
        numbers = Numbers(*numbers)
        places = {name: getattr(numbers, name) - numbers.table for name in ("plan", "carry", "table")}
        numbers = numbers._replace(**places, sums=bool(numbers.sums))
        found.append(([x.data_ptr() for x in (q, k, v)], out.shape, alpha, scale, numbers))

    monkeypatch.setattr(hstu_dispatch, "choose", lambda *_: Device("sm_90a", 132, "sm_90a"))
    monkeypatch.setattr(kernels, "_kernel", lambda _, *facts: (kernels.make_spec(*facts), kernel))
    return found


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


def test_gradients_and_checks_take_the_long_way(launches, monkeypatch):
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
