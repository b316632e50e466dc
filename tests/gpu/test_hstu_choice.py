"""Which backend serves a CUDA call, and when a kernel compiles."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import keen_attn as ka
from hstu_problems import KINDS, Problem
from sites import GPU, matmul_precision

pytestmark = pytest.mark.gpu


def test_auto_takes_the_kernel():
    problem = Problem(GPU, [300, 70])
    with warnings.catch_warnings():
        warnings.simplefilter("error", ka.FallbackWarning)
        assert torch.equal(problem.forward(backend="auto"), problem.forward())


def test_auto_falls_back_with_one_warning_a_reason(monkeypatch):
    monkeypatch.setattr("keen_attn.errors._warned", set())
    problem = Problem(GPU, [100, 30], dtype=torch.float32, dims=(288, 64))
    with pytest.warns(ka.FallbackWarning) as caught:
        problem.check(backend="auto")
        problem.check(backend="auto")
    messages = [str(warning.message) for warning in caught if warning.category is ka.FallbackWarning]
    assert len(messages) == len(set(messages)) == 2
    with pytest.raises(ka.UnsupportedError) as refusal:
        problem.forward()
    assert all(message.split(": ", 1)[1] in str(refusal.value) for message in messages)


@pytest.mark.parametrize("mask", KINDS)
def test_the_torch_backend_runs_on_the_gpu(mask):
    problem = Problem(GPU._replace(backend="torch"), [100, 0, 30, 31], [1300, 5, 30, 40], mask, heads=(4, 2))
    problem.check()
    problem.verify(problem.paged(problem.pages(16, beside=mask == "groups")))


def test_the_torch_backend_ignores_tf32():
    problem = Problem(GPU._replace(backend="torch"), [256, 256], dtype=torch.float32)
    with matmul_precision("high"):
        problem.check()
        problem.verify(problem.paged(problem.pages(16)))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_capture_refuses_the_torch_backend(backend):
    problem = Problem(GPU, [100, 30], dtype=torch.float32)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        problem.dout.zero_()  # an empty graph draws a warning
        with pytest.raises(ka.UnsupportedError, match="cannot capture"):
            problem.forward(backend=backend)


SCRIPT = """
import sys
from hstu_problems import Problem
from sites import GPU

Problem(GPU, [300, 70]).check()
print("other lengths", file=sys.stderr, flush=True)
for lengths in ([400, 90, 257], [1000, 129, 0, 640, 500]):
    Problem(GPU, lengths, scaling_seqlen=max(lengths)).check()
"""


def test_neither_a_second_process_nor_other_lengths_compile(tmp_path):
    environment = os.environ | {"KEEN_ATTN_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}

    def compilations():
        run = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return [part.count("compiling") for part in run.stderr.split("other lengths")]

    cold, other_lengths = compilations()
    assert cold > 0 and other_lengths == 0
    assert compilations() == [0, 0]
