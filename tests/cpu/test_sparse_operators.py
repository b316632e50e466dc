"""The operators of sparse MLA and the indexer's loss, what tracers see of them, and what a backend gets."""

import inspect
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import keen_attn as ka
from behaviour.indexer_layouts import spread, transposed
from keen_attn.eager import indexer_loss, sparse
from sites import CPU
from sparse_problems import Attention, Loss, both

# The fourth check compiles, which the behaviour tests do with real values.
CHECKS = "test_schema", "test_autograd_registration", "test_faketensor"


def assert_passes(operator, *arguments):
    assert set(torch.library.opcheck(operator, arguments, test_utils=CHECKS).values()) == {"SUCCESS"}


@pytest.mark.parametrize("has_sink", [False, True])
def test_attention_operators_pass_pytorchs_own_checks(has_sink):
    problem, operators = Attention(CPU, 5, 9, 4, heads=2), torch.ops.keen_attn
    operands = transposed(problem.q), spread(problem.kv), problem.ids, problem.sink if has_sink else None
    problem.forward()  # the first use of a function registers its operators
    out, lse, saved = operators.sparse_mla_forward_v2(*operands, 0.3, 24, False, "auto", True)
    for dlse in None, transposed(torch.ones_like(lse)):
        arguments = problem.dout, dlse, *operands, out, saved, 0.3, 24, False, "auto"
        assert_passes(operators.sparse_mla_backward_v2, *arguments)
    operands[0].requires_grad_()
    for training in False, True:
        assert_passes(operators.sparse_mla_forward_v2, *operands, 0.3, 24, False, "auto", training)


@pytest.mark.parametrize("training", [False, True])
def test_loss_operators_pass_pytorchs_own_checks(training):
    problem, operators = Loss(CPU, 5, 9, 4, heads=2), torch.ops.keen_attn
    problem.forward()  # the first use of a function registers its operators
    *indexer, q, kv, ids = map(transposed, problem.tensors.values())
    arguments = problem.dloss, *indexer, ids, torch.ones(5, 4), 28, 0.3, False, "auto"
    assert_passes(operators.dsa_indexer_loss_backward_v3, *arguments)
    indexer[0].requires_grad_()
    arguments = *indexer, q, kv, ids, None, 0.3, 0.2, False, "auto", training
    assert_passes(operators.dsa_indexer_loss_forward_v3, *arguments)


@both
@pytest.mark.parametrize("fake", [False, True], ids=["meta", "fake"])
def test_tensors_without_data(kind, fake):
    def layouts(problem):
        return {name: (x.shape, x.stride(), x.dtype) for name, x in problem.autograd().items()}

    problem = kind(CPU)
    convert = FakeTensorMode().from_tensor if fake else lambda x: x.to("meta")
    tensors = problem.tensors | {"dout": problem.dout, "dloss": problem.dloss}
    assert layouts(problem.replace(**{name: convert(x) for name, x in tensors.items()})) == layouts(problem)


@both
@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_without_gradients_can_train(kind, strict):
    first, second = kind(CPU, 5, 20, 7), kind(CPU, 30, 70, 9).skip_some()
    function, options = getattr(ka, kind.function), first.options

    class Layer(torch.nn.Module):
        def forward(self, tensors):
            return function(**tensors, **options)

    any_size = torch.export.Dim.DYNAMIC
    shapes = {name: {0: any_size} for name in kind.arguments} | {"ids": {0: any_size, 1: any_size}}
    if "sink" in shapes:
        shapes["sink"] = None
    program = torch.export.export(Layer(), (first.tensors,), dynamic_shapes=[shapes], strict=strict).module()
    second.verify(second.autograd(lambda **given: program({name: given[name] for name in kind.arguments})))


@both
def test_inductor_serves_every_length_with_one_graph(kind, fresh_compiler):
    compiled = torch.compile(getattr(ka, kind.function), fullgraph=True, dynamic=True)
    for step, problem in enumerate([kind(CPU, 5, 20, 7), kind(CPU, 30, 70, 9)]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            problem.verify(problem.autograd(compiled))


@both
@pytest.mark.parametrize("index", range(3))
def test_forward_mode_differentiation_is_refused(kind, index):
    problem, name = kind(CPU), kind.leaves[index]
    x = getattr(problem, name)
    with pytest.raises(ka.UnsupportedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: problem.forward(**{name: x}), (x,), (x,))


@pytest.fixture
def handed(monkeypatch):
    """The arguments of each call that reaches the torch backend. The kernels get the same."""
    calls = []

    def record(function, *arguments):
        named = inspect.signature(function).bind(*arguments).arguments
        calls.append(named | named["tensors"] | (named["options"]._asdict() if "options" in named else {}))
        function(*arguments)

    for module in (sparse, indexer_loss):
        for name in ("forward", "backward"):
            monkeypatch.setattr(module, name, partial(record, getattr(module, name)))
    return calls


@both
def test_a_backend_gets_the_callers_own_tensors(kind, handed):
    problem = kind(CPU)
    problem.autograd()
    assert len(handed) == 2
    for call in handed:
        assert all(call[name].is_set_to(x) for name, x in problem.tensors.items() if name in call)


def test_slopes_are_kept_only_for_a_backward(handed):
    problem = Loss(CPU).skip_some()
    problem.forward()
    problem.autograd()
    slopes = handed[1]["slopes"]
    assert "slopes" not in handed[0] and handed[2]["slopes"].is_set_to(slopes)
    assert (slopes.shape, slopes.dtype) == (problem.ids.shape, torch.float32)
    assert torch.equal(slopes != 0, (problem.ids >= 0) & (problem.ids < len(problem.kv)))
    assert slopes.sum(1).abs().max() < 1e-6  # the difference of two distributions


@both
def test_either_switch_asks_for_determinism(kind, handed):
    problem = kind(CPU)
    problem.autograd()
    problem.autograd(deterministic=True)
    torch.use_deterministic_algorithms(True)
    try:
        problem.autograd()
    finally:
        torch.use_deterministic_algorithms(False)
    assert [call["deterministic"] for call in handed[1::2]] == [False, True, True]
