"""HSTU among PyTorch's features: autograd, autocast, checkpointing, compilation, and value checks."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import keen_attn as ka
from hstu_problems import KINDS, Problem
from sites import NAN


@pytest.mark.parametrize("index", range(3))
def test_a_gradient_for_one_input_alone(site, index):
    problem = Problem(site, [100, 31])
    leaf = problem.inputs[index].requires_grad_()
    out = ka.hstu_attention(*problem.inputs, **problem.keywords)
    out.sum().backward()
    problem.dout = torch.ones_like(out)
    expected = problem.expected()
    problem.compare([out.detach(), leaf.grad], [expected[0], expected[1 + index]])


def test_only_hstu_attention_records_a_graph(site):
    problem = Problem(site, [100, 31])
    pages = problem.pages(32)
    for x in (problem.q, problem.k, problem.v, problem.dout, pages["kv_cache"]):
        x.requires_grad_()
    results = [problem.forward(), *problem.backward(), problem.paged(pages)]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            results.append(ka.hstu_attention(*problem.inputs, **problem.keywords))
            results.append(problem.forward(out=torch.empty_like(problem.q)))
    assert not any(x.requires_grad for x in results)
    problem.verify(*results[:4])
    for out in results[4:]:
        problem.verify(out)


def test_autograd_notices_changed_metadata_and_overwritten_tensors(site):
    problem = Problem(site, [100, 31], mask="targets")
    out = ka.hstu_attention(problem.q.requires_grad_(), *problem.inputs[1:], **problem.keywords)
    problem.options["mask"].num_targets.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(problem.dout)

    product = problem.q * problem.dout
    problem.forward(out=problem.dout)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_autocast(site):
    problem = Problem(site, [100, 31])
    pages = problem.pages(32)
    problem.q, problem.k = problem.q.float(), problem.k.float()
    with torch.autocast(site.device, torch.bfloat16):
        out, dq, dk, dv = problem.autograd()
        plain, paged = (problem.forward(), *problem.backward()), problem.paged(pages)
    assert (dq.dtype, dk.dtype) == (torch.float32, torch.float32)
    problem.q = problem.q.bfloat16()
    problem.verify(out, dq.bfloat16(), dk.bfloat16(), dv)
    problem.verify(*plain)
    problem.verify(paged)


@pytest.mark.parametrize("mask", KINDS)
def test_activation_checkpointing(site, mask):
    problem = Problem(site, [100, 31], mask=mask)
    problem.verify(*problem.autograd(partial(checkpoint, ka.hstu_attention, use_reentrant=False)))


def test_dispatch_modes_see_one_operator_a_pass(site):
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.name())
            return operator(*args, **kwargs or {})

    names = []
    problem = Problem(site, [100, 31], mask="groups")
    pages = problem.pages(32, beside=True)
    with Recorder():
        results, paged = problem.autograd(), problem.paged(pages)
    ours = [name for name in names if name.startswith("keen_attn")]
    assert ours == [f"keen_attn::hstu_{name}_v1" for name in ("forward", "backward", "paged")]
    problem.verify(*results)
    problem.verify(paged)
    with FlopCounterMode(display=False):
        out = problem.forward(out=torch.full_like(problem.q, NAN))
    problem.verify(out)


@pytest.mark.parametrize(
    ("mask", "compiler"), [("lookback", "aot_eager"), ("intervals", "aot_eager"), ("meta", "inductor")]
)
def test_one_compiled_graph_serves_every_length(site, mask, compiler, fresh_compiler):
    compiled = torch.compile(ka.hstu_attention, fullgraph=True, dynamic=True, backend=compiler)
    # In the first batch no two sizes coincide, or the compiler would take them for one.
    batches = [([100, 31, 9, 20, 8], [140, 31, 50, 25, 9]), ([5, 200, 70, 1, 30, 0], [5, 260, 70, 90, 30, 3])]
    for step, (len_q, len_k) in enumerate(batches):
        problem = Problem(site, len_q, len_k, mask, heads=(4, 2), scaling_seqlen=max(len_k))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = problem.autograd(compiled)
        problem.verify(*results)


def test_compiling_the_functions_without_autograd(site, fresh_compiler):
    def everything(q, k, v, dout, cu_q, cu_k, targets, pages, out, buffer):
        options = {
            "scaling_seqlen": 100,
            "alpha": 0.125,
            "mask": ka.Targets(targets),
            "backend": site.backend,
        }
        dq, dk, dv = buffer.unbind(1)
        ka.hstu_attention_forward(q, k, v, cu_q, cu_k, out=out, **options)
        ka.hstu_attention_backward(dout, q, k, v, cu_q, cu_k, dq=dq, dk=dk, dv=dv, **options)
        return ka.hstu_attention_paged(q, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **pages, **options)

    problem = Problem(site, [100, 31], mask="targets")
    out, buffer = torch.full_like(problem.q, NAN), problem.q.new_full((131, 3, 2, 64), NAN)
    paged = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")(
        *problem.inputs[:3], problem.dout, problem.cu_q, problem.cu_k, problem.options["mask"].num_targets,
        problem.pages(32, beside=True), out, buffer,
    )  # fmt: skip
    problem.verify(out, *buffer.unbind(1))
    problem.verify(paged)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("cu_q", [0, 50, 40], "cu_seqlens_q must not fall, got 50 then 40"),
        ("cu_q", [-1, 20, 50], "cu_seqlens_q must not be negative"),
        ("cu_q", [0, 20, 51], "cu_seqlens_q must end within the 50 rows"),
        ("cu_k", [0, 90, 40], "cu_seqlens_k must not fall"),
        ("num_targets", [3, -1], "num_targets must not be negative, got -1 for sequence 1"),
        ("num_contexts", [-2, 0], "num_contexts must not be negative"),
        ("num_contexts", [38, 0], r"got 38 \+ 3 for the 40 keys of sequence 0"),
        ("page_ids", [1, 2, 3, 6], r"page_ids must name pages of kv_cache, in \[0, 6\), got 6"),
        ("page_ids", [1, -1, 3, 4], "page_ids must name pages"),
        ("page_indptr", [0, 1, 4], "page_indptr must give sequence 0 2 pages for its 37 cached keys, got 1"),
        ("page_indptr", [0, 2, 5], "page_indptr must end within the 4 entries"),
        ("page_indptr", [2, 0, 4], "page_indptr must not fall"),
    ],
)
def test_wrong_metadata_values_are_refused(site, monkeypatch, name, values, message):
    if site.backend != "torch":
        monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    mask = ka.Targets(torch.tensor([3, 4], device=site.device), torch.tensor([1, 0], device=site.device))
    problem = Problem(site, [20, 30], [40, 60], {"mask": mask})
    pages = problem.pages(32, beside=True)
    problem.verify(problem.paged(pages))
    (vars(problem) | mask._asdict() | pages)[name].copy_(torch.tensor(values))
    calls = [] if name in pages else [problem.forward, problem.backward, problem.autograd]
    for call in [*calls, partial(problem.paged, pages)]:
        with pytest.raises(ValueError, match=message):
            call()
