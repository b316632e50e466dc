"""Falling back when a kernel cannot load, with a made-up GPU and driver."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

import keen_attn as ka
from keen_attn.integrations import sdpa
from keen_attn.ops import backends
from keen_attn.runtime import probe
from keen_attn.runtime.devices import Device

ON_GPU = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0), get_device=lambda: 0)
HOPPER = Device("sm_90a", 132, "sm_90a")


def serves(target, *facts):
    return []


@pytest.fixture
def driver(monkeypatch):
    """Each launch raises `driver.error`, if there is one."""
    driver = SimpleNamespace(error=None, launches=0)

    def launch(stream):
        driver.launches += 1
        if driver.error:
            raise RuntimeError(driver.error)

    for module in (backends, probe, sdpa):
        monkeypatch.setattr(module, "describe", lambda index: HOPPER)
    monkeypatch.setattr(backends, "is_capturing", lambda device: False)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(probe.compiler, "unusable_toolchain", lambda: None)
    monkeypatch.setattr(probe.compiler, "load", lambda spec, target: launch)
    monkeypatch.setattr("keen_attn.errors._warned", set())
    with contextlib.ExitStack() as stack:
        for function in (probe.unusable_gpu, backends._examine):
            function.cache_clear()
            stack.callback(function.cache_clear)
        yield driver


def test_a_gpu_is_probed_once(driver):
    assert [backends.choose("auto", ON_GPU, serves, fact) for fact in range(3)] == [HOPPER] * 3
    assert driver.launches == 1


def test_a_refused_image_is_a_reason(driver):
    driver.error = "cudaErrorInvalidKernelImage"
    cause = "the driver .* cannot load .* sm_90a: cudaErrorInvalidKernelImage"
    with pytest.warns(ka.FallbackWarning, match=cause):
        assert backends.choose("auto", ON_GPU, serves) is None
    with pytest.raises(ka.UnsupportedError, match=cause):
        backends.choose("cute", ON_GPU, serves)
    assert driver.error in sdpa._gpu(ON_GPU.device)[1] and driver.launches == 1


def test_a_compiler_that_lacks_the_target_is_a_reason(driver, monkeypatch):
    def load(spec, target):
        raise ValueError("an unknown architecture")

    monkeypatch.setattr(probe.compiler, "load", load)
    with pytest.warns(ka.FallbackWarning, match="cannot build a kernel for sm_90a: an unknown"):
        assert backends.choose("auto", ON_GPU, serves) is None


def test_a_full_gpu_is_probed_again(driver):
    driver.error = "cudaErrorMemoryAllocation"
    with pytest.raises(torch.OutOfMemoryError):
        backends.choose("auto", ON_GPU, serves)
    driver.error = None
    assert backends.choose("auto", ON_GPU, serves) == HOPPER


def test_a_gpu_without_kernels_is_not_probed(driver, monkeypatch):
    monkeypatch.setattr(probe, "describe", lambda index: Device("sm_70", 80, "sm_70"))
    assert probe.unusable_gpu(0) is None and driver.launches == 0
