"""The seam to CuTe DSL: is it here, which build is it, and turning a spec into an object file and back.

This is the only module that may use the DSL's private names. It imports the DSL inside functions only.
"""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

# Distribution: the module it provides, and the versions that are tested.
REQUIRED = {
    "nvidia-cutlass-dsl": ("cutlass", ">=4.8.0,<4.10"),
    "apache-tvm-ffi": ("tvm_ffi", ">=0.1.11,<0.2"),
}

# These change the generated code, so a debugging build must not be mistaken for an ordinary one.
_CODE_SETTINGS = ("COMPILER_OPT", "DEBUG", "ENABLE_ASSERTIONS", "LINEINFO")

# LLVM's name for the plainest CPU of each kind, and a feature it has: an empty list would mean this CPU's.
_BASELINE_CPUS = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}

# The DSL keeps its options and the trace in progress on one global object.
_lock = threading.RLock()


@functools.cache
def missing_toolchain() -> str | None:
    """Say why kernels cannot be built here and what to install, or return None if they can."""
    if sys.platform != "linux":
        return f"CuTe DSL needs Linux, and this is {sys.platform}"
    problems, wanted = [], []
    for name, (module, tested) in REQUIRED.items():
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            version = None
        if version is None or importlib.util.find_spec(module) is None:
            problems.append(f"{name} is not installed")
        elif not SpecifierSet(tested).contains(version, prereleases=True):
            problems.append(f"{name} {version} is outside the tested range")
        else:
            continue
        wanted.append(f"'{name}{tested}'")
    return f"{' and '.join(problems)}: run pip install {' '.join(wanted)}" if problems else None


@functools.cache
def unusable_toolchain() -> str | None:
    """The same for a machine with a GPU. It imports the DSL, which then looks at the driver."""
    if problem := missing_toolchain():
        return problem
    try:
        importlib.import_module("cutlass.cute")
    except (ImportError, OSError, RuntimeError) as error:  # the last, if no CUDA flavour suits the driver
        return f"CuTe DSL cannot be imported: {error}"
    return None


@functools.cache
def identity() -> tuple[str, ...]:
    """Everything about the toolchain that an object depends on. Python and torch leave no trace in one."""
    import cutlass

    return (
        *(f"{name} {importlib.metadata.version(name)}" for name in REQUIRED),
        # With both flavours installed, the DSL picks one by the driver as it is imported.
        f"CUDA {cutlass.CUDA_VERSION.major}.{cutlass.CUDA_VERSION.minor}",
        platform.machine(),
        *(f"{name}={os.environ.get(f'CUTE_DSL_{name}', '')}" for name in _CODE_SETTINGS),
    )


def compile_object(
    build: Callable[[], tuple[Any, tuple[Any, ...]]],
    target: str,
    symbol: str,
    assemble: Callable[[str], bytes] | None = None,
) -> bytes:
    """Compile what `build` returns for `target`, into an object file that exports `symbol`.

    With `assemble`, the object holds the cubin which that makes of the PTX, and not the DSL's own.
    """
    import cutlass
    import cutlass.cute as cute

    try:
        cutlass.Arch.from_string(target)
    except (KeyError, ValueError):
        raise ValueError(f"target is {target!r}, but must be a GPU architecture such as 'sm_90a'") from None

    settings = cutlass.cutlass_dsl.CuTeDSL._get_dsl().envar
    with _lock, tempfile.TemporaryDirectory(prefix="keen-attn-") as folder:
        options = f"--enable-tvm-ffi --gpu-arch {target}"
        if assemble:
            options += f" --keep-ptx --dump-dir {shlex.quote(folder)}"
        # --gpu-arch covers the trace alone. Instructions that `build` makes before it are checked against
        # this setting, which the DSL took from CUTE_DSL_ARCH or from the first GPU.
        previous, settings._arch = settings._arch, target
        try:
            function, arguments = build()
            compiled = cute.compile(function, *arguments, options=options)
        finally:
            settings._arch = previous
        if assemble:
            (ptx,) = Path(folder).glob("*.ptx")
            _replace_gpu_code(compiled.ir_module, assemble(ptx.read_text().rstrip("\0")))
        _use_baseline_cpu(compiled.ir_module)
        path = Path(folder, "kernel.o")
        compiled.export_to_c(object_file_path=str(path), function_name=symbol)
        return path.read_bytes()


def _replace_gpu_code(module: Any, cubin: bytes) -> None:
    """The launcher hands this constant to the driver, which takes a bare cubin as well as a fat binary."""
    from cutlass._mlir import ir

    (binary,) = (
        view.attributes
        for view in module.body.operations
        if view.operation.name == "llvm.mlir.global" and view.attributes["sym_name"].value == "kernels_binary"
    )
    with module.context:
        binary["value"] = ir.StringAttr.get(cubin)
        binary["global_type"] = ir.TypeAttr.get(ir.Type.parse(f"!llvm.array<{len(cubin)} x i8>"))
        binary["alignment"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 16)


def _use_baseline_cpu(module: Any) -> None:
    """Keep the launcher off this CPU's extensions, since machines with other CPUs may share the cache."""
    from cutlass._mlir import ir

    if platform.machine() not in _BASELINE_CPUS:
        return
    cpu, feature = _BASELINE_CPUS[platform.machine()]
    with module.context:
        for view in module.body.operations:
            if view.operation.name == "llvm.func":
                view.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                view.attributes["target_features"] = ir.Attribute.parse(
                    f'#llvm.target_features<["{feature}"]>'
                )


def load_object(code: bytes, symbol: str) -> Callable[..., Any]:
    """Link an object file into this process. The function that is returned keeps it alive."""
    import cutlass.cute as cute

    # The DSL loads only from a path. A private copy holds exactly the bytes whose checksum was verified.
    with _lock, tempfile.NamedTemporaryFile(prefix="keen-attn-", suffix=".o") as file:
        file.write(code)
        file.flush()
        return cute.runtime.load_module(file.name, enable_tvm_ffi=True)[symbol]
