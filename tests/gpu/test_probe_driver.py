"""The probe with a real driver. Each case has its own process, since a GPU is probed once."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

PREAMBLE = """
import pytest, torch, keen_attn as ka
q = torch.randn(1, 2, 70, 64, device="cuda", dtype=torch.bfloat16)
graph = torch.cuda.CUDAGraph()
"""

SOUND = """
from keen_attn.runtime.probe import unusable_gpu
with torch.cuda.graph(graph):
    assert unusable_gpu(0) is None, unusable_gpu(0)
    twice = q * 2
graph.replay()
assert torch.equal(twice, q * 2) and ka.attention(q, q, q, backend="cute").isfinite().all()
"""

# Code for another generation of GPU is an image that this one's driver refuses.
REFUSED = """
from keen_attn.runtime import probe
real = probe.describe(0)
probe.describe = lambda index: real._replace(target="sm_120a" if real.target == "sm_90a" else "sm_90a")
stock = torch.nn.functional.scaled_dot_product_attention(q, q, q)
with pytest.warns(ka.FallbackWarning, match="cannot load"), ka.override_sdpa(), torch.cuda.graph(graph):
    out = torch.nn.functional.scaled_dot_product_attention(q, q, q)
graph.replay()
assert torch.equal(out, stock)
assert torch.equal(ka.attention(q, q, q), ka.attention(q, q, q, backend="torch"))
with pytest.raises(ka.UnsupportedError, match="cannot load"):
    ka.attention(q, q, q, backend="cute")
"""


@pytest.mark.parametrize("script", [SOUND, REFUSED], ids=["sound", "refused"])
def test_probing_during_a_capture(script):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PREAMBLE + script]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
