"""The runtime with the real compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import disassembly
import sass
from keen_attn.runtime import compile
from tiny_kernels import HostFill, NeedsHopper, Products

pytestmark = pytest.mark.skipif(bool(compile.missing_toolchain()), reason=str(compile.missing_toolchain()))


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEN_ATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile, "_loaded", {})


def run(script, **environment):
    """Run a script in a new process, and return the library's lines on its stderr."""
    header = "from tiny_kernels import *\nfrom keen_attn.runtime.compile import *\n"
    result = subprocess.run(
        [sys.executable, "-c", header + script],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [line for line in result.stderr.splitlines() if line.startswith("keen-attn")]


def test_loaded_functions_run_at_any_length_and_stay_apart():
    two, three = (compile.load(HostFill(value), "sm_90a") for value in (2, 3))
    for length in (1, 5):
        a, b = torch.zeros(2, length)
        two(a)
        three(b)
        assert a.tolist() == [2] * length and b.tolist() == [3] * length


def test_a_second_process_compiles_nothing():
    script = "load(Products(), 'sm_90a')"
    assert run(script) == [f"keen-attn: compiling {Products()} for sm_90a"]
    assert run(script) == []


def test_a_damaged_object_is_compiled_again(tmp_path):
    compile.precompile(HostFill(4), "sm_90a")
    [entry] = tmp_path.rglob("*.o")
    entry.write_bytes(entry.read_bytes()[:1000])
    data = torch.zeros(1)
    compile.load(HostFill(4), "sm_90a")(data)
    assert data.item() == 4


def test_the_target_overrides_the_environment_for_our_kernels_only(caplog):
    script = """
precompile(NeedsHopper(), "sm_90a")
import cutlass
assert cutlass.cutlass_dsl.CuTeDSL._get_dsl().get_arch_enum() == cutlass.Arch.sm_80
"""
    run(script, CUTE_DSL_ARCH="sm_80")
    assert sass.kernels(NeedsHopper(), "sm_90a")
    assert not caplog.messages


def test_one_process_compiles_for_several_targets(tmp_path):
    for target in ("sm_80", "sm_90a", "sm_100a"):
        [cubin] = disassembly.cubins(compile.object_code(Products(), target))
        (tmp_path / "kernel.cubin").write_bytes(cubin)
        assert f".target\t{target}\n" in disassembly.run_tool("nvdisasm", tmp_path / "kernel.cubin")


def test_an_unknown_target():
    with pytest.raises(ValueError, match="target is 'sm_12345'"):
        compile.precompile(Products(), "sm_12345")


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="needs a CPU with AVX")
def test_the_launcher_does_not_use_this_cpus_extensions():
    vzeroupper = bytes.fromhex("c5f877")  # ends every function that used an AVX register
    code = compile.object_code(Products(), "sm_90a")
    [cubin] = disassembly.cubins(code)
    assert vzeroupper not in code.replace(cubin, b"")
