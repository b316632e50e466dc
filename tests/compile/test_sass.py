"""The SASS reader must see the faults that the kernels' compile tests rule out."""

import pytest

import disassembly
import sass
from keen_attn.runtime.compile import missing_toolchain
from tiny_kernels import HostFill, Products, Staging

needs_toolchain = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))


def multiply(spec):
    return next(kernel for kernel in sass.kernels(spec, "sm_90a") if "multiply" in kernel.name)


def listing(*lines):
    return "\n".join(
        line if line.endswith(":") else f"  /*{16 * i:04x}*/  {line} ;" for i, line in enumerate(lines)
    )


@needs_toolchain
def test_reports_each_kernel_apart():
    first, second = sorted(sass.kernels(Products(), "sm_90a"), key=lambda kernel: kernel.name)
    assert "multiply" in first.name and "HMMA" in first.sass
    assert "store" in second.name and "HMMA" not in second.sass
    assert 0 < second.registers < first.registers
    assert first.stack_bytes == 0 and not first.spills_in_mma_loops


@needs_toolchain
def test_finds_a_spill_in_the_main_loop():
    kernel = multiply(Products(tiles=32))
    assert kernel.registers <= 64 and kernel.stack_bytes > 0
    assert kernel.spills_in_mma_loops and kernel.spills_in_main_loops


@needs_toolchain
def test_local_memory_after_the_loop_is_not_in_it():
    kernel = multiply(Products(lookup=True))
    assert kernel.stack_bytes >= 256 and "LDL" in kernel.sass
    assert not kernel.spills_in_mma_loops


@needs_toolchain
@pytest.mark.parametrize(("size", "too_much"), [(227 * 1024, False), (227 * 1024 + 16, True)])
def test_finds_too_much_shared_memory(size, too_much):
    try:
        [kernel] = sass.kernels(Staging(size), "sm_90a")
    except Exception as error:  # from 4.9 on, the compiler refuses it
        assert too_much and "exceeds the accessible capacity" in str(error)
    else:
        assert kernel.too_much_shared_memory == too_much


@needs_toolchain
def test_an_object_with_no_kernel_does_not_pass_for_clean():
    with pytest.raises(LookupError, match="no GPU kernel"):
        sass.kernels(HostFill(1), "sm_90a")


def test_tells_the_main_loop_from_the_loop_around_it():
    text = listing(
        "NOP",
        ".L_x_0:",
        "STL [R1], R2",
        ".L_x_1:",
        "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24",
        "@P2 LDL.64 R2, [R1]",
        "@P0 BRA `(.L_x_1)",
        "@P1 BRA `(.L_x_0)",
        "EXIT",
    )
    anywhere, innermost = disassembly.spills_in_loops(text)
    assert anywhere == ("0020 STL [R1], R2", "0050 @P2 LDL.64 R2, [R1]")
    assert innermost == anywhere[1:]


def test_a_wait_moved_to_the_end_is_not_a_loop_around_the_kernel():
    text = listing(
        "@!P0 BRA `(.L_x_1)",
        ".L_x_0:",
        "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24",
        "STL [R1], R2",
        "EXIT",
        ".L_x_1:",
        "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0",
        "@!P0 BRA `(.L_x_1)",
        "BRA `(.L_x_0)",
    )
    assert disassembly.spills_in_loops(text) == [(), ()]
