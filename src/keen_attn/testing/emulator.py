"""Blackwell kernels for a Hopper: their PTX is rewritten, joined to `runtime.cu` and assembled for sm_90a.

Tensor memory and its products become software. TMA, barriers and the warps' roles run on the hardware.
"""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keen_attn.errors import UnsupportedError
from keen_attn.runtime.cache import logger
from keen_attn.runtime.compile import Spec
from keen_attn.runtime.targets import HOPPER
from keen_attn.testing.rewrite import Options, rewrite

_FOLDER = Path(__file__).parent
_TOOLS = "nvcc", "ptxas"


@dataclass(frozen=True)
class Emulated:
    """A `Translated` spec. Its fields keep its binaries apart from all others in the cache."""

    spec: Spec
    arch: str
    options: Options
    emulator: str  # a digest of this package and of its tools' versions

    def build(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self.spec.build()

    def assemble(self, ptx: str) -> bytes:
        return assemble(ptx, self.options)

    def __str__(self) -> str:
        return f"{self.spec} of {self.arch}, emulated,"


def emulated(spec: Spec, arch: str) -> Emulated:
    """What a Hopper loads in the place of a spec for `arch`."""
    defaults = Options()
    options = Options(
        _setting("KEEN_ATTN_EMULATOR_TIMEOUT_S", defaults.timeout_s, 1),
        _setting("KEEN_ATTN_EMULATOR_STALL_MS", defaults.stall_ms, 0),
    )
    result = Emulated(spec, arch, options, _identity())
    _announce(arch)
    return result


def assemble(ptx: str, options: Options) -> bytes:
    """From Blackwell's PTX to a cubin for Hopper with the same entry points."""
    with tempfile.TemporaryDirectory(prefix="keen-attn-") as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(rewrite(ptx, _runtime_ptx(), options))
        _run("ptxas", f"-arch={HOPPER}", source, "-o", cubin)
        return cubin.read_bytes()


def missing_tools() -> str | None:
    """Say what the emulator lacks, or return None."""
    if missing := [name for name in _TOOLS if not _find(name)]:
        return (
            f"emulating Blackwell needs the CUDA toolkit's {' and '.join(missing)}, on PATH or in "
            "$CUDA_HOME/bin: install the toolkit, or unset KEEN_ATTN_ARCH"
        )
    return None


def _find(tool: str) -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which(tool) or (shutil.which(tool, path=Path(home, "bin")) if home else None)


def _run(tool: str, *arguments: str | Path) -> str:
    if not (program := _find(tool)):
        raise UnsupportedError(missing_tools())
    result = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"the Blackwell emulator's {tool} failed:\n{result.stderr[:4000]}")
    return result.stdout


def _setting(name: str, default: int, least: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or not least <= int(text) < 2**31:
        raise ValueError(f"{name} must be a whole number from {least}, got {text!r}")
    return int(text)


@functools.cache
def _identity() -> str:
    sources = [path.read_bytes() for path in sorted([*_FOLDER.glob("[!.]*.py"), _FOLDER / "runtime.cu"])]
    versions = [_run(tool, "--version") for tool in _TOOLS]
    return hashlib.sha256(ascii((sources, versions)).encode()).hexdigest()


@functools.cache
def _runtime_ptx() -> str:
    with tempfile.TemporaryDirectory(prefix="keen-attn-") as folder:
        source, output = _FOLDER / "runtime.cu", Path(folder, "runtime.ptx")
        # Without relocatable code, routines that no kernel of this file calls would be dropped.
        _run("nvcc", "-std=c++17", f"-arch={HOPPER}", "-rdc=true", "-ptx", source, "-o", output)
        return output.read_text()


@functools.cache
def _announce(arch: str) -> None:
    logger.warning(
        "keen-attn: emulating the kernels of %s on this Hopper, as KEEN_ATTN_ARCH asks. "
        "That is for tests: it is slow.",
        arch,
    )
