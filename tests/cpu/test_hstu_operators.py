"""The registered operators, and what tracers see of them."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import keen_attn as ka
from hstu_problems import Problem
from keen_attn.masks import FlatMask
from keen_attn.ops import hstu_dispatch  # noqa: F401
from keen_attn.ops.flat_mask import split_mask
from sites import CPU


def test_operators_pass_pytorchs_own_checks():
    problem = Problem(CPU, [5, 9], [7, 20], "targets", dims=(4, 4), dtype=torch.float32)
    mask = FlatMask(targets=True, num_targets=problem.options["mask"].num_targets, num_contexts=1)
    call = problem.cu_q, problem.cu_k, *split_mask(mask), 0.5, 20, False, "auto"
    pages = problem.pages(16)
    paging = pages["kv_cache"].nan_to_num(), None, None, pages["page_ids"], pages["page_indptr"]
    operators = torch.ops.keen_attn
    torch.library.opcheck(operators.hstu_paged_v1, (problem.q, *paging, *call))
    torch.library.opcheck(operators.hstu_backward_v1, (problem.dout, *problem.inputs[:3], *call))
    torch.library.opcheck(
        operators.hstu_forward_v1, (*(x.requires_grad_() for x in problem.inputs[:3]), *call)
    )


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_tensors_without_data(mode):
    with mode():
        q, k, v = (torch.empty(shape, requires_grad=True) for shape in [(9, 4, 8), (11, 2, 8), (11, 2, 6)])
        out = ka.hstu_attention(q, k, v, torch.empty(3, dtype=torch.int32), scaling_seqlen=5, causal=True)
        grads = torch.autograd.grad(out.sum(), (q, k, v))
    assert [x.shape for x in (out, *grads)] == [(9, 4, 6), q.shape, k.shape, v.shape]


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_lengths(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, cu_q, cu_k):
            return ka.hstu_attention(q, k, v, cu_q, cu_k, scaling_seqlen=100, alpha=0.125, mask=ka.Targets(3))

    first, second = (Problem(CPU, lengths, mask={"mask": ka.Targets(3)}) for lengths in ([20, 9], [5, 70, 8]))
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 5
    program = torch.export.export(Layer(), first.inputs, dynamic_shapes=shapes, strict=strict)
    second.verify(program.module()(*second.inputs))


def test_a_forward_mode_derivative_is_refused():
    problem = Problem(CPU, [20], dtype=torch.float32)

    def attend(q):
        return ka.hstu_attention(q, *problem.inputs[1:], **problem.keywords)

    with pytest.raises(ka.UnsupportedError, match="forward-mode"):
        torch.func.jvp(attend, (problem.q,), (problem.q,))


SCRIPT = """
import sys
import keen_attn as ka
assert "torch" not in sys.modules and "hstu_attention" in dir(ka)
import torch

@torch.compile(fullgraph=True, backend="eager")
def layer(x, cu):
    return ka.hstu_attention(x, x, x, cu, scaling_seqlen=1, mask=ka.Targets(1))

out = layer(torch.ones(3, 1, 1), torch.tensor([0, 3]))
torch.testing.assert_close(out.flatten(), torch.sigmoid(torch.tensor(1.0)) * torch.tensor([1, 2, 3]))
assert all(getattr(ka, name) for name in ka.__all__) and "cutlass" not in sys.modules
"""


def test_names_load_lazily_even_inside_a_compiled_function():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
