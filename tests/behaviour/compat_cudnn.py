"""`keen_attn.compat.cudnn` against the HSTU oracle."""

import pytest
import torch

import keen_attn as ka
from compat_tools import impose_function
from hstu_problems import Problem
from keen_attn.compat import cudnn

LEN_Q, LEN_K = [70, 0, 33], [70, 5, 90]


def cudnn_problem(site, window=(-1, -1)):
    """Its options are what the original's defaults stand for."""
    return Problem(site, LEN_Q, LEN_K, {"window": window}, alpha=1.0, scaling_seqlen=70)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 0), (0, 7), (90, 0)], ids=str)
def test_cudnn_windows_and_default_divisor(site, window):
    problem = cudnn_problem(site, window)
    (out,) = cudnn.hstu_attention_forward(*problem.inputs, 70, 90, window)
    problem.verify(out, *cudnn.hstu_attention_backward(problem.dout, *problem.inputs, 70, 90, window))


@pytest.mark.parametrize("ends", [1, 5])
def test_cudnn_function_mask(site, ends):
    problem = Problem(site, LEN_Q, LEN_K, "full", alpha=0.3, scaling_seqlen=12.5)
    rest = 70, 90, (-1, -1), 0.3, 12.5, impose_function(problem, ends)
    forward = cudnn.hstu_attention_forward(*problem.inputs, *rest)
    problem.verify(*forward, *cudnn.hstu_attention_backward(problem.dout, *problem.inputs, *rest, True))


def test_cudnn_results_index_by_name_and_place(site):
    problem = cudnn_problem(site)
    dk = torch.empty_like(problem.k)
    forward = cudnn.hstu_attention_forward(*problem.inputs, 70, 90)
    grads = cudnn.hstu_attention_backward(problem.dout, *problem.inputs, 70, 90, dk_tensor=dk)
    assert grads["dk_tensor"] is grads[1] is dk
    assert list(grads.keys()) == ["dq_tensor", "dk_tensor", "dv_tensor"]
    problem.verify(forward["o_tensor"], grads[0], dk, dict(grads)["dv_tensor"])


def test_cudnn_pages(site):
    problem = cudnn_problem(site, (-1, 0))
    pages, cu = problem.pages(128).values(), (problem.cu_q, problem.cu_k)
    operands = problem.q, *[torch.full_like(problem.k, torch.nan)] * 2
    rest = 70, 90, (-1, 0), 1.0, None, None
    problem.verify(*cudnn.hstu_attention_forward(*operands, *cu, *rest, *pages))
    out = torch.empty_like(problem.q)
    cudnn.HSTUFwdSm100(*operands, out, *cu, *rest, *pages)(*operands, out, *cu, None, *pages)
    problem.verify(out)


def test_cudnn_plans_write_only_when_executed(site):
    problem = cudnn_problem(site)
    func = impose_function(problem)
    q, k, v, *cu = problem.inputs
    out, *grads = results = [torch.full_like(x, 7) for x in (q, q, k, v)]
    passes = (
        (cudnn.HSTUFwdSm100, (q, k, v, out, *cu)),
        (cudnn.HSTUBwdSm100, (problem.dout, q, k, v, *grads, *cu)),
    )
    plans = [(kind(*tensors, 70, 90, sample_func=func), tensors) for kind, tensors in passes]
    for plan, tensors in plans:
        assert plan.check_support() is True
        with pytest.raises(RuntimeError, match=r"compile\(\) first"):
            plan.execute(*tensors, func)
        plan.compile()
    assert all((x == 7).all() for x in results)
    for plan, tensors in plans:
        with pytest.raises(ValueError, match="func_tensor must be given.*as its sample was"):
            plan.execute(*tensors)
        plan.execute(*tensors, func)
    problem.verify(*results)


