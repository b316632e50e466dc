"""What names a kernel, and when it is compiled. A recorder stands in for the compiler."""

import importlib.metadata
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from unittest.mock import Mock

import pytest

from keen_attn.errors import UnsupportedError
from keen_attn.runtime import compile, dsl


@dataclass(frozen=True)
class Tile:
    rows: int = 64
    hidden: int = field(default=0, repr=False)


@dataclass(frozen=True)
class Spec:
    tile: object = Tile()
    sizes: tuple = (1, 2)

    def build(self):
        return self, ()


@dataclass(frozen=True)
class OtherSpec(Spec):
    pass


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The specs and targets that reached the compiler."""
    calls = []

    def compile_object(build, target, symbol):
        calls.append((build()[0], target))
        return symbol.encode()

    monkeypatch.setenv("KEEN_ATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(dsl, "compile_object", compile_object)
    monkeypatch.setattr(dsl, "load_object", lambda code, symbol: lambda: code)
    monkeypatch.setattr(dsl, "identity", lambda: ("4.8.1",))
    monkeypatch.setattr(compile, "missing_toolchain", lambda: None)
    monkeypatch.setattr(compile, "_loaded", {})
    monkeypatch.setattr(compile, "KERNELS", tmp_path / "package" / "kernels")
    (compile.KERNELS / "sm90").mkdir(parents=True)
    edit_source("first")
    monkeypatch.setattr(compile, "_source_at_import", compile._source_digest())
    return calls


def edit_source(text):
    (compile.KERNELS / "sm90" / "kernel.py").write_text(text)


def test_every_field_the_class_and_the_target_are_in_the_key(compiled):
    specs = [Spec(), OtherSpec(), Spec(Tile(128)), Spec(Tile(hidden=1)), Spec(sizes=(12,)), Spec("Tile")]
    wanted = [(spec, target) for spec in specs for target in ("sm_90a", "sm_80")]
    for spec, target in wanted * 2:
        compile.precompile(spec, target)
    assert compiled == wanted


def test_the_toolchain_and_the_source_are_in_the_key(compiled, monkeypatch):
    compile.precompile(Spec(), "sm_90a")
    monkeypatch.setattr(dsl, "identity", lambda: ("4.8.2",))
    compile.precompile(Spec(), "sm_90a")
    edit_source("second")
    monkeypatch.setattr(compile, "_source_at_import", compile._source_digest())
    compile.precompile(Spec(), "sm_90a")
    assert len(compiled) == 3


def test_a_kernel_compiled_after_an_edit_is_not_stored_under_the_old_source(compiled):
    edit_source("second")
    compile.precompile(Spec(), "sm_90a")
    edit_source("first")
    compile.precompile(Spec(), "sm_90a")
    assert len(compiled) == 2


def test_threads_share_one_function_and_one_log_line(compiled, caplog):
    together = threading.Barrier(8)

    def load(_):
        together.wait()
        return compile.load(Spec(), "sm_90a")

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(load, range(8)))) == 1
    assert len(compiled) == 1
    assert [(r.name, r.message) for r in caplog.records] == [
        ("keen_attn", f"keen-attn: compiling {Spec()} for sm_90a")
    ]


@pytest.mark.parametrize("value", [object(), [1], (1, {2}), Tile])
def test_a_spec_holds_plain_values(compiled, value):
    with pytest.raises(TypeError, match="frozen dataclass"):
        compile.precompile(Spec(value), "sm_90a")


@pytest.mark.parametrize("target", ["90", "sm90", "../sm_90a", ""])
def test_a_malformed_target(compiled, target):
    with pytest.raises(ValueError, match="target is"):
        compile.precompile(Spec(), target)


def test_compiling_without_a_toolchain(monkeypatch):
    monkeypatch.setattr(compile, "missing_toolchain", lambda: "nvidia-cutlass-dsl is not installed")
    with pytest.raises(UnsupportedError, match="not installed"):
        compile.load(Spec(), "sm_90a")


@pytest.mark.parametrize(
    ("platform", "version", "expected"),
    [
        ("linux", "4.8.0", None),
        ("linux", "4.9.1", None),
        ("linux", None, "nvidia-cutlass-dsl is not installed: run pip install 'nvidia-cutlass-dsl>="),
        ("linux", "4.7.1", "4.7.1 is outside the tested range: run pip install"),
        ("linux", "4.10.0", "4.10.0 is outside the tested range"),
        ("darwin", "4.8.1", "needs Linux"),
    ],
)
def test_missing_toolchain(monkeypatch, platform, version, expected):
    def installed(name):
        if name == "nvidia-cutlass-dsl" and version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return version if name == "nvidia-cutlass-dsl" else "0.1.16"

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(dsl.importlib.metadata, "version", installed)
        patch.setattr(dsl.importlib.util, "find_spec", lambda name: name)
        problem = dsl.missing_toolchain.__wrapped__()
    assert problem is None if expected is None else expected in problem


def test_a_toolchain_that_the_driver_cannot_run(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dsl, "missing_toolchain", lambda: None)
        patch.setattr(dsl.importlib, "import_module", Mock(side_effect=RuntimeError("update the driver")))
        problem = dsl.unusable_toolchain.__wrapped__()
    assert problem == "CuTe DSL cannot be imported: update the driver"


def test_the_checked_ranges_are_the_declared_ones(pytestconfig):
    declared = (pytestconfig.rootpath / "pyproject.toml").read_text()
    for name, (_, tested) in dsl.REQUIRED.items():
        assert f'"{name}{tested};' in declared


def test_asking_for_the_toolchain_does_not_import_it():
    script = """
import sys
from keen_attn.runtime.compile import missing_toolchain
missing_toolchain()
assert not {"cutlass", "tvm_ffi"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
