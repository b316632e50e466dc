"""What `check` and `bench` print around their results, so that the whole can be pasted into a bug.

It names no host, user or path.
"""

import importlib.metadata
import os
import platform

import torch

from keen_attn import __version__
from keen_attn.cli.site import family_of, is_checked
from keen_attn.first_use import verdicts
from keen_attn.runtime import dsl
from keen_attn.runtime.devices import describe, driver_version


def print_versions() -> None:
    print(f"keen-attn {__version__}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(
        f"torch {torch.__version__}, " + (f"for CUDA {cuda}" if (cuda := torch.version.cuda) else "no CUDA")
    )
    for name in dsl.REQUIRED:
        print(name, _version(name))
    print("Toolchain:", dsl.unusable_toolchain() or "ready")


def print_setting(device: torch.device, operators: list[str]) -> None:
    """It comes first, so that it is there even if a kernel then ends the process."""
    print_versions()
    if settings := sorted(name for name in os.environ if _is_setting(name)):
        print("Settings:", *(f"{name}={os.environ[name]}" for name in settings))
    if device.type == "cuda":
        gpu = describe(device.index)
        print(f"GPU: {torch.cuda.get_device_name(device)}, {gpu.target}, {gpu.sm_count} SMs")
        print(f"Driver: {driver_version()}")
        families: dict[str, list[str]] = {}
        for operator in operators:
            families.setdefault(family_of(operator, device), []).append(operator)
        listed = (f"{family} for {', '.join(names)}" for family, names in families.items())
        print(f"Kernels, as on {gpu.arch}: {'; '.join(listed)}")
    print(flush=True)


def print_verdicts(device: torch.device) -> None:
    """Those of other programs too: the kernel that a bug is about may be none that this command runs."""
    if not is_checked(device):
        return
    found = verdicts.known(device.index)
    print("\nFirst-use checks on such a GPU:" + " none so far" * (not found))
    for trial, (outcome, detail) in sorted(found.items()):
        print(f"{outcome:11}{trial}: {detail}")
    print()


def _is_setting(name: str) -> bool:
    return name.startswith("KEEN_ATTN_") and name != "KEEN_ATTN_CACHE_DIR"


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "is not installed"
