"""The choice of backend, with a made-up GPU and a made-up family of kernels."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import keen_attn as ka
from hstu_problems import Problem
from keen_attn.masks import FlatMask
from keen_attn.ops import backends, hstu_dispatch
from keen_attn.runtime import devices
from sites import CPU

ON_GPU = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0), get_device=lambda: 0)
HOPPER = devices.Device("sm_90a", 132, "sm_90a")


def unsupported(target, *reasons):
    return list(reasons)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(backends, "describe", lambda index: HOPPER)
    monkeypatch.setattr(backends, "is_capturing", lambda device: False)
    monkeypatch.setattr(backends, "unusable_gpu", lambda index: None)
    monkeypatch.setattr("keen_attn.errors._warned", set())
    backends._examine.cache_clear()
    yield
    backends._examine.cache_clear()


def test_a_kernel_is_taken_unless_torch_is_asked_for(gpu):
    choices = [backends.choose(backend, ON_GPU, unsupported) for backend in ("auto", "cute", "torch")]
    assert choices == [HOPPER, HOPPER, None]


def test_auto_warns_once_for_each_reason(gpu):
    with pytest.warns(ka.FallbackWarning) as caught:
        for reasons in (["wide", "fp32"], ["wide", "fp32"], ["wide", "old"]):
            assert backends.choose("auto", ON_GPU, unsupported, *reasons) is None
    assert [str(warning.message).split()[-1] for warning in caught] == ["wide", "fp32", "old"]


def test_cute_gives_every_reason(gpu, monkeypatch):
    monkeypatch.setattr(backends, "unusable_gpu", lambda index: "install the DSL")
    with pytest.raises(ka.UnsupportedError, match="wide; fp32; install the DSL"):
        backends.choose("cute", ON_GPU, unsupported, "wide", "fp32")


def test_a_capture_takes_kernels_only(gpu, monkeypatch):
    monkeypatch.setattr(backends, "is_capturing", lambda device: True)
    assert backends.choose("auto", ON_GPU, unsupported) == HOPPER
    with pytest.raises(ka.UnsupportedError, match="cannot capture.*wide"):
        backends.choose("auto", ON_GPU, unsupported, "wide")
    with pytest.raises(ka.UnsupportedError, match="cannot capture"):
        backends.choose("torch", ON_GPU, unsupported)


def test_on_the_cpu_auto_is_silent_and_cute_is_refused():
    problem = Problem(CPU, [20])
    with warnings.catch_warnings():
        warnings.simplefilter("error", ka.FallbackWarning)
        problem.check(backend="auto")
    with pytest.raises(NotImplementedError, match="inputs are on cpu"):
        problem.forward(backend="cute")


@pytest.mark.parametrize(
    ("major", "minor", "target"), [(8, 6, "sm_86"), (9, 0, "sm_90a"), (10, 0, "sm_100a")]
)
def test_target_names(monkeypatch, major, minor, target):
    monkeypatch.delenv("KEEN_ATTN_ARCH", raising=False)
    properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=84)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    assert devices.describe.__wrapped__(0) == (target, 84, target)


@pytest.mark.parametrize(
    ("major", "text", "arch"),
    [(9, "sm_120", "sm_120a"), (9, "8.0", "sm_80"), (8, "sm_89", "sm_89"), (9, "", "sm_90a")]
    + [(8, "sm_90", None), (10, "sm_90", None), (12, "sm_80", None), (8, "sm_120", None), (9, "ada", None)],
)
def test_a_gpu_borrows_only_kernels_that_it_can_run(monkeypatch, major, text, arch):
    properties = SimpleNamespace(major=major, minor=0, multi_processor_count=84)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setenv("KEEN_ATTN_ARCH", text)
    if arch:
        assert devices.describe.__wrapped__(0).arch == arch
    else:
        with pytest.raises(ValueError, match=f"KEEN_ATTN_ARCH is '{text}', but .* kernels of .*sm_86"):
            devices.describe.__wrapped__(0)


@pytest.fixture
def launches(monkeypatch):
    """Send HSTU calls to the kernels' side, and record them there."""
    calls = []
    monkeypatch.setattr(backends, "_find", lambda *arguments: HOPPER)

    def prepare(device, variant, like, options):
        return lambda tensors: calls.append(tensors | {"options": options})

    monkeypatch.setattr(hstu_dispatch.kernels, "prepare", prepare)
    return calls


def test_kernels_get_the_callers_own_tensors(launches):
    problem = Problem(CPU, [20], mask={"causal": True, "window": (2**31, 9)})
    pages = problem.pages(16)
    out, (dq, dk, dv), paged = problem.forward(), problem.backward(), problem.paged(pages)
    given = vars(problem) | {
        "dq": dq,
        "dk": dk,
        "dv": dv,
        "cu_seqlens_q": problem.cu_q,
        "cu_seqlens_k": problem.cu_k,
    }
    expected = given | {"out": out}, given, given | pages | {"out": paged}
    for call, tensors in zip(launches, expected, strict=True):
        options = call.pop("options")
        assert all(x is tensors[name] for name, x in call.items())
        assert (options.mask, options.alpha, options.scaling_seqlen) == (FlatMask(right=0), 0.125, 100)


def test_either_switch_asks_kernels_for_determinism(launches):
    problem = Problem(CPU, [20])
    problem.backward()
    problem.backward(deterministic=True)
    torch.use_deterministic_algorithms(True)
    try:
        problem.backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert [call["options"].deterministic for call in launches] == [False, True, True]


def test_kernel_calls_read_metadata_only_on_request(launches, monkeypatch):
    problem = Problem(CPU, [20])
    problem.cu_q[1] = 21
    problem.forward()
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match="cu_seqlens_q must end within"):
        problem.forward()
    assert len(launches) == 1
