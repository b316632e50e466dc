"""`ka.override_sdpa`: who runs a call, when compiled and when checkpointed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import CheckpointError, checkpoint

import keen_attn as ka
from override_tools import needs_torchscript
from softmax_oracle import LIMITS
from softmax_problems import Padded

STOCK = F.scaled_dot_product_attention


def layer(q, k, v, **_):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_a_block_sends_calls_here(site, passes):
    problem = Padded(site, 2, 70)
    with ka.override_sdpa(backend=site.backend):
        results = problem.autograd(layer)
    problem.compare(results, problem.expected())
    problem.autograd(layer)
    assert passes == ["forward", "backward"]


def test_wide_heads_give_pytorchs_strides(site):
    """On a GPU those differ from the query's, and a caller may `view` the transposed result."""
    q = torch.randn(2, 4, 40, 512).to(site.device, torch.bfloat16)
    with ka.override_sdpa(backend=site.backend):
        assert layer(q, q, q).stride() == STOCK(q, q, q, is_causal=True).stride()


def test_half_multihead_attention_takes_an_fp32_causal_mask(site, passes):
    def step(module, x, mask):
        out = module(x.requires_grad_(), x, x, attn_mask=mask, need_weights=False)[0]
        return out, *torch.autograd.grad(out, (x, module.in_proj_weight), dout.to(out))

    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(64, 4).to(site.device, torch.float16)
    x, dout = torch.randn(2, 32, 3, 64).to(site.device, torch.float16)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(32, site.device, torch.float32)
    wanted = step(copy.deepcopy(module).double(), x.double(), mask.double())
    with ka.override_sdpa(backend=site.backend):
        results = step(module, x, mask)
    assert passes == ["forward", "backward"]
    for got, want in zip(results, wanted, strict=True):
        assert (got - want).norm() <= LIMITS[torch.float16] * want.norm()


@pytest.mark.parametrize(("rows", "keys"), [(40, 40), (30, 70), (70, 30)])
def test_a_boolean_mask_goes_with_causality(site, rows, keys):
    problem = Padded(site, 2, rows, keys, mask="boolean")
    given = problem.options["mask"]
    problem.options["mask"] = given.tril()
    with ka.override_sdpa(backend=site.backend):
        results = problem.autograd(
            lambda *qkv, **_: F.scaled_dot_product_attention(*qkv, given, is_causal=True)
        )
    problem.compare(results, problem.expected())


