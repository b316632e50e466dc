"""Sparse MLA and the indexer's loss among PyTorch's features: autograd, autocast, checkpoints, compiling."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import keen_attn as ka
from oracles import dsa as oracle
from sparse_problems import Attention, Loss, assert_same, both


@both
@pytest.mark.parametrize("index", range(3))
def test_a_gradient_for_one_input_alone(site, kind, index):
    problem = kind(site).skip_some()
    problem.verify(problem.autograd(only=kind.leaves[index]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loss_of_both_results(site, compiled, fresh_compiler):
    problem = Attention(site)
    dlse = problem.normal(torch.float32, *problem.q.shape[:2]) * problem.value_dim**0.5
    leaves = [x.requires_grad_() for x in (problem.q, problem.kv)]
    function = torch.compile(ka.sparse_mla, fullgraph=True, backend="aot_eager") if compiled else None
    dq, dkv = torch.autograd.grad([*problem.forward(function).values()], leaves, [problem.dout, dlse])
    wide = [x.detach().double().requires_grad_() for x in leaves]
    truths = oracle.sparse_mla(*wide, problem.ids, problem.scale, problem.value_dim, problem.sink.double())
    expected = torch.autograd.grad(truths, wide, [problem.dout.double(), dlse.double()])
    problem.verify({"dq": dq, "dkv": dkv}, dict(zip(("dq", "dkv"), expected, strict=True)))


def test_the_loss_does_not_train_the_attention(site):
    problem = Loss(site)
    q, kv = problem.q.requires_grad_(), problem.kv.requires_grad_()
    assert not problem.forward()["loss"].requires_grad
    problem.verify(problem.autograd())
    assert q.grad is None and kv.grad is None


@both
def test_what_the_forward_saves(site, kind):
    problem, saved = kind(site), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        plain = [problem.forward()]
        getattr(problem, kind.leaves[0]).requires_grad_()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                plain.append(problem.forward())
        assert not saved and not any(x.requires_grad for results in plain for x in results.values())
        results = problem.forward()
    names = {x.data_ptr(): name for name, x in (problem.tensors | results).items()}
    statistics = [] if site.backend == "torch" else [(*problem.q.shape[:2], 132)]
    extras = ["out", *statistics] if kind is Attention else [problem.ids.shape]
    assert {names.get(x.data_ptr(), x.shape) for x in saved} == {*kind.leaves, "ids", *extras}
    for results in plain:
        problem.verify(results)


@both
def test_autograd_notices_changed_ids(site, kind):
    problem = kind(site)
    getattr(problem, kind.leaves[0]).requires_grad_()
    result, *_ = problem.forward().values()
    problem.ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@both
def test_two_backward_passes_through_one_forward(site, kind):
    problem = kind(site)
    leaves = [getattr(problem, name).requires_grad_() for name in kind.leaves]
    result, *_ = problem.forward(deterministic=True).values()
    first, second = (torch.autograd.grad(result.sum(), leaves, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second)) and all(x.any() for x in first)


@both
def test_autocast(site, kind):
    problem = kind(site).skip_some()
    cast = [name for name in ("q", "kv", "index_q", "index_k") if name in problem.tensors]
    wide = problem.replace(**{name: getattr(problem, name).float() * (1 + 2.0**-12) for name in cast})
    with torch.autocast(site.device, torch.bfloat16):
        results = wide.autograd(deterministic=True)
    for name in set(cast) & set(kind.leaves):
        assert results[f"d{name}"].dtype == torch.float32
        results[f"d{name}"] = results[f"d{name}"].bfloat16()
    assert_same(results, problem.autograd(deterministic=True))


@both
def test_deterministic_mode(site, kind):
    problem = kind(site, 140, 90).skip_some()
    torch.use_deterministic_algorithms(True)  # which also fills every new tensor with NaN
    try:
        results = problem.autograd()
    finally:
        torch.use_deterministic_algorithms(False)
    problem.verify(results)
    assert_same(results, problem.autograd(deterministic=True))


@both
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(site, kind, reentrant):
    def checkpointed(**arguments):
        leaves = [arguments.pop(name) for name in kind.leaves]

        def run(*leaves):
            return getattr(ka, kind.function)(**dict(zip(kind.leaves, leaves, strict=True)), **arguments)

        return checkpoint(run, *leaves, use_reentrant=reentrant)

    problem = kind(site).skip_some()
    problem.verify(problem.autograd(checkpointed))


@both
def test_dispatch_modes_see_one_operator_a_pass(site, kind):
    names, problem = [], kind(site)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.name())
            return operator(*args, **kwargs or {})

    with Recorder():
        results = problem.autograd()
    ours = [name for name in names if name.startswith("keen_attn::") or "mm" in name]
    version = {Attention: 2, Loss: 3}[kind]
    assert ours == [f"keen_attn::{kind.function}_{name}_v{version}" for name in ("forward", "backward")]
    problem.verify(results)


@pytest.mark.parametrize(("kind", "sink"), [(Attention, True), (Attention, False), (Loss, False)])
def test_one_compiled_graph_serves_every_length(site, kind, sink, fresh_compiler):
    compiled = torch.compile(getattr(ka, kind.function), fullgraph=True, dynamic=True, backend="aot_eager")
    # In the first problem no two sizes coincide, or the compiler would take them for one.
    for step, sizes in enumerate([(20, 150, 70), (45, 33, 129), (3, 400, 9)]):
        problem = kind(site, *sizes).skip_some()
        problem.sink = problem.sink if sink else None
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            problem.verify(problem.autograd(compiled))


def test_a_compiled_and_checkpointed_layer(site, fresh_compiler):
    attention, loss = Attention(site, 90, 90), Loss(site, 90, 90)  # one seed, so the same inputs

    def layer(cu, q, kv, sink, *indexer):
        ids = ka.dsa_topk(*indexer, *ka.causal_ranges(cu, len(q)), 40, backend=site.backend)
        out, lse = ka.sparse_mla(q, kv, ids, sink=sink, **attention.options, backend=site.backend)
        return ids, out, lse, ka.dsa_indexer_loss(*indexer, q, kv, ids, **loss.options, backend=site.backend)

    leaves = {name: getattr(loss, name).requires_grad_() for name in (*Attention.leaves, *Loss.leaves)}
    checkpointed = partial(checkpoint, layer, use_reentrant=False)
    compiled = torch.compile(lambda *x: checkpointed(*x), fullgraph=True, dynamic=True, backend="aot_eager")
    ids, out, lse, losses = compiled(loss.ids.new_tensor([0, 70, 88]), *leaves.values())
    torch.autograd.backward([out, losses], [attention.dout, loss.dloss])
    for problem, results in (attention, {"out": out.detach(), "lse": lse}), (loss, {"loss": losses.detach()}):
        problem.replace(ids=ids).verify(results | {f"d{name}": leaves[name].grad for name in problem.leaves})
