"""The softmax benchmark's logic, on tiny shapes and the torch backend, with a made-up clock."""

import sys

import pytest
import torch.nn.functional as F

import measure
import softmax as benchmark
from benchmark_tools import pretend_cuda, table_rows


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    small = {"DEVICE": "cpu", "BACKEND": "torch", "TOKENS": 128, "WIDTH": 32, "DIMS": [8, 16]}
    for name, value in (small | {"LENGTHS": [(64, True), (32, False)]}).items():
        monkeypatch.setattr(benchmark, name, value)
    pretend_cuda(monkeypatch, benchmark)
    monkeypatch.setattr(measure, "gpu_ms", lambda call: 2**15 / 1e9)
    monkeypatch.setitem(benchmark.RIVALS, "cuDNN", lambda: F.scaled_dot_product_attention)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)


def test_every_section_compares_calls_that_agree(capsys):
    assert benchmark.main([]) == 0
    output = capsys.readouterr().out
    rows = table_rows(output)
    assert "FA4 is left out" in output
    differences = [float(row["diff"]) for row in rows if row.get("diff")]
    assert len(differences) == 2 * 2 * 2 + 2 and max(differences) < 2e-2
    # 4 * 128 * 32 * 32 operations forward, which a causal mask over twice the length equals.
    assert {(row["pass"], row["highest"]) for row in rows if "highest" in row} == {
        ("forward", "16"),
        ("both", "56"),
    }
    assert [row["sink / random"] for row in rows if "sink ms" in row] == ["1.00"] * 2
