"""`keen-attn precompile` with its processes and the real compiler, on kernels that compile in a moment."""

import pytest

from keen_attn import cli
from keen_attn.cli.catalog import KERNELS, Kernels
from keen_attn.runtime.compile import is_cached, missing_toolchain
from keen_attn.runtime.empty_kernel import EmptyKernel
from tiny_kernels import HostFill, NeedsHopper

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))


def test_it_fills_the_cache_and_outlives_a_failure(tmp_path, monkeypatch, capsys):
    def run(*specs):
        monkeypatch.setitem(KERNELS, "hstu", Kernels(lambda *_: [], lambda *_: list(specs)))
        status = cli.main(["precompile", "--arch", "sm_80", "--operators", "hstu", "--jobs", "2"])
        return status, capsys.readouterr().out

    monkeypatch.setattr("keen_attn.cli.precompile.Program", lambda spec: spec)  # these build themselves
    monkeypatch.setenv("KEEN_ATTN_CACHE_DIR", str(tmp_path))
    status, out = run(NeedsHopper(), HostFill(1), HostFill(2))
    assert status == 1 and f"{NeedsHopper()} for sm_80: FAILED" in out and "3 of 4 kernels are ready" in out
    assert [is_cached(HostFill(value), "sm_80") for value in (1, 2, 3)] == [True, True, False]
    assert is_cached(EmptyKernel(), "sm_80")
    status, out = run(HostFill(1))
    assert status == 0 and "] HostFill(value=1) for sm_80: already cached" in out
