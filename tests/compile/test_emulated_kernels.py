"""What the emulator makes of a Blackwell kernel, as far as that shows with no GPU."""

import re

import pytest
import torch

import disassembly
from attention_specs import hstu_spec
from keen_attn.kernels.launch.program import Program
from keen_attn.runtime.compile import missing_toolchain, object_code
from keen_attn.testing.emulator import emulated, missing_tools

PROBLEM = missing_toolchain() or missing_tools()
pytestmark = pytest.mark.skipif(bool(PROBLEM), reason=str(PROBLEM))


def test_a_hopper_could_launch_it(tmp_path):
    spec = emulated(Program(hstu_spec(torch.bfloat16, 64, 64, "band", arch="sm_100a")), "sm_100a")
    code, path = object_code(spec, "sm_90a"), tmp_path / "kernel.cubin"
    [cubin] = disassembly.cubins(code)
    path.write_bytes(cubin)
    listing = disassembly.run_tool("nvdisasm", "--print-code", path)
    assert ".target\tsm_90a\n" in listing and "USETMAXREG" not in listing
    assert all(f"emu_{name}" in listing for name in ("alloc", "mma", "commit", "transfer", "after_poll"))

    usage = disassembly.run_tool("cuobjdump", "--dump-resource-usage", path)
    kernels = re.findall(r"Function (\S+):\s+REG:(\d+)", usage)
    [registers] = [int(count) for name, count in kernels if "_sweep_" in name]
    assert registers * 512 <= 2**16
    host_code = code.replace(cubin, b"")
    assert b"launch shared memory exceeds" not in host_code
