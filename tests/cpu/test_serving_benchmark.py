"""The serving benchmark on tiny shapes and the torch backend, with plain PyTorch in its rivals' places."""

import sys
from types import SimpleNamespace

import pytest
import torch

import measure
import serving
import serving_cases
from benchmark_tools import pretend_cuda, table_rows
from keen_attn.compat import flash_attn_3, flash_mla
from oracles import dsa, fp8_cache

SHAPES = {"paged": (3, 1, 0, 4, 2, 32), "paged-e4m3": (2, 3, 48, 4, 2, 32)}


def _flash_attention(*operands, **options):
    return flash_attn_3.flash_attn_with_kvcache(*(x.bfloat16() for x in operands), **options)


def _flash_mla(*operands, use_legacy, **options):
    return flash_mla.flash_mla_with_kvcache(*operands, **options)


def _scores(q, cache, weights, lengths, table, plan, longest, clean_logits):
    keys = fp8_cache.keys(cache).unflatten(0, cache.shape[:2])[table].flatten(1, 2)
    return torch.cat(list(map(dsa.index_scores, q, keys, weights.view(q.shape[:3]))))


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    for name, value in {"DEVICE": "cpu", "BACKEND": "torch", "LONGEST": 64, "TOPK": 16}.items():
        monkeypatch.setattr(serving_cases, name, value)
    for name, section in serving.SECTIONS.items():
        shapes = [SHAPES.get(name, (2, 1 + (name != "dense-mla"), 128, 8))]
        monkeypatch.setitem(serving.SECTIONS, name, section._replace(shapes=shapes))
    pretend_cuda(monkeypatch, serving)
    monkeypatch.setattr(measure, "graphed", lambda call: call)
    monkeypatch.setattr(measure, "gpu_ms", lambda call: 1e-3 if hasattr(call, "read_bytes") else 2e-3)


def test_every_section_does_its_rivals_work(monkeypatch, capsys):
    modules = {
        "flash_attn_interface": {"flash_attn_with_kvcache": _flash_attention},
        "flash_mla": {"flash_mla_with_kvcache": _flash_mla, "get_mla_metadata": flash_mla.get_mla_metadata},
        "deep_gemm": {"fp8_paged_mqa_logits": _scores, "get_num_sms": int},
    }
    modules["deep_gemm"]["get_paged_mqa_logits_metadata"] = lambda *_: None
    for name, functions in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**functions))
    assert serving.main([]) == 0
    rows = table_rows(capsys.readouterr().out)
    assert [row["speed-up"] for row in rows] == ["2.00"] * 2 * len(serving.SECTIONS)
    assert all(float(row["diff"]) < 1e-2 for row in rows[::2])


def test_a_section_without_its_rival(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    assert serving.main(["--sections", "indexer"]) == 0
    output = capsys.readouterr().out
    (row,) = table_rows(output)
    assert "DeepGEMM is left out" in output and (row["TB/s"], row["speed-up"]) == ("0.03", "")
