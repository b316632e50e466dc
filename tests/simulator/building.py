"""What the simulator compiles. It is all kept in the kernel cache, whose locks serve parallel workers."""

import hashlib
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from keen_attn.kernels.launch.program import Program
from keen_attn.runtime import cache, dsl
from keen_attn.runtime import compile as compiler
from simulator.errors import SimulationError

NATIVE = Path(__file__).parent / "native"
_FLAGS = "-std=c++20 -O2 -fwrapv -fno-math-errno -fno-trapping-math -fno-strict-aliasing -Wno-psabi".split()


def program(spec):
    """The tests' own specs have their own `build`."""
    return spec if hasattr(spec, "build") else Program(spec)


def ptx(spec, target):
    """The PTX of `spec`. Its object enters the kernel cache too, so `object_code` need not compile again."""
    import cutlass.cute as cute

    spec = program(spec)
    symbol, real_compile = compiler._symbol(spec, target), cute.compile
    entry = compiler._entry(symbol)

    def is_current():
        return compiler._source_digest() == compiler._source_at_import

    def make():
        with tempfile.TemporaryDirectory() as folder:

            def keeping_ptx(*arguments, options):
                return real_compile(*arguments, options=f"{options} --keep-ptx --dump-dir {folder}")

            with mock.patch.object(cute, "compile", keeping_ptx):
                code = dsl.compile_object(spec.build, target, symbol)
            cache.fetch(entry, lambda: code, keep=is_current)
            return b"".join(path.read_bytes().rstrip(b"\0") for path in Path(folder).glob("*.ptx"))

    return cache.fetch(f"{entry}.ptx", make, keep=is_current).decode()


def ptx_path(spec, target):
    return cache.directory() / f"{compiler._entry(compiler._symbol(program(spec), target))}.ptx"


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SimulationError(f"{command[0]} failed:\n{result.stderr}")


def _cached(command, sources):
    """The file that `command` makes. `{}` stands for the folder, so that checkouts share the entry."""
    digest = hashlib.sha256(repr((command, [path.read_bytes() for path in sources])).encode()).hexdigest()

    def make():
        with tempfile.TemporaryDirectory() as folder:
            _run(*(word.format(NATIVE) for word in command), "-o", f"{folder}/made")
            return Path(folder, "made").read_bytes()

    return cache.fetch(f"simulator/{digest[:24]}", make)


def interpreter(folder):
    """Link the interpreter into `folder`. Each source is cached on its own, so an edit costs seconds."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    flags = _FLAGS + ["-march=x86-64-v3"] * features.issuperset({"avx2", "fma", "bmi2", "f16c", "movbe"})
    headers = sorted(NATIVE.glob("*.h"))

    def build(source):
        code = _cached(["g++", *flags, "-fPIC", "-c", f"{{}}/{source.name}"], [source, *headers])
        Path(folder, f"{source.stem}.o").write_bytes(code)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(build, NATIVE.glob("*.cpp")))
    _run("g++", "-shared", "-Wl,-Bsymbolic", *Path(folder).glob("*.o"), "-o", f"{folder}/interpreter.so")
    return f"{folder}/interpreter.so"


def launcher(spec, target, folder):
    """Link the object of `spec` to the stand-in runtime in `folder`. Returns the library and its function."""
    import tvm_ffi.libinfo

    spec = program(spec)
    symbol = compiler._symbol(spec, target)
    Path(folder, "launcher.o").write_bytes(compiler.object_code(spec, target))
    runtime = _cached(["gcc", "-fPIC", "-c", "{}/runtime.c"], [NATIVE / "runtime.c", NATIVE / "tensor_map.h"])
    Path(folder, "runtime.o").write_bytes(runtime)
    inputs, path = [*Path(folder).glob("*.o"), tvm_ffi.libinfo.find_libtvm_ffi()], f"{folder}/{symbol}.so"
    # Bound now, since the DSL may have loaded the real runtime under the same names.
    _run("gcc", "-shared", "-Wl,-Bsymbolic,--no-undefined", *inputs, "-o", path)
    return path, symbol
