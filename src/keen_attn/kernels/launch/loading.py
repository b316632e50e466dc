"""From a spec to its callable kernel on a device."""

from collections.abc import Callable
from typing import Any

from keen_attn.kernels.launch.program import Program
from keen_attn.kernels.specs import KernelSpec
from keen_attn.kernels.specs.attention import AttentionSpec
from keen_attn.runtime import compile as compiler
from keen_attn.runtime.devices import Device

_loaded: dict[tuple[int, Device], tuple[KernelSpec, Callable[..., Any]]] = {}


def runnable(spec: KernelSpec, device: Device) -> compiler.Spec:
    """What to compile for a spec of the device's `arch`."""
    if not (device.emulates and isinstance(spec, AttentionSpec) and spec.blackwell):
        return Program(spec)
    from keen_attn.testing.emulator import emulated

    return emulated(Program(spec), device.arch)


def load(spec: KernelSpec, device: Device) -> Callable[..., Any]:
    """Hashing a spec would walk all its sweeps. The launchers keep theirs, so its identity serves as well."""
    if (found := _loaded.get((id(spec), device))) is None:
        found = _loaded[id(spec), device] = spec, compiler.load(runnable(spec, device), device.target)
    return found[1]
