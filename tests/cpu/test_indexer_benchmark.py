"""The indexer benchmark's logic, on tiny shapes and the torch backend, with a made-up clock."""

import sys
from types import SimpleNamespace

import pytest
import torch

import indexer as benchmark
import indexer_cases as cases
import indexer_rivals
import measure
from benchmark_tools import pretend_cuda, table_rows
from oracles.dsa import index_scores, visible


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    small = {"DEVICE": "cpu", "BACKEND": "torch", "QUERIES": 50, "HEADS": 8, "HEAD_DIM": 16, "TOPK": 12}
    for name, value in (small | {"KEYS": [50, 130], "PATTERN_KEYS": 90, "DECODE": (3, 200)}).items():
        monkeypatch.setattr(cases, name, value)
    monkeypatch.setattr(indexer_rivals, "_PRODUCTS", 8 * 130 * 7)
    monkeypatch.setattr(indexer_rivals, "_DEEPGEMM_ROWS", 21)
    pretend_cuda(monkeypatch, benchmark)
    for clock in ("long_ms", "graph_ms"):
        monkeypatch.setattr(measure, clock, lambda call, *_: 6.0 if hasattr(call, "func") else 2.0)
    monkeypatch.setitem(sys.modules, "deep_gemm", None)


def run(capsys, *arguments):
    assert benchmark.main(list(arguments)) == 0
    return table_rows(capsys.readouterr().out)


def test_every_section_compares_calls_that_agree(capsys, monkeypatch):
    def fp8_mqa_logits(q, kv, weights, starts, ends, clean_logits):
        scores = index_scores(q, kv[0], weights, kv[1])
        return scores.masked_fill(~visible(starts, ends, len(kv[0])), 1e9)  # unwritten, so anything

    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(fp8_mqa_logits=fp8_mqa_logits))
    rows = run(capsys)
    shared = [float(row["shared"]) for row in rows if row.get("shared")]
    assert len(shared) == 2 * 2 + 2 and min(shared) > 0.9
    assert {row.get("/ ours") or row.get("speed-up") for row in rows if row.get("shared")} == {"3.00"}
    assert {row["scores"] for row in rows if "scores" in row} == {"random", *cases.PATTERNS}
    assert [row["e4m3"] for row in rows if "e4m3" in row] == ["0.003"] * 2


def test_flags_choose_the_rows(capsys):
    rows = run(capsys, "--sections", "shapes", "--keys", "64", "--dtypes", "e4m3")
    assert [(row["keys"], row["dtype"], row["indexer"]) for row in rows] == [("64", "e4m3", "keen-attn")]


@pytest.mark.parametrize("flags", [["--keys", "49"], ["--repeats", "0"]])
def test_bad_flags_are_named(capsys, flags):
    with pytest.raises(SystemExit):
        benchmark.main(flags)
    assert f"{flags[0]} must be at least" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("pattern", cases.PATTERNS)
def test_patterns_give_exactly_their_scores(pattern, dtype):
    batch = cases.Batch(2, 70000, dtype, pattern)
    levels, base, step = cases.PATTERNS[pattern](torch.arange(70000))
    assert (index_scores(batch.q, batch.k, batch.weights) == base + step * levels.double()).all()


def test_flops_count_seen_pairs():
    assert cases.Batch(3, 10, "bf16").flops() == 2 * 8 * 16 * (8 + 9 + 10)
