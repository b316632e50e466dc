"""The process of a first-use check and its problems, with stand-ins for the kernels."""

import itertools
import json
import signal

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from keen_attn.cli import scores
from keen_attn.cli import trial as child
from keen_attn.cli import trial_problems as problems
from keen_attn.cli.catalog import KERNELS, Sizes
from keen_attn.first_use import process
from keen_attn.first_use.trial import Gpu
from keen_attn.kernels.launch import hstu, softmax
from keen_attn.kernels.launch.attention import make_spec
from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime.targets import BLACKWELL

TRIAL, GPU = hstu.variant_of(torch.bfloat16, 64, 64, "band"), Gpu("made up", "sm_100a", 148, "sm_100a", "580")
START = "import json, os, sys; print('started', file=open(json.loads(sys.argv[1])[3], 'a'), flush=True)\n"


def verdict_of(monkeypatch, program):
    monkeypatch.setattr(process, "_PROGRAM", program)
    return process.check(TRIAL, 0, GPU)


def with_kernel(monkeypatch, prepare):
    """The real child, with that text as the body of its preparation."""
    stand_in = f"import time\ndef prepare(*_): {prepare}\ntrial._prepare = prepare\ntrial.main"
    monkeypatch.setattr(process, "_KERNEL_LIMIT", 1)
    return verdict_of(monkeypatch, process._PROGRAM.replace("; trial.main", f"\n{stand_in}"))


def test_compiling_does_not_count_as_a_hang(monkeypatch):
    prepare = "time.sleep(1.2); return lambda: trial.Verdict('passed', 'right')"
    assert with_kernel(monkeypatch, prepare) == ("passed", "right")


def test_a_hang_outside_python_fails_even_if_the_parent_ignores_alarms(monkeypatch):
    previous = signal.signal(signal.SIGALRM, signal.SIG_IGN)
    try:
        verdict = with_kernel(monkeypatch, "import ctypes; return lambda: ctypes.PyDLL(None).sleep(50)")
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert verdict == ("failed", "it did not end within 1 s")


def test_a_child_that_cannot_have_the_gpu_decides_nothing():
    outcome, detail = process.check(TRIAL, 0, GPU)
    assert outcome == "undecided" and "process ended" not in detail


@pytest.mark.parametrize(
    ("program", "outcome", "detail"),
    [
        (START + "os.abort()", "failed", "signal 6"),
        (START + "sys.exit('a trap')", "failed", "status 1: a trap"),
        (START + "os.kill(os.getpid(), 9)", "undecided", "signal 9"),
        ("import os; os.abort()", "undecided", "signal 6"),
        ("import absent", "undecided", "No module named"),
    ],
)
def test_a_death_counts_only_if_the_kernel_may_have_caused_it(monkeypatch, program, outcome, detail):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    verdict = verdict_of(monkeypatch, no_core + program)
    assert verdict.outcome == outcome and detail in verdict.detail


def test_the_parent_has_a_limit_too(monkeypatch):
    for name, limit in (("_SETUP_LIMIT", 0), ("_KERNEL_LIMIT", 0), ("_GRACE", 0.2)):
        monkeypatch.setattr(process, name, limit)
    assert verdict_of(monkeypatch, "import time; time.sleep(50)") == (
        "undecided",
        "it was not ready to run within 0 s",
    )


def test_no_interpreter(monkeypatch, tmp_path):
    monkeypatch.setattr(process.sys, "executable", str(tmp_path / "absent"))
    assert process.check(TRIAL, 0, GPU).outcome == "undecided"


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "undecided"),
        (RuntimeError("cudaErrorMemoryAllocation"), "undecided"),
        (RuntimeError("CUDA-capable device(s) is/are busy or unavailable"), "undecided"),
        (RuntimeError("CUDA error: an illegal memory access was encountered\nadvice"), "failed"),
    ],
)
def test_errors_while_running(error, outcome):
    def run():
        raise error

    assert child._try(run).outcome == outcome


@pytest.mark.parametrize("arch", BLACKWELL)
def test_a_trial_names_the_very_kernel(arch):
    sizes = (8, 8), (100, 40), (256, 256), (192, 128), (300, 512)
    for operator, *sizes_of_kernel in itertools.product(
        ("hstu", "hstu-paged", "softmax"),
        (torch.float16, torch.bfloat16),
        sizes,
        ("band", "targets", "intervals", "boolean"),
        (16, 256),
    ):
        if not KERNELS[operator].unsupported(arch, Sizes(*sizes_of_kernel)):
            for spec in KERNELS[operator].specs(arch, Sizes(*sizes_of_kernel)):
                assert make_spec(Variant.of(json.loads(json.dumps(spec.values))), arch) == spec


SCORED = scores.changes_of(
    score_mod=lambda score, b, h, i, j: score * torch.ones(4, 4)[h, i % 4],
    mask=create_block_mask(lambda b, h, i, j: (i + j) % 5 > 0, 1, 1, 8, 8, "cpu"),
)


def test_a_trial_gives_gradients_to_the_tables_that_learn(monkeypatch):
    changes = scores.changes_of(bias=torch.zeros(5, 5, requires_grad=True))
    run, real = (
        problems.prepare(
            hstu.variant_of(torch.bfloat16, 16, 16, "band", True, changes=changes), torch.device("cpu")
        ),
        problems._call,
    )

    def halving(trial, backend, **arguments):
        results = real(trial, "torch", **arguments)
        return results | {"dtable0": results["dtable0"] / 2}

    monkeypatch.setattr(problems, "_call", halving)
    assert run() == ("failed", "dtable0 of problem 1 has an error of 5.0e-01")


def test_a_trial_whose_reference_is_not_finite_decides_nothing():
    changes = scores.changes_of(score_mod=lambda score, b, h, i, j: score.log())
    trial = softmax.variant_of(torch.bfloat16, 16, 16, "band", changes=changes)
    assert problems.prepare(trial, torch.device("cpu"))().outcome == "undecided"


@pytest.mark.parametrize(
    "trial",
    [
        hstu.variant_of(torch.bfloat16, 64, 64, "intervals", backward=True),
        hstu.variant_of(torch.bfloat16, 64, 64, "targets", page_size=16, beside=True),
        softmax.variant_of(torch.float16, 64, 64, "boolean", backward=True),
        softmax.variant_of(
            torch.bfloat16, 16, 16, "blocks", True, changes=SCORED._replace(extras=("dropout", "lse"))
        ),
        softmax.variant_of(torch.bfloat16, 16, 16, "band", changes=scores.parse("softcap+sink")),
    ],
    ids=str,
)
def test_one_wrong_row_fails(trial, monkeypatch):
    """The torch backend in 16 bits stands in for the kernel."""
    run, real, fault = problems.prepare(trial, torch.device("cpu")), problems._call, []

    def call(trial, backend, **arguments):
        results = real(trial, "torch", **arguments)
        *_, last = results.values()
        for value in fault:
            last[(-1,) * (last.ndim - 1)] += value
        return results

    monkeypatch.setattr(problems, "_call", call)
    assert run().outcome == "passed"
    for value in (0.5, torch.nan):
        fault[:] = [value]
        assert run().outcome == "failed"
