"""The choice of backend, with a made-up GPU and a made-up family of kernels."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import keen_attn as ka
from hstu_problems import CPU, Problem
from keen_attn.ops import backends
from keen_attn.runtime import devices

ON_GPU = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0), get_device=lambda: 0)
HOPPER = devices.Device("sm_90a", 132)


def unsupported(target, *reasons):
    return list(reasons)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(backends, "describe", lambda index: HOPPER)
    monkeypatch.setattr(backends, "is_capturing", lambda device: False)
    monkeypatch.setattr(backends.compiler, "missing_toolchain", lambda: None)
    monkeypatch.setattr(backends, "_warned", set())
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
    monkeypatch.setattr(backends.compiler, "missing_toolchain", lambda: "install the DSL")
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
    properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=84)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    assert devices.describe.__wrapped__(0) == (target, 84)
