"""The first-use check on a made-up Blackwell, with stand-ins for its kernels and its process."""

import multiprocessing
import re
import time
import warnings
from types import SimpleNamespace

import pytest
import torch

import keen_attn as ka
from hstu_problems import Problem
from keen_attn import cli
from keen_attn.cli import bench, check, report, site
from keen_attn.first_use import gate, process, verdicts
from keen_attn.first_use.trial import Gpu, Verdict
from keen_attn.kernels.launch import attention, hstu, softmax
from keen_attn.ops import backends, repeats
from keen_attn.runtime.devices import Device
from sites import CPU

B200 = Device("sm_100a", 148, "sm_100a")
PASSED, FAILED = Verdict("passed", "small errors"), Verdict("failed", "a large error")
UNDECIDED = Verdict("undecided", "out of memory")


@pytest.fixture
def world(monkeypatch, tmp_path):
    """`checked` lists the trials that were run, and `ran` whether each launch was of a Blackwell kernel."""
    world = SimpleNamespace(device=B200, driver="580", capturing=False, checked=[], ran=[])
    world.verdict = lambda trial: PASSED

    def run_check(trial, index, gpu):
        world.checked.append(trial)
        return world.verdict(trial)

    def load(spec, device):
        assert device.target == world.device.target
        return lambda *_: world.ran.append(
            "emulated" if device.emulates and spec.blackwell else spec.blackwell
        )

    def restart():
        """As a new process would."""
        repeats.forget()
        monkeypatch.setattr(gate, "_choices", {})
        monkeypatch.setattr(verdicts, "_met", {})
        monkeypatch.setattr("keen_attn.errors._warned", set())

    monkeypatch.setenv("KEEN_ATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv(process.SWITCH, raising=False)
    monkeypatch.setattr(process, "check", run_check)
    monkeypatch.setattr(verdicts, "identify", lambda index: Gpu("B200", *world.device, world.driver))
    monkeypatch.setattr(verdicts, "cache_folder", lambda: "toolchain")
    monkeypatch.setattr(gate, "_index", lambda q: 0)
    monkeypatch.setattr(gate, "is_capturing", lambda device: world.capturing)
    monkeypatch.setattr(backends, "_find", lambda *_: world.device)
    monkeypatch.setattr(attention, "load", load)
    world.restart = restart
    restart()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ka.FallbackWarning)
        yield world


def attend(backend="auto", training=False, dim=64, **options):
    q = torch.zeros(1, 2, 20, dim, dtype=torch.bfloat16, requires_grad=training)
    return ka.attention(q, q, q, backend=backend, **options)


def falls_back(reason):
    return pytest.warns(ka.FallbackWarning, match=f"warp-level kernels: .*{reason}")


def test_a_kernel_that_passes_is_checked_once_for_all_processes(world):
    for _ in range(2):
        attend(), attend("cute"), attend(dim=40, causal=True)
        world.restart()
    assert world.checked == [softmax.variant_of(torch.bfloat16, 64, 64, "band")]
    assert world.ran == [True] * 6


def test_a_failure_is_remembered_and_only_auto_falls_back(world):
    world.verdict = lambda trial: FAILED
    for _ in range(2):
        with falls_back("failed its first-use check .a large error") as caught:
            attend(), attend()
        assert len(caught) == 1
        with pytest.raises(ka.UnsupportedError, match="backend='cute'.*softmax forward.*a large error"):
            attend("cute")
        world.restart()
    assert len(world.checked) == 1 and world.ran == [False] * 4


@pytest.mark.parametrize("verdict", [PASSED, FAILED], ids=lambda verdict: verdict.outcome)
def test_each_hstu_kernel_has_a_verdict_of_its_own(world, verdict):
    warnings.simplefilter("ignore", ka.FallbackWarning)
    world.verdict = lambda trial: verdict
    band, targets = (Problem(CPU, [20], mask=mask, dtype=torch.bfloat16) for mask in ("causal", "groups"))
    band.forward(backend="auto"), band.forward(backend="auto"), band.backward(backend="auto")
    targets.forward(backend="auto")
    for beside in (False, True):
        targets.paged(targets.pages(16, beside=beside), backend="auto")
    assert [(x.mask, x.backward, x.page_size, x.beside) for x in world.checked] == [
        ("band", False, 0, False),
        ("band", True, 0, False),
        ("targets", False, 0, False),
        ("targets", False, 16, False),
        ("targets", False, 16, True),
    ]
    assert world.ran == [verdict is PASSED] * 6


def test_a_softmax_forward_goes_where_its_backward_must(world):
    world.verdict = lambda trial: FAILED if trial.backward else PASSED
    attend()
    with falls_back("softmax backward"):
        attend(training=True).sum().backward()
    assert world.ran == [True, False, False]


