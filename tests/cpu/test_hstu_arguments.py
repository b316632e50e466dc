"""Bad arguments get an error that names them."""

import inspect

import pytest
import torch

import keen_attn as ka
from hstu_problems import Problem
from sites import CPU

FUNCTIONS = [
    ka.hstu_attention,
    ka.hstu_attention_forward,
    ka.hstu_attention_backward,
    ka.hstu_attention_paged,
]


def floats(*shape, **keywords):
    return torch.zeros(shape, **keywords)


def ints(*shape, **keywords):
    return torch.zeros(shape, dtype=torch.int32, **keywords)


def call(function, **changes):
    """Call `function` with arguments that are valid but for `changes`."""
    arguments = {
        "dout": floats(6, 4, 8),
        "q": floats(6, 4, 8),
        "kv_cache": floats(2, 2, 16, 2, 8),
        "cu_seqlens_q": torch.tensor([0, 2, 6]),
        "cu_seqlens_k": torch.tensor([0, 3, 8]),
        "page_ids": torch.tensor([1, 0]),
        "page_indptr": torch.tensor([0, 1, 2]),
        "scaling_seqlen": 10,
    }
    if function is not ka.hstu_attention_paged:
        arguments |= {"k": floats(8, 2, 8), "v": floats(8, 2, 8)}
    accepted = inspect.signature(function).parameters
    return function(**{name: x for name, x in arguments.items() if name in accepted} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
        ({"q": floats(6, 32)}, ValueError, r"q must have shape \[Tq, H, D\], got \[6, 32\]"),
        ({"q": ints(6, 4, 8)}, TypeError, "q must have dtype .* got torch.int32"),
        ({"q": floats(6, 0, 8)}, ValueError, "q must have at least one head"),
        ({"q": floats(6, 3, 8)}, ValueError, "heads that divides q's 3, got 2"),
        ({"q": floats(6, 4, 16)}, ValueError, "must have q's head size 16, got 8"),
        ({"q": floats(6, 4, 8).half()}, TypeError, "must have dtype torch.float16, got torch.float32"),
        ({"cu_seqlens_q": [0, 2, 6]}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": floats(3)}, TypeError, "cu_seqlens_q must have dtype torch.int32 or torch.int64"),
        ({"cu_seqlens_q": ints(0)}, ValueError, "cu_seqlens_q must have .* at least one"),
        ({"cu_seqlens_q": ints(3, device="meta")}, ValueError, "cu_seqlens_q must be on cpu"),
        ({"cu_seqlens_k": ints(4)}, ValueError, r"cu_seqlens_k must have B \+ 1 = 3 offsets .* got 4"),
        ({"scaling_seqlen": 0}, ValueError, "scaling_seqlen must be above 0, got 0"),
        ({"scaling_seqlen": None}, TypeError, "scaling_seqlen must be a number, got NoneType"),
        ({"scaling_seqlen": torch.tensor(5)}, TypeError, "scaling_seqlen must be a number, got Tensor"),
        ({"scaling_seqlen": float("inf")}, ValueError, "scaling_seqlen must be finite"),
        ({"alpha": float("nan")}, ValueError, "alpha must be finite, got nan"),
        ({"alpha": True}, TypeError, "alpha must be a number, got bool"),
        ({"causal": "yes"}, TypeError, "causal must be a bool, got str"),
        ({"deterministic": None}, TypeError, "deterministic must be a bool"),
        ({"backend": "triton"}, ValueError, "backend must be .* got 'triton'"),
        ({"window": 5}, TypeError, "window must be a pair"),
        ({"window": (1, 2, 3)}, ValueError, "window must be a pair"),
        ({"window": (1.5, 0)}, TypeError, r"window\[0\] must be an int, got float"),
        ({"window": (0, -2)}, ValueError, r"window\[1\] must be at least -1, got -2"),
        ({"mask": floats(6, 8).bool()}, TypeError, "mask must be Intervals, Targets or None, got Tensor"),
        ({"mask": ka.Intervals(floats(6, 1, 2))}, TypeError, "mask.bounds must have dtype"),
        ({"mask": ka.Intervals(ints(6, 2))}, ValueError, r"mask.bounds must have shape \[Tq, n, 2\]"),
        ({"mask": ka.Intervals(ints(5, 1, 2))}, ValueError, r"Tq = 6, got \[5, 1, 2\]"),
        ({"mask": ka.Intervals(ints(6, 1, 3))}, ValueError, r"got \[6, 1, 3\]"),
        ({"mask": ka.Targets(1), "causal": True}, ValueError, "own causality"),
        ({"mask": ka.Targets(1), "window": (3, 0)}, ValueError, "own causality"),
        ({"mask": ka.Targets(-1)}, ValueError, "mask.num_targets must be at least 0, got -1"),
        ({"mask": ka.Targets([1, 1])}, TypeError, "mask.num_targets must be an int, got list"),
        (
            {"mask": ka.Targets(1, ints(3))},
            ValueError,
            "mask.num_contexts must have a count for each of the 2",
        ),
        ({"mask": ka.Targets(2, 2)}, ValueError, r"got 2 \+ 2 for the 3 keys of sequence 0"),
        ({"mask": ka.Targets(group_size=0)}, ValueError, "mask.group_size must be at least 1"),
        ({"mask": ka.Targets(group_size=2, max_attn_len=4)}, ValueError, "need group_size=1, got 2"),
    ],
)
def test_arguments_of_every_function(changes, error, message):
    for function in FUNCTIONS:
        with pytest.raises(error, match=message):
            call(function, **changes)


