"""The emulator's rewriting, its place in the cache and its settings, with no compiler."""

import pytest
import torch

from attention_specs import hstu_spec
from keen_attn.errors import UnsupportedError
from keen_attn.kernels.launch.loading import runnable
from keen_attn.kernels.launch.program import Program
from keen_attn.runtime import compile as compiler
from keen_attn.runtime import targets
from keen_attn.runtime.devices import Device
from keen_attn.testing import emulator
from keen_attn.testing.lowerings import UnsupportedInstruction
from keen_attn.testing.rewrite import Options, rewrite

EMULATING = Device("sm_90a", 132, "sm_100a")
SPEC = hstu_spec(torch.bfloat16, 64, 64, "band", arch="sm_100a")
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64"


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.setattr(emulator, "_run", lambda *_: "13.0")
    monkeypatch.setattr(emulator, "_identity", emulator._identity.__wrapped__)


def rewritten(ptx):
    return rewrite(ptx, "", Options())


@pytest.mark.parametrize(("guard", "skip"), [("@go", "@!go"), ("@!%p1", "@%p1")])
def test_a_guard_skips_the_whole_replacement(guard, skip):
    text = rewritten(f"\n\n{{ .reg .pred go; {guard} tcgen05.wait::st.sync.aligned; }}")
    assert text.index(f"{skip} bra emu_done;") < text.index("call emu_wait_store") < text.index("emu_done:")
    assert ", 3;" in text, "a report names the original line"


@pytest.mark.parametrize(("guard", "choice"), [("@one", "1, 0, one"), ("@!%p1", "0, 1, %p1")])
def test_the_whole_warp_helps_with_a_commit(guard, choice):
    text = rewritten(f"{guard} {COMMIT} [%r1+8];")
    assert "bra" not in text and text.index(choice) < text.index("call emu_commit")
    with pytest.raises(UnsupportedInstruction, match="needs a guard"):
        rewritten(f"{COMMIT} [%r1];")


def test_what_a_hopper_has_is_left_alone():
    ptx = "{ AGAIN: @!%p1 bra.uni AGAIN; cp.async.wait_group 0; mov.b64 a, { low, 1 }; }"
    assert rewritten(ptx) == ptx


def test_what_is_not_emulated_is_refused():
    with pytest.raises(UnsupportedInstruction, match="line 2: tcgen05.mma.cta_group::2"):
        rewritten("\ntcgen05.mma.cta_group::2.kind::f16 [%r1], a, b, shape, go;")


def test_only_hopper_and_blackwell_take_blackwells_kernels():
    for arch in targets.BLACKWELL:
        able = {target for target in targets.LIMITS if targets.can_run(target, arch)}
        assert able == {"sm_90a", "sm_100a", "sm_103a"}


def test_only_blackwells_kernels_are_emulated_and_it_is_said_once(tools, caplog):
    emulator._announce.cache_clear()
    warp_level = hstu_spec(torch.bfloat16, 64, 64, "band", arch="sm_120a")
    assert runnable(warp_level, EMULATING) == Program(warp_level)
    assert runnable(SPEC, Device("sm_103a", 148, "sm_100a")) == Program(SPEC)
    assert not caplog.messages
    assert runnable(SPEC, EMULATING) == runnable(SPEC, EMULATING) != Program(SPEC)
    assert ["emulating the kernels of sm_100a" in line for line in caplog.messages] == [True]


def test_the_key_holds_the_arch_the_settings_the_tools_and_the_source(tools, monkeypatch, tmp_path):
    def name(device=EMULATING):
        return compiler._symbol(runnable(SPEC, device), "sm_90a")

    names = [compiler._symbol(Program(SPEC), "sm_90a"), name(), name(EMULATING._replace(arch="sm_103a"))]
    for setting in ("TIMEOUT_S", "STALL_MS"):
        monkeypatch.setenv(f"KEEN_ATTN_EMULATOR_{setting}", "7")
        names.append(name())
    monkeypatch.setattr(emulator, "_run", lambda *_: "13.1")
    names.append(name())
    monkeypatch.setattr(emulator, "_FOLDER", tmp_path)
    for file in ("runtime.cu", "rewrite.py"):
        (tmp_path / file).write_text("edited")
        names.append(name())
    assert len(set(names)) == len(names)


def test_a_bad_setting(monkeypatch):
    monkeypatch.setenv("KEEN_ATTN_EMULATOR_TIMEOUT_S", "soon")
    with pytest.raises(ValueError, match="TIMEOUT_S must be a whole number from 1, got 'soon'"):
        runnable(SPEC, EMULATING)


def test_absent_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(emulator, "_identity", emulator._identity.__wrapped__)
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(UnsupportedError, match="needs the CUDA toolkit's nvcc and ptxas"):
        runnable(SPEC, EMULATING)
