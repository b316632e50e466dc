"""Choosing between a GPU kernel and the torch backend."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Literal

from torch import Tensor

from keen_attn.errors import UnsupportedError, warn_once
from keen_attn.first_use.gate import admit
from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime import compile as compiler
from keen_attn.runtime.devices import Device, describe
from keen_attn.runtime.probe import unusable_gpu
from keen_attn.runtime.streams import is_capturing

Backend = Literal["auto", "cute", "torch"]

# Takes a target and a call's facts, and returns every reason why no kernel serves them.
Unsupported = Callable[..., list[str]]


def check_backend(backend: object, name: str = "backend") -> None:
    if backend not in ("auto", "cute", "torch"):
        raise ValueError(f"{name} must be 'auto', 'cute' or 'torch', got {backend!r}")


def may_run_kernel(backend: str, x: Tensor) -> bool:
    """As far as a fake tensor can tell. A forward then needs room for what kernels save."""
    return backend == "cute" or (backend == "auto" and x.is_cuda and x.itemsize == 2)


def choose(
    backend: str, x: Tensor, unsupported: Unsupported, *facts: Hashable, variant: Variant | None = None
) -> Device | None:
    """The GPU whose kernel runs a call on `x`, or None for the torch backend.

    Blackwell's kernel for a `variant` has to pass its first-use check.
    """
    device = _find(backend, x, unsupported, *facts)
    return device if device is None or variant is None else admit(device, backend, x, variant)


def _find(backend: str, x: Tensor, unsupported: Unsupported, *facts: Hashable) -> Device | None:
    if not x.is_cuda:
        if backend == "cute":
            reasons = [f"the inputs are on {x.device}, and kernels need a CUDA device"]
            raise _refusal(reasons + _obstacles("sm_90a", unsupported, facts, compiler.unusable_toolchain()))
        return None

    if backend == "torch":
        reasons = []
    else:
        device, reasons = _examine(x.get_device(), unsupported, facts)
        if not reasons:
            return device
        if backend == "cute":
            raise _refusal(reasons)
    if is_capturing(x.device):
        raise UnsupportedError(
            "the torch backend reads offsets on the host, so a CUDA graph cannot capture it"
            + "".join(f"; no kernel serves the call: {reason}" for reason in reasons)
        )
    warn_once("the slower torch backend", reasons)
    return None


@cache
def _examine(index: int, unsupported: Unsupported, facts: tuple[Hashable, ...]) -> tuple[Device, list[str]]:
    device = describe(index)
    return device, _obstacles(device.arch, unsupported, facts, unusable_gpu(index))


def _obstacles(
    target: str, unsupported: Unsupported, facts: tuple[Hashable, ...], missing: str | None
) -> list[str]:
    return unsupported(target, *facts) + ([missing] if missing else [])


def _refusal(reasons: list[str]) -> UnsupportedError:
    return UnsupportedError("backend='cute' cannot run this call: " + "; ".join(reasons))
