"""The operators for calls with a `Scoring`: what they give a backend, their repeats, and their work."""

from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

import keen_attn as ka
from hstu_problems import Problem
from keen_attn.eager import scored_softmax
from keen_attn.ops import block_mask, repeats, softmax, softmax_dispatch
from scored_problems import by_distance, check, everything, learn, normal, packed, padded, run
from sites import CPU
from softmax_problems import Packed
from watcher import Watcher


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_operands_keep_their_digits(dtype):
    problem = padded(CPU, dtype=dtype)
    check(problem, **everything(CPU, problem))
    check(problem, **everything(CPU, problem), return_lse=True)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.found += [(operator, args)] * (operator.namespace == "keen_attn")
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [Packed, Problem], ids=["softmax", "hstu"])
def test_the_operators_pass_pytorchs_own_checks(kind):
    problem = learn(kind(CPU, [5, 9], [7, 20], heads=(4, 2), dims=(6, 3), dtype=torch.float32))
    more = {"sink": normal(CPU, 4), "dropout_p": 0.5} if kind is Packed else {}
    with Calls() as calls:
        run(
            problem,
            bias=normal(CPU, 9, 20, learns=False),
            score_mod=by_distance,
            tables=[normal(CPU, 4, 32)],
            **more,
        )
    (forward, inputs), (backward, saved) = calls.found
    torch.library.opcheck(forward, inputs)
    torch.library.opcheck(backward, [x.detach() if torch.is_tensor(x) else x for x in saved])


@pytest.fixture
def backwards(monkeypatch):
    """The tensors and the options of each backward on the torch backend."""
    found, backward = [], scored_softmax.backward
    monkeypatch.setattr(scored_softmax, "backward", lambda *x: (found.append(x[:2]), backward(*x))[1])
    return found


@pytest.mark.parametrize("learns", [False, True])
def test_only_a_table_that_learns_has_a_gradient_and_needs_centering(backwards, learns):
    features = {"score_mod": by_distance, "tables": [normal(CPU, 4, 32, learns=learns)]}
    run(
        learn(padded(CPU)),
        bias=normal(CPU, 150, 203, learns=False),
        sink=normal(CPU, 4, learns=False),
        **features,
    )
    ((tensors, options),) = backwards
    assert tensors.keys() & {"dtable0", "dtable1", "dsink", "lse", "dlse"} == {"dsink", *["dtable1"] * learns}
    assert options.centered == learns


def test_a_backward_after_the_torch_backends_forward_takes_no_kernel(monkeypatch):
    """PyTorch's switch may go off between the passes, and that forward saved nothing that a kernel needs."""
    asked = []
    monkeypatch.setattr(softmax_dispatch, "choose", lambda *facts, variant: asked.append(facts[-1]))
    try:
        torch.use_deterministic_algorithms(True)
        out = padded(CPU).forward(bias=normal(CPU, 203))
    finally:
        torch.use_deterministic_algorithms(False)
    out.sum().backward()
    assert asked == [True, True]


def draw(seed, **features):
    tensors = {"bias": normal(CPU, 4, 150, 203, seed=seed), "sink": normal(CPU, 4, seed=seed)}
    return learn(padded(CPU, seed=seed)), {name: tensors.get(name, x) for name, x in features.items()}


@pytest.mark.parametrize(
    "features", [{"softcap": 2.0, "bias": ..., "sink": ...}, {"bias": ..., "return_lse": True}], ids=str
)
def test_a_repeat_skips_validation_and_reads_its_own_tensors(monkeypatch, features):
    (first, given), (second, others) = draw(1, **features), draw(2, **features)
    run(first, **given)
    with monkeypatch.context() as patch:
        patch.delattr(softmax, "compose")
        repeated = run(second, **others)
    repeats.forget()
    torch.testing.assert_close(repeated, run(second, **others), rtol=0, atol=0)


def test_a_repeat_skips_no_step_after_the_operator():
    """One tensor is both the bias and the sink, so the operator alone takes all the call's tensors."""
    q = torch.randn(1, 4, 4, 8)
    for both in torch.randn(2, 4):
        got = ka.attention(q, q, q, bias=both, sink=both, return_lse=True)[0]
        torch.testing.assert_close(got, ka.attention(q, q, q, bias=both, sink=both))


def test_a_block_mask_is_read_once_until_it_changes():
    q, mask = torch.zeros(1, 1, 9, 8), create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 9, 9, "cpu", 4)
    blocks, _ = block_mask.blocks_of(mask, q, q)
    assert blocks.tolist() == [[[[1, 0, 0], [2, 1, 0], [1, 1, 1]]]]
    assert block_mask.blocks_of(mask, q, q)[0] is blocks
    mask.kv_num_blocks = torch.zeros_like(mask.kv_num_blocks)
    assert block_mask.blocks_of(mask, q, q)[0].tolist() == [[[[0, 0, 0], [2, 0, 0], [0, 0, 0]]]]


def watched(monkeypatch, length, **features):
    """The work of both passes, which a mode would otherwise see as two operators."""
    watcher = Watcher()

    def watching(function, *arguments):
        with watcher:
            function(*arguments)

    for name in ("forward", "backward"):
        monkeypatch.setattr(scored_softmax, name, partial(watching, getattr(scored_softmax, name)))
    x = normal(CPU, 1, 1, length, 8)
    ka.attention(x, x, x, **features).sum().backward()
    monkeypatch.undo()
    return watcher


def test_hidden_blocks_cost_nothing(monkeypatch):
    def work(length):
        mask = create_block_mask(lambda b, h, i, j: i // 128 == j // 128, 1, 1, length, length, "cpu")
        return watched(monkeypatch, length, mask=mask)

    short, long = work(512), work(2048)
    assert long.elements < 4.2 * short.elements and long.largest <= 4 * short.largest


def test_no_temporary_is_as_large_as_the_scores(monkeypatch):
    table, bias = normal(CPU, 1, 32), normal(CPU, 1536)
    features = {"bias": bias, "score_mod": lambda *place: by_distance(*place, table), "dropout_p": 0.1}
    assert watched(monkeypatch, 1536, **features).largest <= 2**19


def test_a_merge_keeps_the_small_gradient_of_a_part_that_takes_nearly_all():
    lses = torch.tensor([40.0, 0.0]).view(2, 1, 1).requires_grad_()
    out, _ = ka.merge_attention([torch.ones(1, 1, 1), torch.zeros(1, 1, 1)], list(lses))
    slope = torch.tensor([1.0, -1.0]) * torch.tensor(-40.0).exp()
    torch.testing.assert_close(torch.autograd.grad(out, lses)[0].flatten(), slope, rtol=1e-5, atol=0)


def test_a_merge_ignores_the_output_of_an_empty_part():
    out, lse = packed(CPU).forward(return_lse=True)
    merged = ka.merge_attention(
        [torch.full_like(out, torch.nan), out], [torch.full_like(lse, -torch.inf), lse]
    )
    assert torch.equal(merged[0], out) and torch.equal(merged[1], lse)