def test_no_check_starts_in_a_capture(world):
    world.capturing = True
    with pytest.raises(ka.UnsupportedError, match="once before capturing"):
        attend("cute", training=True)
    with falls_back("once before capturing"):
        out = attend(training=True)
    assert not world.checked

    world.capturing = False
    attend("cute", training=True)
    out.sum().backward()  # the kernels have passed by now, but its forward was not theirs
    world.restart()
    world.capturing = True
    attend(training=True)
    assert len(world.checked) == 2 and world.ran == [False, True, False, True]


def test_what_is_not_the_kernels_fault_is_tried_again(world):
    world.verdict = lambda trial: UNDECIDED
    with falls_back("could not be run .out of memory"):
        attend(), attend()
    with pytest.raises(ka.UnsupportedError, match="could not be run"):
        attend("cute")
    world.restart()
    world.verdict = lambda trial: PASSED
    attend()
    assert len(world.checked) == 3 and world.ran == [False, False, True]


def test_a_verdict_holds_for_one_gpu_driver_toolchain_and_source(world, monkeypatch):
    changes = [
        lambda: None,
        lambda: setattr(world, "driver", "590"),
        lambda: setattr(world, "device", Device("sm_103a", 148, "sm_103a")),
        lambda: monkeypatch.setattr(verdicts, "cache_folder", lambda: "another"),
        lambda: monkeypatch.setattr(verdicts, "_own_source", lambda: [b"edited"]),
    ]
    for count, change in enumerate(changes, 1):
        change()
        world.restart()
        attend()
        assert len(world.checked) == count


def test_without_a_cache_each_process_checks_once(world, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KEEN_ATTN_CACHE_DIR", str(tmp_path / "file/cache"))
    for count in (1, 2):
        attend(), attend("cute")
        assert len(world.checked) == count
        world.restart()
    assert all(world.ran)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_ranks_that_share_a_cache_check_once(world, tmp_path):
    context = multiprocessing.get_context("fork")
    together, checks = context.Barrier(4), context.Value("i")

    def slow(trial):
        with checks.get_lock():
            checks.value += 1
        time.sleep(0.3)
        return FAILED

    def rank(index):
        together.wait()
        assert verdicts.obtain(hstu.variant_of(torch.float16, 64, 64, "band"), index) == FAILED

    world.verdict = slow
    ranks = [context.Process(target=rank, args=(index,)) for index in range(4)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(30)
    assert [each.exitcode for each in ranks] == [0] * 4 and checks.value == 1


@pytest.mark.parametrize(
    ("device", "switch", "ran"),
    [
        (B200, "0", True),
        (B200._replace(arch="sm_120a"), "", False),
        (Device("sm_90a", 132, "sm_90a"), "", False),
        (Device("sm_90a", 132, "sm_100a"), "", "emulated"),
    ],
)
def test_where_nothing_is_checked(world, monkeypatch, device, switch, ran):
    monkeypatch.setenv(process.SWITCH, switch)
    monkeypatch.setattr("keen_attn.testing.emulator._identity", lambda: "no tools")
    world.device = device
    attend()
    assert not world.checked and world.ran == [ran]


@pytest.mark.parametrize("command", [check, bench], ids=["check", "bench"])
def test_the_report(world, command, monkeypatch, capsys, tmp_path):
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(command, "find_device", lambda name: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "B200")
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(report, "driver_version", lambda: "580.1, for CUDA 13.0")
    for module in (site, report):
        monkeypatch.setattr(module, "describe", lambda index: B200)
    monkeypatch.setattr(site, "unusable_gpu", lambda index: None)
    cases = {name: lambda n, _, make=make: make(n, torch.device("cpu")) for name, make in check.CASES.items()}
    monkeypatch.setattr(command, "CASES", cases)
    monkeypatch.setattr(check, "_error", lambda got, want: 0.0)
    monkeypatch.setattr(bench, "_milliseconds", lambda call: 1.0)

    world.verdict = lambda trial: FAILED if trial.softmax and trial.backward else PASSED
    attend(dim=256)  # another program's
    world.restart()
    line = [command.__name__.split(".")[-1], "--length", "16", "--operators", "hstu", "softmax"]
    with falls_back("softmax backward"):
        assert cli.main(line) == 1
    text = capsys.readouterr().out
    for expected in (
        r"^torch \d",
        "^GPU: B200, sm_100a, 148 SMs\nDriver: 580.1, for CUDA 13.0$",
        "^Kernels, as on sm_100a: Blackwell for hstu, softmax$",
        "softmax .*cute.*warp-level kernels stood in",
        r"^passed +softmax forward \(bfloat16, 256/256, band mask\): small errors$",
        r"^failed +softmax backward \(bfloat16, 128/128, band mask\): a large error$",
    ):
        assert re.search(expected, text, re.MULTILINE), text
    assert text.count("stood in") == 1 and str(tmp_path) not in text

    world.restart()
    world.verdict = lambda trial: PASSED
    if command is check:
        assert cli.main([*line, "--recheck"]) == 0
