"""The adapters for other libraries, on the kernels."""

import pytest
import torch

from behaviour.compat_cudnn import *  # noqa: F403
from behaviour.compat_flex import *  # noqa: F403
from behaviour.compat_hstu import *  # noqa: F403
from behaviour.compat_kohaku import *  # noqa: F403
from behaviour.compat_xtuner import *  # noqa: F403
from compat_tools import backend_of_site, impose_function  # noqa: F401
from hstu_problems import Problem
from keen_attn.compat import cudnn
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def site():
    return GPU


@pytest.mark.parametrize("form", ["stream", "handle", "CUstream", "legacy"])
def test_cudnn_reads_its_mask_on_the_given_stream(form):
    from cuda.bindings.driver import CUstream

    problem = Problem(GPU, [70, 200], mask="full")
    func = impose_function(problem)
    late = torch.zeros_like(func)
    rest = 200, 200, (-1, -1), 0.125, 100, late
    cudnn.hstu_attention_forward(*problem.inputs, *rest)  # compiling would outlast the delay below
    stream = torch.cuda.default_stream() if form == "legacy" else torch.cuda.Stream()
    handle = stream.cuda_stream
    given = {"stream": stream, "handle": handle, "CUstream": CUstream(handle), "legacy": 0}[form]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        late.copy_(func)
    with torch.cuda.stream(torch.cuda.Stream()):
        (out,) = cudnn.hstu_attention_forward(*problem.inputs, *rest, stream=given)
        grads = cudnn.hstu_attention_backward(problem.dout, *problem.inputs, *rest, stream=given)
    stream.synchronize()
    problem.verify(out, *grads)
