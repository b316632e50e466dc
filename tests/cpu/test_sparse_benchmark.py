"""The sparse benchmark's logic, on tiny shapes and the torch backend, with a made-up clock."""

import sys
from types import SimpleNamespace

import pytest
import torch

import measure
import sparse as benchmark
import sparse_cases as cases
import trained_indexer
from benchmark_tools import pretend_cuda, table_rows
from oracles.dsa import sparse_mla

CUDNN = "cudnn.deepseek_sparse_attention.sparse_attention_backward"


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    small = {"DEVICE": "cpu", "BACKEND": "torch", "QUERIES": 40, "KEYS": 200, "TOPK": 50, "HEADS": [2, 3]}
    small |= {"HEAD_DIM": 12, "VALUE_DIM": 8, "LAYER_HEADS": 2, "INDEX_HEADS": 2, "INDEX_DIM": 4}
    small |= {"WARMUP_TOKENS": [20], "WARMUP_DIM": 6, "PACKED_DOCUMENT": 8}
    for name, value in (small | {"LAYER_TOKENS": [64, 96], "DECODE_QUERIES": [1], "DECODE_KEYS": 90}).items():
        monkeypatch.setattr(cases, name, value)
    monkeypatch.setattr(trained_indexer, "STEPS", 1)
    pretend_cuda(monkeypatch, benchmark)

    def clock(call, *_):
        call()
        return 8.0 if getattr(call, "__module__", None) == "sparse_rivals" else 2.0

    for name in ("gpu_ms", "long_ms", "graph_ms"):
        monkeypatch.setattr(measure, name, clock)
    for name in ("flash_mla", CUDNN):
        monkeypatch.setitem(sys.modules, name, None)


def run(capsys, *arguments):
    assert benchmark.main(list(arguments)) == 0
    output = capsys.readouterr()
    return table_rows(output.out), output


def test_every_section_compares_calls_that_agree(capsys, monkeypatch):
    def forward(q, kv, ids, scale, value_dim, use_legacy):
        return sparse_mla(q, kv[:, 0], ids[:, 0], scale, value_dim)[0], None, None

    def backward(q, kv, out, dout, lse, sink, ids, softmax_scale):
        leaves = {"dq": q.double().requires_grad_(), "dkv": kv.double().requires_grad_()}
        sparse_mla(*leaves.values(), ids, softmax_scale, out.shape[2], sink)[0].backward(dout.double())
        return {name: x.grad for name, x in leaves.items()}

    monkeypatch.setitem(sys.modules, "flash_mla", SimpleNamespace(flash_mla_sparse_fwd=forward))
    monkeypatch.setitem(sys.modules, CUDNN, SimpleNamespace(sparse_attention_backward_wrapper=backward))
    rows, _ = run(capsys)
    raced = [row for row in rows if "difference" in row]
    assert len(raced) == 6 + 6 + 2 and all(0 < float(row["difference"]) < 6e-3 for row in raced)
    assert {row["ours / theirs"] for row in raced} == {"0.25"}
    assert [row["deterministic ms"] for row in rows if "cuDNN ms" in row] == ["2.00"] * 6
    assert [row["ids"] for row in rows if "loss / attention" in row] == ["random", "overlapping", "trained"]
    assert [row["KiB a token"] for row in rows if "KiB a token" in row] == ["48.0", "32.0"]
    assert [row["document"] for row in rows if "scratch GiB" in row] == ["20", "8"]
    assert all(all(row.values()) for row in rows)


def test_flags_choose_the_rows_and_absent_rivals_are_named(capsys):
    rows, output = run(capsys, "--sections", "backward", "--heads", "5", "--ids", "random")
    assert [(row["heads"], row["ids"], "difference" in row) for row in rows] == [("5", "random", False)]
    assert "cuDNN is left out" in output.out


def test_a_layer_that_does_not_fit_is_left_out(capsys, monkeypatch):
    def layer(batch):
        if len(batch.q) == 64:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(cases.Batch, "layer", layer)
    rows, output = run(capsys, "--sections", "layer")
    assert [row["tokens"] for row in rows] == ["96"] and "64 tokens are left out" in output.err


@pytest.mark.parametrize("flag", ["--heads", "--tokens", "--repeats"])
def test_bad_flags_are_named(capsys, flag):
    with pytest.raises(SystemExit):
        benchmark.main([flag, "0"])
    assert f"{flag} must be at least 1, got 0" in capsys.readouterr().err


@pytest.mark.parametrize(("pattern", "low", "high"), [("random", 0.2, 0.35), ("overlapping", 0.85, 0.99)])
def test_ids_are_causal_ascend_and_overlap_as_named(pattern, low, high):
    torch.manual_seed(0)
    ids = cases.draw_ids(40, 200, pattern)
    assert (ids.diff() > 0).all() and (ids[:, -1] <= torch.arange(160, 200)).all()
    shared = sum(torch.isin(ids[row], ids[row - 1]).sum().item() for row in range(1, 40)) / (39 * 50)
    assert low < shared < high and cases.overlap(ids) == pytest.approx(shared)


def test_training_makes_neighbouring_queries_choose_alike(monkeypatch):
    overlaps = []
    for steps in (0, 100):
        torch.manual_seed(0)
        monkeypatch.setattr(trained_indexer, "STEPS", steps)
        ids = cases.draw_ids(40, 200, "trained")
        assert (ids.diff() > 0).all() and (ids[:, -1] <= torch.arange(160, 200)).all()
        overlaps.append(cases.overlap(ids))
    assert overlaps[1] > 1.3 * overlaps[0]


def test_flops_count_each_product():
    batch = cases.Batch(3, 60, 2, "random")
    assert [batch.flops(backward) // (2 * 3 * 2 * 50) for backward in (False, True)] == [
        12 + 8,
        3 * 12 + 2 * 8,
    ]
    assert cases.Warmup(5, 3).flops() == 2 * (1 + 2 + 3 + 1 + 2) * (3 * 2 * 6 + 4 * 2 * 4)