def test_cudnn_plans_check_their_samples(site):
    q, k, v, *cu = cudnn_problem(site).inputs
    with pytest.raises(ValueError, match="out must have shape"):
        cudnn.HSTUFwdSm100(q, k, v, q[1:], *cu, 70, 90).check_support()
    with pytest.raises(ValueError, match="sample of v must be on"):
        cudnn.HSTUFwdSm100(q, k, v.to("meta"), q, *cu, 70, 90).compile()


def test_cudnn_calls_refuse_outputs_over_their_inputs(site):
    problem = Problem(site, LEN_Q)
    q, k, v, *cu = problem.inputs
    out, func = torch.zeros_like(q), impose_function(problem).int()
    inside = out.flatten().view(torch.int32)[: func.numel()].view(func.shape).copy_(func)
    plan = cudnn.HSTUFwdSm100(q, k, v, out, *cu, 70, 70, sample_func=func)
    with pytest.raises(ValueError, match="o_tensor storage must not overlap func_tensor storage"):
        plan(q, k, v, out, *cu, inside)
    with pytest.raises(ValueError, match="o_tensor storage must not overlap k_tensor storage"):
        plan(q, k, v, k, *cu, func)
    operands = problem.dout, *problem.inputs, 70, 70
    with pytest.raises(ValueError, match="dv_tensor storage must not overlap func_tensor storage"):
        cudnn.hstu_attention_backward(*operands, func_tensor=inside, dv_tensor=out)
    with pytest.raises(ValueError, match="dq_tensor storage must not overlap do_tensor storage"):
        cudnn.hstu_attention_backward(*operands, dq_tensor=problem.dout)
    assert torch.equal(inside, func)


def test_cudnn_plans_check_their_samples_memory(site):
    problem = Problem(site, LEN_Q)
    q, k, v, *cu = problem.inputs
    out, dv = torch.empty(2, *q.shape).to(q)
    with pytest.raises(ValueError, match="o_tensor storage must not overlap q_tensor storage"):
        cudnn.HSTUFwdSm100(q, k, v, q, *cu, 70, 70).check_support()
    with pytest.raises(ValueError, match="dk_tensor storage must not overlap dq_tensor storage"):
        cudnn.HSTUBwdSm100(problem.dout, q, k, v, out, out, dv, *cu, 70, 70).check_support()
    cache, *table = problem.pages(128).values()
    with pytest.raises(ValueError, match="num_pages > 0"):
        cudnn.HSTUFwdSm100(
            q, k, v, out, *cu, 70, 70, (-1, 0), 1.0, None, None, cache[:0], *table
        ).check_support()


def test_cudnn_plans_tell_their_divisor(site):
    q, k, v, *cu = cudnn_problem(site).inputs
    assert cudnn.HSTUFwdSm100(q, k, v, q, *cu, 70, 90).scaling_seqlen == 70
    assert cudnn.HSTUBwdSm100(q, q, k, v, q, k, v, *cu, 70, 90, scaling_seqlen=2.5).scaling_seqlen == 2.5


def test_cudnn_refusals(site):
    problem = cudnn_problem(site)
    func = impose_function(problem)
    for error, message, keywords in [
        (ValueError, "func_tensor must have shape .* n odd", {"func_tensor": func[:, :4]}),
        (ValueError, "at least Tq = 103", {"func_tensor": func[..., :102]}),
        (ValueError, "window_size must be", {"func_tensor": func, "window_size": (-1, 0)}),
        (ka.UnsupportedError, "mask for each head", {"func_tensor": func.expand(2, -1, -1)}),
        (ValueError, r"window_size\[0\] must be at least -1", {"window_size": (-2, 0)}),
        (ValueError, "go together", {"page_ids_tensor": problem.cu_q}),
        (ValueError, "max_seqlen_q must be at least 1", {"max_seqlen_q": 0}),
        (ValueError, "stream", {"stream": 2}),
        (TypeError, "stream", {"stream": "side"}),
    ]:
        with pytest.raises(error, match=message):
            cudnn.hstu_attention_forward(
                *problem.inputs, **{"max_seqlen_q": 70, "max_seqlen_k": 90} | keywords
            )
