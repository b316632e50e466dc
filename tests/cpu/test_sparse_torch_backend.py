"""What only the torch backend of sparse MLA and the loss offers: wide dtypes, any size, and bounded work."""

import pytest
import torch

from keen_attn.eager import selection
from sites import CPU, Site, matmul_precision
from sparse_problems import Attention, Loss, assert_same, both
from watcher import Watcher


@pytest.fixture
def bare(monkeypatch):
    """Show dispatch modes the backend's own work, where they would see one operator."""
    for module in ("registrar", "differentiable"):
        monkeypatch.setattr(f"keen_attn.ops.{module}.needs_operator", lambda *tensors: False)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("block", [1, 40000, 1 << 20], ids=["row", "rows", "whole"])
def test_wide_dtypes_in_any_blocks(monkeypatch, kind, dtype, block):
    monkeypatch.setattr(selection, "_CPU_BLOCK", block)
    kind(CPU, 23, dtype=dtype).skip_some().check()


@both
@pytest.mark.parametrize("rope", [True, False])
def test_the_sizes_of_real_models(kind, rope):
    problem = kind(Site("cpu", "cute"), heads=64, rope=rope).replace(site=CPU)
    assert (problem.value_dim, problem.index_k.shape[1]) == (512, 128)
    problem.skip_some().check()


@pytest.mark.parametrize("value_dim", [1, 7, 28])
def test_any_value_dim(value_dim):
    problem = Attention(CPU, heads=130)
    problem.replace(value_dim=value_dim, dout=problem.normal(torch.bfloat16, 20, 130, value_dim)).check()


def test_small_gradients_survive_beside_a_dominant_key():
    problem = Attention(CPU, dtype=torch.float32).replace(sink=None)
    problem.ids.clamp_(min=1)[:, 0] = 0
    problem.q[..., -1], problem.kv[:, -1], problem.kv[0, -1] = 20 / problem.scale, 0, 1
    got, want = problem.autograd()["dq"], problem.expected()["dq"]
    assert (got - want).norm() < 1e-4 * want.norm() < 1e-7


@both
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_a_lower_matmul_precision_does_not_reach_the_products(kind, precision, bare):
    problem = kind(CPU, dtype=torch.float32)
    with matmul_precision(precision), Watcher() as watcher:
        results = problem.autograd()
    assert watcher.product_dtypes == {torch.float64}  # few CPUs would show it in the result
    problem.verify(results)


@both
def test_no_temporary_grows_with_the_lengths(kind, bare):
    def largest(tokens):
        problem = kind(CPU, tokens, tokens, 300)
        with Watcher() as watcher:
            problem.autograd()
        return watcher.largest

    assert largest(500) == largest(250)


@both
def test_nothing_is_read_back_to_the_host(kind, bare):
    """Meta tensors have no values to read. They also take the path of a GPU."""
    problem = kind(CPU)
    tensors = problem.tensors | {"dout": problem.dout, "dloss": problem.dloss}
    problem = problem.replace(**{name: x.to("meta") for name, x in tensors.items()})
    with pytest.MonkeyPatch.context() as patch, Watcher() as watcher:
        patch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # which refuses meta tensors
        results = problem.autograd(deterministic=True)
    assert watcher.product_dtypes and all(x.is_meta for x in results.values())


@both
def test_threads_do_not_disturb_the_deterministic_backward(kind):
    problem = kind(CPU, 200, 5, dtype=torch.float32)
    torch.set_num_threads(2)
    try:
        assert_same(problem.autograd(deterministic=True), problem.autograd(deterministic=True))
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Attention, name) for name in ("out", "lse", "dq", "dkv", "dsink")]
    + [(Loss, name) for name in ("loss", "dindex_q", "dindex_k", "dweights")],
)
def test_the_comparison_notices_one_wrong_row(kind, name):
    problem = kind(CPU, 300)
    results = problem.autograd()
    results[name][results[name].reshape(len(results[name]), -1).float().norm(dim=1).argmax()] *= 1.08
    with pytest.raises(AssertionError, match="not close" if name == "lse" else f"{name}: "):
        problem.verify(results)
