"""The softmax benchmark's logic, on tiny shapes and the torch backend, with a made-up clock."""

import sys

import pytest
import torch
import torch.nn.functional as F

import measure
import models
import scores
import softmax as benchmark
import softmax_errors
import warp_level
from benchmark_tools import pretend_cuda, table_rows
from keen_attn.compat import flex
from softmax_oracle import CASES


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    small = {"DEVICE": "cpu", "BACKEND": "torch", "TOKENS": 128, "WIDTH": 32, "DIMS": [8, 16]}
    for name, value in (small | {"LENGTHS": [(64, True), (32, False)]}).items():
        monkeypatch.setattr(benchmark, name, value)
    pretend_cuda(monkeypatch, benchmark)
    monkeypatch.setattr(measure, "gpu_ms", lambda call: 2**15 / 1e9)
    monkeypatch.setattr(measure, "host_us", lambda calls: {who: len(call()) for who, call in calls.items()})
    monkeypatch.setitem(benchmark.RIVALS, "cuDNN", lambda: F.scaled_dot_product_attention)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)


def test_every_section_compares_calls_that_agree(capsys):
    assert benchmark.main([]) == 0
    output = capsys.readouterr().out
    rows = table_rows(output)
    assert "FA4 is left out" in output
    differences = [float(row["diff"]) for row in rows if row.get("diff")]
    assert len(differences) == 2 * 2 * 2 + 2 + 1 and max(differences) < 2e-2
    # 4 * 128 * 32 * 32 operations forward, which a causal mask over twice the length equals.
    assert {(row["pass"], row["highest"]) for row in rows if "highest" in row} == {
        ("forward", "16"),
        ("both", "56"),
    }
    assert [row["sink / random"] for row in rows if "sink ms" in row] == ["1.00"] * 2
    assert [row["drop-in"] for row in rows if "call" in row] == ["1.0", "3.0", "1.0"]


def test_real_shapes_are_compared_with_the_rivals_that_serve_them(capsys, monkeypatch):
    pretend_cuda(monkeypatch, models)
    shapes = {
        "grouped": models.Shape(2, 4, 2, 9, 9, 16, 8, True),
        "cross": models.Shape(2, 2, 2, 9, 5, 8, 8),
        "window": models.Shape(1, 2, 1, 9, 9, 8, 8, True, (3, 0)),
        "packed": models.Shape(0, 2, 1, 40, 6, 8, 8, True),
    }
    monkeypatch.setattr(models, "TRAINING", shapes)
    monkeypatch.setattr(models, "DECODING", {"one": models.Shape(3, 4, 1, 1, 20, 8, 8)})
    monkeypatch.setattr(measure, "graphed", lambda call: call)
    times = iter([1, 2, 1, 8, 1, 1, 2, 1])
    monkeypatch.setattr(measure, "gpu_ms", lambda call: call() is not None and next(times))
    assert models.main(["--rounds", "1"]) == 0
    rows = table_rows(capsys.readouterr().out)
    assert [row["speed-up"] for row in rows] == ["2.00", "8.00", "", "", "4.00", "0.50", "0.50"]
    assert max(float(row["diff"]) for row in rows if row["diff"]) < 2e-2


def test_each_feature_is_compared_with_the_rivals_that_have_it(capsys, monkeypatch):
    """PyTorch's eager `flex_attention` has no backward on a CPU, so our adapter for it stands in."""
    pretend_cuda(monkeypatch, scores)
    shapes = {
        name: x._replace(batch=1, heads=2, key_heads=2, queries=20, keys=20)
        for name, x in scores.SHAPES.items()
    }
    monkeypatch.setattr(scores, "SHAPES", shapes)
    monkeypatch.setattr(scores, "HSTU", scores.HSTU._replace(batch=2, longest=12))
    monkeypatch.setattr(scores, "flex_attention", flex.flex_attention)
    monkeypatch.setattr(scores.torch, "compile", lambda function, **_: function)
    for name, value in {"DEVICE": "cpu", "BACKEND": "torch"}.items():
        monkeypatch.setattr(scores.hstu_cases, name, value)
    monkeypatch.setattr(measure, "gpu_ms", lambda call: float(len(call())))
    assert scores.main(["--rounds", "1"]) == 0
    rows = {row["feature"]: row for row in table_rows(capsys.readouterr().out)}
    learning = [name for name, row in rows.items() if row["keen-attn"] == "4.000"]
    assert learning == ["sinks", "relative", "bias", "hstu"]
    differences = [float(row["diff"]) for row in rows.values() if row.get("diff")]
    assert len(differences) == 6 and max(differences) < 2e-2


def test_the_warp_level_table_has_hstu_wherever_it_is_served(capsys, monkeypatch):
    pretend_cuda(monkeypatch, warp_level)
    for name, value in {"LENGTH": 32, "DIMS": [8, 16], "WIDEST_HSTU": 8}.items():
        monkeypatch.setattr(warp_level, name, value)
    monkeypatch.setattr(measure, "gpu_ms", lambda call: call() is not None and 2**15 / 1e9)
    assert warp_level.main([]) == 0
    rows = table_rows(capsys.readouterr().out)
    assert [row["HSTU"] for row in rows] == ["16", "56", "8", "28", "", "", "", ""]
    assert all(row["softmax ratio"] == "1.00" and float(row["diff"]) < 2e-2 for row in rows)


def test_the_errors_of_every_hard_case_are_reported(capsys, monkeypatch):
    pretend_cuda(monkeypatch, softmax_errors)
    monkeypatch.setattr(softmax_errors, "LENGTH", 64)
    assert softmax_errors.main([]) == 0
    rows = {row["case"]: row for row in table_rows(capsys.readouterr().out) if "case" in row}
    assert set(rows) == set(CASES)
    assert max(float(row["highest"]) for row in rows.values()) < 1e-2 < float(rows["saturated_deep"]["cuDNN"])


def test_the_worst_head_of_saved_activations_is_reported(capsys, monkeypatch, tmp_path):
    pretend_cuda(monkeypatch, softmax_errors)
    monkeypatch.setattr(softmax_errors, "LENGTH", 32)
    heads = [torch.stack(CASES[name](64, 16, torch.bfloat16)) for name in ("normal", "k_offset", "normal")]
    torch.save(torch.stack(heads, 1)[:, None], tmp_path / "heads.pt")
    assert softmax_errors.main(["--activations", str(tmp_path / "heads.pt")]) == 0
    rows = [row for row in table_rows(capsys.readouterr().out) if "worst head" in row]
    assert [row["heads over 1%"] for row in rows] == ["0", "0", "1"]
    assert float(rows[-1]["median head"]) < 1e-2 < float(rows[-1]["worst head"])
