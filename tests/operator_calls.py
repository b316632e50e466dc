"""One small call of each public function, for what all of them must do alike."""

from functools import partial

import torch

import indexer_problems
import keen_attn as ka
from hstu_problems import Problem
from softmax_problems import Packed, Padded
from sparse_problems import Attention, Loss

LENGTHS = [10, 15, 15]


def _dense(function, problem, **others):
    arguments = {"q": problem.q, "k": problem.k, "v": problem.v}
    if problem.q.ndim == 3:
        arguments |= {"cu_seqlens_q": problem.cu_q, "cu_seqlens_k": problem.cu_k}
    return partial(function, **arguments | others, **problem.keywords, deterministic=True)


def _padded(mask, site):
    return _dense(ka.attention, Padded(site, 2, 20, mask=mask))


def _sdpa(site):
    problem = Padded(site, 2, 20, mask="boolean")
    operands = {"query": problem.q, "key": problem.k, "value": problem.v}
    options = {"attn_mask": problem.options["mask"], "precision": "highest", "backend": site.backend}
    return partial(ka.scaled_dot_product_attention, **operands, **options)


def _scored(site):
    """A learned bias has no kernel whose bits repeat, so this call has a sink."""
    sink = torch.tensor([0.5, -1.0], device=site.device)
    return _dense(ka.attention, Padded(site, 2, 20), sink=sink, softcap=3.0)


def _hstu(mask, site):
    return _dense(ka.hstu_attention, Problem(site, LENGTHS, mask=mask))


def _sparse(kind, site):
    problem = kind(site)
    options = problem.options | {"deterministic": True, "backend": site.backend}
    return partial(getattr(ka, kind.function), **problem.tensors, **options)


def _hstu_forward(given, site):
    problem = Problem(site, LENGTHS)
    return _dense(ka.hstu_attention_forward, problem, out=torch.zeros_like(problem.q) if given else None)


def _hstu_backward(site):
    problem = Problem(site, LENGTHS, mask="groups")
    given = {name: torch.zeros_like(problem.q) for name in ("dq", "dk", "dv")}
    return _dense(ka.hstu_attention_backward, problem, dout=problem.dout, **given)


def _hstu_paged(site):
    problem = Problem(site, LENGTHS, mask="groups")
    pages = problem.pages(32, beside=True)
    return _dense(ka.hstu_attention_paged, problem, **pages, out=torch.zeros_like(problem.q))


def _topk(dtype, site):
    problem = indexer_problems.Problem(site, 20, 700, 36, dtype=dtype)
    out = problem.starts.new_zeros(20, 36)
    return partial(ka.dsa_topk, **problem.tensors, topk=36, out=out, backend=site.backend)


def _ranges(site):
    return partial(ka.causal_ranges, cu_seqlens=Problem(site, LENGTHS).cu_q, num_queries=40)


# Each takes a site to a function whose arguments are all bound by keyword, and whose bits repeat.
DIFFERENTIABLE = {
    "boolean attention": partial(_padded, "boolean"),
    "intervals attention": partial(_padded, "intervals"),
    "packed attention": lambda site: _dense(ka.attention_packed, Packed(site, LENGTHS, mask="groups")),
    "scored attention": _scored,
    "sdpa": _sdpa,
    "causal hstu": partial(_hstu, "causal"),
    "targets hstu": partial(_hstu, "groups"),
    "intervals hstu": partial(_hstu, "intervals"),
    "sparse mla": partial(_sparse, Attention),
    "indexer loss": partial(_sparse, Loss),
}
CALLS = DIFFERENTIABLE | {
    "hstu forward": partial(_hstu_forward, False),
    "hstu forward into out": partial(_hstu_forward, True),
    "hstu backward": _hstu_backward,
    "hstu paged": _hstu_paged,
    "topk": partial(_topk, "bf16"),
    "topk in e4m3": partial(_topk, "e4m3"),
    "ranges": _ranges,
}
GIVEN_OUTPUTS = ("out", "dq", "dk", "dv")


def leaves_of(call):
    """The operands that have a gradient, by name, as new leaves."""
    names = Loss.leaves if call.func is ka.dsa_indexer_loss else call.keywords
    floats = [name for name in names if torch.is_tensor(x := call.keywords[name]) and x.is_floating_point()]
    return {name: call.keywords[name].detach().requires_grad_() for name in floats}


def first_of(results):
    return results[0] if isinstance(results, tuple) else results
