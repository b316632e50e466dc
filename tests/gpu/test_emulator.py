"""The Blackwell kernels through the emulator, on a Hopper.

Each case has a process of its own, since KEEN_ATTN_ARCH is read once and a report ends the CUDA context.
"""

import os
import subprocess
import sys

import pytest

from keen_attn.runtime.devices import describe
from keen_attn.testing.emulator import missing_tools

pytestmark = pytest.mark.gpu

_TRIAL = """
import torch
from keen_attn.cli import trial_problems as problems
from keen_attn.kernels.launch import hstu, softmax
print(*problems.prepare({}, torch.device("cuda", 0))())
"""
_FAULT = """
import re
from keen_attn.testing import emulator
assemble = emulator.assemble
emulator.assemble = lambda ptx, options: assemble(re.sub({!r}, {!r}, ptx), options)
"""


@pytest.fixture(autouse=True)
def hopper():
    if problem := "needs a Hopper" if describe(0).target != "sm_90a" else missing_tools():
        pytest.skip(problem)


def run(*arguments, **environment):
    environment = os.environ | {"KEEN_ATTN_ARCH": "sm_100"} | environment
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run([sys.executable, *arguments], env=environment, text=True, timeout=500, **streams)


@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
def test_check_passes_and_says_once_that_it_emulates(arch):
    line = "-m keen_attn check --backend cute --length 300 --operators hstu hstu-paged softmax"
    result = run(*line.split(), KEEN_ATTN_ARCH=arch)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count(f"emulating the kernels of {arch}a") == 1
    assert "emulated Blackwell for hstu" in result.stdout and "keen-attn: checking" not in result.stdout


@pytest.mark.parametrize(
    "trial",
    [
        'hstu.variant_of(torch.float16, 256, 256, "intervals", True)',
        'hstu.variant_of(torch.bfloat16, 64, 64, "targets", False, 16, True)',
        'softmax.variant_of(torch.float16, 64, 64, "boolean", True)',
        # Four slices: more blocks than the emulator has slots.
        'softmax.variant_of(torch.bfloat16, 512, 512, "band", True)',
    ],
    ids=str,
)
def test_the_problems_of_the_first_use_check(trial):
    output = run("-c", _TRIAL.format(trial)).stdout
    assert "passed errors up to" in output, output


def test_slow_warps_change_nothing():
    script = _TRIAL.format('softmax.variant_of(torch.bfloat16, 128, 128, "band", True)')
    output = run("-c", script, KEEN_ATTN_EMULATOR_STALL_MS="5").stdout
    assert "passed errors up to" in output, output


@pytest.mark.parametrize(
    ("pattern", "replacement", "report"),
    [
        (r"(tcgen05\.alloc.*\]), 512;", r"\1, 256;", "columns are not allocated"),
        (r"tcgen05\.wait::st\S*;", "", "before the tcgen05.wait::st"),
        (r"@one tcgen05\.commit[^;]*;", "", "still waiting at the deadline"),
    ],
    ids=["short allocation", "no wait for stores", "no commit"],
)
def test_a_planted_fault_is_reported(pattern, replacement, report, tmp_path):
    script = _FAULT.format(pattern, replacement) + _TRIAL.format(
        'hstu.variant_of(torch.bfloat16, 64, 64, "band")'
    )
    # Its own cache, since the key knows nothing of the fault.
    result = run("-c", script, KEEN_ATTN_CACHE_DIR=str(tmp_path), KEEN_ATTN_EMULATOR_TIMEOUT_S="20")
    assert result.returncode and report in result.stdout, result.stdout
