"""From a spec to its callable kernel on a device."""

import functools
from collections.abc import Callable
from typing import Any

from keen_attn.kernels.launch.program import Program
from keen_attn.kernels.specs import KernelSpec
from keen_attn.kernels.specs.attention import AttentionSpec
from keen_attn.runtime import compile as compiler
from keen_attn.runtime.devices import Device


def runnable(spec: KernelSpec, device: Device) -> compiler.Spec:
    """What to compile for a spec of the device's `arch`."""
    if not (device.emulates and isinstance(spec, AttentionSpec) and spec.blackwell):
        return Program(spec)
    from keen_attn.testing.emulator import emulated

    return emulated(Program(spec), device.arch)


@functools.cache
def load(spec: KernelSpec, device: Device) -> Callable[..., Any]:
    return compiler.load(runnable(spec, device), device.target)
