"""The probe with the real toolchain."""

import contextlib

import pytest
import torch

from keen_attn.runtime import probe
from keen_attn.runtime.compile import missing_toolchain
from keen_attn.runtime.devices import Device

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where no kernel can load")
def test_the_runtimes_error_becomes_the_reason(monkeypatch):
    monkeypatch.setattr(probe, "describe", lambda index: Device("sm_90a", 132, "sm_90a"))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    reason = probe.unusable_gpu.__wrapped__(0)
    assert "cannot load CuTe DSL's kernels for sm_90a" in reason and "cudaError" in reason