BESIDE = {"k": floats(6, 2, 8), "v": floats(6, 2, 8), "mask": ka.Targets(1)}


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        ("forward", {"v": floats(7, 2, 8)}, ValueError, "v must have shape .* Tk = 8"),
        ("forward", {"v": floats(8, 4, 8)}, ValueError, "v must have shape .* Hk = 2"),
        ("forward", {"v": floats(8, 2, 8, device="meta")}, ValueError, "v must be on cpu"),
        ("forward", {"cu_seqlens_k": torch.tensor([0, 3, 9])}, ValueError, "within the 8 rows of k, got 9"),
        ("forward", {"out": floats(6, 4, 9)}, ValueError, r"out must have shape .* = \[6, 4, 8\]"),
        ("forward", {"out": floats(6, 4, 8).double()}, TypeError, "out must have dtype torch.float32"),
        ("forward", {"stream": 0}, TypeError, "stream must be a torch.cuda.Stream or None, got int"),
        ("backward", {"stream": torch.Stream("cpu")}, ValueError, "stream needs inputs on a CUDA device"),
        ("backward", {"dout": floats(5, 4, 8)}, ValueError, "dout must have shape"),
        ("backward", {"dk": floats(8, 4, 8)}, ValueError, r"dk must have shape \[Tk, Hk, D\] = \[8, 2, 8\]"),
        ("paged", {"kv_cache": floats(2, 2, 24, 2, 8)}, ValueError, "page_size of 16, 32, 64, 128 or 256"),
        ("paged", {"kv_cache": floats(2, 3, 16, 2, 8)}, ValueError, r"kv_cache must have shape \[pages, 2,"),
        ("paged", {"page_ids": ints(2, 1)}, ValueError, "page_ids must have shape"),
        ("paged", {"page_indptr": ints(2)}, ValueError, r"page_indptr must have B \+ 1 = 3"),
        ("paged", BESIDE | {"v": None}, TypeError, "v must be a tensor, got NoneType"),
        ("paged", BESIDE | {"k": floats(8, 2, 8)}, ValueError, r"k must have shape \[Tq, Hk, D\]"),
        ("paged", BESIDE | {"mask": None}, ValueError, "mask must be Targets"),
        ("paged", BESIDE | {"mask": ka.Targets(3)}, ValueError, "got 3 for the 2 rows of sequence 0"),
    ],
)
def test_arguments_of_one_function(function, changes, error, message):
    with pytest.raises(error, match=message):
        call(getattr(ka, f"hstu_attention_{function}"), **changes)


def test_numpy_scalars_are_numbers():
    numpy = pytest.importorskip("numpy")
    problem = Problem(CPU, [40], mask={"window": (7, 2)}, alpha=0.25)
    window = numpy.int64(7), numpy.int32(2)
    problem.verify(problem.forward(window=window, alpha=numpy.float32(0.25), scaling_seqlen=numpy.int64(100)))
