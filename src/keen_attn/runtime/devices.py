"""The facts about a GPU that choosing and launching a kernel need."""

import contextlib
import ctypes
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from keen_attn.runtime import targets


class Device(NamedTuple):
    target: str  # the compiler's name for the architecture: "sm_80", "sm_90a"
    sm_count: int
    arch: str  # whose kernels and tiles it runs: its own, unless KEEN_ATTN_ARCH names another

    @property
    def emulates(self) -> bool:
        """Whether it is a Hopper that stands in for a Blackwell."""
        return self.target == targets.HOPPER and self.arch in targets.BLACKWELL


@cache
def describe(index: int) -> Device:
    """Describe CUDA device `index`."""
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:  # AMD's version numbers would read as NVIDIA's
        target = properties.gcnArchName
    else:
        target = targets.name_of(properties.major, properties.minor)
    return Device(target, properties.multi_processor_count, _chosen_arch(target))


@cache
def driver_version() -> str:
    """Such as "580.95.05, for CUDA 13.0". A container may bring a newer library than its host's module."""
    release, cuda = "unknown", ctypes.c_int()
    with contextlib.suppress(OSError):
        if match := re.search(r"\s(\d+\.[\d.]+)\s", Path("/proc/driver/nvidia/version").read_text()):
            release = match[1]
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    return f"{release}, for CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10}" if cuda.value else release


def _chosen_arch(target: str) -> str:
    if not (text := os.environ.get("KEEN_ATTN_ARCH")):
        return target
    arch = targets.parse(text) or text
    if not targets.can_run(target, arch):
        choices = ", ".join(name for name in targets.LIMITS if targets.can_run(target, name)) or "no GPU"
        raise ValueError(f"KEEN_ATTN_ARCH is {text!r}, but this {target} runs the kernels of {choices}")
    return arch
