"""The example DSA language model learns on the kernels, at the head sizes of real models."""

import re

import pytest

import train_dsa

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("ignore::keen_attn.FallbackWarning")
def test_each_stage_does_its_part_on_the_kernels(capsys):
    train_dsa.main("--device=cuda --backend=cute --steps=100 --layers=1 --max-length=48 --topk=8".split())
    pattern = r"dense loss (\S+)  sparse loss (\S+)  mass on the chosen keys (\S+)"
    dense, sparse, mass = zip(
        *(map(float, x) for x in re.findall(pattern, capsys.readouterr().out)), strict=True
    )
    assert dense[1] < 0.6 * dense[0]
    assert dense[2] == pytest.approx(dense[1], abs=2e-3) and mass[2] > mass[1] + 0.05
    assert sparse[3] < sparse[1]
