"""Gloo processes under `torchrun` match one. They start once, and run the cases of `two_ranks.py`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")

SCRIPT = Path(__file__).parents[1] / "two_ranks.py"


@pytest.mark.parametrize(("ranks", "ending"), [(2, ""), (4, "beyond_the_heads")])
def test_the_ranks_match_one_process(tmp_path, ranks, ending):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    run = subprocess.run(
        [*torchrun, SCRIPT, tmp_path, ending], env=environment, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr
    for rank in range(ranks):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(outcomes) == len(re.findall(rf"\ndef case_\w*{ending}\(", SCRIPT.read_text())) > 0
        failures = [f"{name}: {trace}" for name, trace in outcomes.items() if trace]
        assert not failures, "\n".join(failures)


def test_a_call_outside_a_process_group():
    from keen_attn.integrations.distributed import gather_keys

    with pytest.raises(ValueError, match="group=None needs torch.distributed.init_process_group"):
        gather_keys(torch.zeros(2, 3))


def test_plain_calls_import_neither_dtensor_nor_transformers():
    code = (
        "import sys, torch, keen_attn as ka; ka.attention(*torch.ones(3, 1, 1, 2, 8));"
        "print({'torch.distributed.tensor', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
