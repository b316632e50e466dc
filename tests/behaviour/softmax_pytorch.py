"""Softmax attention among PyTorch's features: autograd, autocast, checkpointing and compilation."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import keen_attn as ka
from softmax_problems import KINDS, Packed, Padded


@pytest.mark.parametrize("index", range(3))
def test_a_gradient_for_one_input_alone(site, index):
    problem = Padded(site, 2, 70)
    leaf = (problem.q, problem.k, problem.v)[index].requires_grad_()
    out = problem.forward()
    out.sum().backward()
    problem.dout = torch.ones_like(out)
    expected = problem.expected()
    problem.compare([out.detach(), leaf.grad], [expected[0], expected[1 + index]])


def test_only_a_forward_with_gradients_saves_anything(site):
    problem, saved = Padded(site, 2, 70, mask="boolean"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        results = [problem.forward()]
        problem.q.requires_grad_()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                results.append(problem.forward())
        assert not saved and not any(x.requires_grad for x in results)
        out = problem.forward(precision="highest")
    known = {x.data_ptr() for x in (problem.q, problem.k, problem.v, problem.options["mask"], out)}
    assert [x.shape for x in saved if x.data_ptr() not in known] == [(2, 70, 2, 2)]
    for result in results:
        problem.verify(result)


@pytest.mark.parametrize("changed", ["mask", "out"])
def test_autograd_notices_changes_before_the_backward(site, changed):
    problem = Padded(site, 2, 70, mask="boolean")
    problem.q.requires_grad_()
    out = problem.forward()
    (out if changed == "out" else problem.options["mask"]).detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(problem.dout)


@pytest.mark.parametrize("padded", [False, True])
def test_autocast(site, padded):
    problem = Padded(site, 2, 70) if padded else Packed(site, [100, 31])
    problem.q, problem.k = problem.q.float(), problem.k.float()
    with torch.autocast(site.device, torch.bfloat16):
        out, dq, dk, dv = problem.autograd()
    assert (dq.dtype, dk.dtype) == (torch.float32, torch.float32)
    problem.q = problem.q.bfloat16()
    problem.verify(out, dq.bfloat16(), dk.bfloat16(), dv)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mask", KINDS)
def test_activation_checkpointing(site, mask, reentrant):
    problem = Padded(site, 2, 70, mask=mask)
    leaves = [x.requires_grad_() for x in (problem.q, problem.k, problem.v)]
    out = checkpoint(problem.call, *leaves, use_reentrant=reentrant)
    out.backward(problem.dout)
    problem.verify(out.detach(), *(x.grad for x in leaves))


def test_dispatch_modes_see_one_operator_a_pass(site):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "keen_attn":
                names.append(operator.name())
            return operator(*args, **kwargs or {})

    names, problem = [], Padded(site, 2, 70, mask="boolean")
    with Recorder():
        results = problem.autograd()
    assert names == ["keen_attn::softmax_forward_v4", "keen_attn::softmax_backward_v4"]
    problem.verify(*results)


def run_compiled(function, problems, compiler):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    for step, problem in enumerate(problems):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = problem.autograd(compiled)
        problem.verify(*results)


# In each first problem no two sizes coincide, or the compiler would take them for one. Dv differs from D.


@pytest.mark.parametrize(
    ("mask", "compiler"), [("lookback", "aot_eager"), ("intervals", "aot_eager"), ("boolean", "inductor")]
)
def test_one_compiled_graph_serves_every_padded_length(site, mask, compiler, fresh_compiler):
    sizes = [(5, 137, 193), (2, 144, 208), (3, 201, 69)]
    problems = [Padded(site, *size, mask, heads=(4, 2), dims=(64, 40)) for size in sizes]
    for problem in problems:
        problem.q = problem.q.transpose(1, 2).contiguous().transpose(1, 2)
    run_compiled(ka.attention, problems, compiler)


def test_one_compiled_graph_serves_every_packed_length(site, fresh_compiler):
    batches = [([100, 31, 9, 20, 8], [140, 31, 50, 25, 9]), ([5, 200, 70, 1, 30, 0], [5, 260, 70, 90, 30, 3])]
    problems = [Packed(site, *lengths, heads=(4, 2), dims=(64, 40), scale=-0.1) for lengths in batches]
    run_compiled(ka.attention_packed, problems, "aot_eager")


class LoraBlock(torch.nn.Module):
    """Causal self-attention with frozen projections, and a trained low-rank update to the first."""

    def __init__(self, backend, wrap):
        super().__init__()
        self.backend, self.wrap = backend, wrap
        generator = torch.Generator().manual_seed(0)
        shapes = [(128, 384), (128, 128), (128, 4), (4, 384)]
        qkv, output, down, up = (torch.randn(x, generator=generator) / 128**0.5 for x in shapes)
        self.qkv, self.output = torch.nn.Buffer(qkv), torch.nn.Buffer(output)
        self.down, self.up = torch.nn.Parameter(down), torch.nn.Parameter(up)

    def attend(self, x):
        projection = (x @ self.qkv + x @ self.down @ self.up).bfloat16()
        q, k, v = projection.unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        out = ka.scaled_dot_product_attention(q, k, v, is_causal=True, backend=self.backend)
        return x + out.transpose(1, 2).flatten(2).float() @ self.output

    def forward(self, x):
        return self.wrap(self.attend, x)


def test_a_compiled_and_checkpointed_lora_block_takes_the_steps_of_an_eager_one(site, fresh_compiler):
    def train(block, run):
        optimiser = torch.optim.SGD(block.parameters(), lr=1.0, momentum=0.9)
        generator, steps = torch.Generator().manual_seed(1), []
        for length in (70, 45, 100):
            x, target = (torch.randn(3, length, 128, generator=generator).to(site.device) for _ in range(2))
            before = torch.nn.utils.parameters_to_vector(block.parameters()).detach()
            optimiser.zero_grad()
            (run(x) - target).square().mean().backward()
            optimiser.step()
            steps.append(torch.nn.utils.parameters_to_vector(block.parameters()).detach() - before)
        return steps

    plain = LoraBlock(site.backend, lambda function, x: function(x)).to(site.device)
    wrapped = LoraBlock(site.backend, partial(checkpoint, use_reentrant=False)).to(site.device)
    compiled = torch.compile(wrapped, fullgraph=True, dynamic=True, backend="aot_eager")
    for want, got in zip(train(plain, plain), train(wrapped, compiled), strict=True):
        assert (got - want).norm() < 1e-3 * want.norm()


def test_wrong_metadata_values_are_refused(site, monkeypatch):
    if site.backend != "torch":
        monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    problem = Packed(site, [20, 30], [40, 60])
    problem.cu_k[1] = 101
    with pytest.raises(ValueError, match="cu_seqlens_k must not fall, got 101 then 100"):
        problem.forward()
    problem.cu_q[2] = 51
    with pytest.raises(ValueError, match="cu_seqlens_q must end within the 50 rows"):
        problem.autograd()
    with pytest.raises(ValueError, match=r"got 15 \+ 6 for the 20 keys of sequence 0"):
        Padded(site, 2, 20, mask={"mask": ka.Targets(6, 15)}).forward()