def test_compiled_code_follows_the_switch(site, passes, fresh_compiler):
    problem = Padded(site, 2, 70)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    problem.autograd(compiled)
    assert passes == []
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance), ka.override_sdpa(backend=site.backend):
            problem.compare(problem.autograd(compiled), problem.expected())
    problem.autograd(compiled)
    assert passes == ["forward", "backward"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lasting", [False, True])
def test_checkpointing_recomputes_here(site, passes, reentrant, lasting):
    problem = Padded(site, 2, 70)
    leaves = [x.requires_grad_() for x in (problem.q, problem.k, problem.v)]

    def step():
        out = checkpoint(layer, *leaves, use_reentrant=reentrant)
        out.backward(problem.dout)
        return out.detach()

    if lasting:
        ka.override_sdpa(backend=site.backend)
        out = step()
    else:
        with ka.override_sdpa(backend=site.backend):
            out = step()
    assert passes == ["forward", "forward", "backward"]
    problem.compare([out, *(x.grad for x in leaves)], problem.expected())


def test_a_checkpointed_backward_outside_the_block_fails(site):
    problem = Padded(site, 2, 70)
    with ka.override_sdpa(backend=site.backend):
        out = checkpoint(layer, problem.q.requires_grad_(), problem.k, problem.v, use_reentrant=False)
    with pytest.raises(CheckpointError):
        out.backward(problem.dout)


def test_checkpointing_inside_compiled_code(site, passes, fresh_compiler):
    def checkpointed(q, k, v, **_):
        return checkpoint(layer, q, k, v, use_reentrant=False)

    problem = Padded(site, 2, 70)
    with ka.override_sdpa(backend=site.backend):
        results = problem.autograd(torch.compile(checkpointed, fullgraph=True, backend="aot_eager"))
    problem.compare(results, problem.expected())
    assert (passes[0], passes[-1]) == ("forward", "backward")


def test_pytorchs_causal_bias_keeps_its_meaning(site, passes):
    problem = Padded(site, 2, 70)
    with ka.override_sdpa(backend=site.backend):
        results = problem.autograd(
            lambda q, k, v, **_: F.scaled_dot_product_attention(q, k, v, causal_upper_left(70, 70))
        )
    problem.compare(results, problem.expected())
    assert passes == ["forward", "backward"]


def test_a_reentrant_checkpoint_recomputes_here_after_the_block(site, passes):
    problem = Padded(site, 2, 70)
    leaves = [x.requires_grad_() for x in (problem.q, problem.k, problem.v)]
    with ka.override_sdpa(backend=site.backend):
        out = checkpoint(layer, *leaves, use_reentrant=True)
    out.backward(problem.dout)
    assert passes == ["forward", "forward", "backward"] and F.scaled_dot_product_attention is STOCK
    problem.compare([out.detach(), *(x.grad for x in leaves)], problem.expected())


def test_a_block_inside_a_checkpoint_keeps_its_extent(site, passes):
    def half_overridden(q, k, v):
        with ka.override_sdpa(backend=site.backend):
            q = layer(q, k, v)
        return layer(q, k, v)

    problem = Padded(site, 2, 70)
    out = checkpoint(half_overridden, problem.q.requires_grad_(), problem.k, problem.v, use_reentrant=True)
    out.backward(problem.dout)
    assert passes == ["forward", "forward", "backward"]


@pytest.mark.parametrize("caller", ["ours", "functional", "imported early", "imported early, by keyword"])
@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_is_never_read_as_numbers(site, bias, caller):
    def call(q, k, v, **_):
        mask = bias(4, 8)
        return {
            "ours": lambda: ka.scaled_dot_product_attention(q, k, v, mask, backend=site.backend),
            "functional": lambda: F.scaled_dot_product_attention(q, k, v, mask),
            "imported early": lambda: STOCK(q, k, v, mask),
            "imported early, by keyword": lambda: STOCK(query=q, key=k, value=v, attn_mask=mask),
        }[caller]()

    # With 2 heads, this bias's memory has a shape that broadcasts to the scores.
    seen = torch.ones(4, 8, dtype=torch.bool, device=site.device).tril(4 * (bias is causal_lower_right))
    problem = Padded(site, 2, 4, 8, {"mask": seen})
    with ka.override_sdpa(backend=site.backend):
        problem.verify(problem.forward(function=call))
        if not caller.startswith("imported"):
            problem.verify(*problem.autograd(call))


def test_the_math_backend_gives_pytorchs_second_derivatives(site, passes):
    def hessian():
        return torch.autograd.functional.hessian(lambda x: layer(x, x, x).square().sum(), x)

    x = Padded(site, 1, 3, heads=(1, 1), dims=(8, 8)).q
    with sdpa_kernel(SDPBackend.MATH):
        wanted = hessian()
        with ka.override_sdpa(backend=site.backend):
            assert torch.equal(hessian(), wanted) and wanted.any()
    assert passes == []
    with ka.override_sdpa(backend=site.backend), sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
        problem = Padded(site, 2, 70)
        problem.verify(problem.forward(function=layer))
    assert passes == ["forward"]


@pytest.mark.filterwarnings("ignore::keen_attn.FallbackWarning", "ignore::DeprecationWarning")
@needs_torchscript
def test_jit_trace_records_pytorchs_function(site, passes):
    first, second = Padded(site, 2, 70), Padded(site, 3, 20, seed=1)
    with ka.override_sdpa():
        traced = torch.jit.trace(
            lambda q, k, v: layer(q, k, v), (first.q, first.k, first.v), check_trace=False
        )
    second.verify(traced(second.q, second.k, second.v))
    assert passes == []
