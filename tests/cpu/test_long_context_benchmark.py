"""The benchmark of long contexts, on short ones and the torch backend."""

import pytest
import torch

import long_context
import measure
from benchmark_tools import pretend_cuda, table_rows


def test_every_section(monkeypatch, capsys):
    pytest.importorskip("transformers")
    small = {"DEVICE": "cpu", "BACKEND": "torch", "TIMED_TOKENS": 40, "TIMED_HEADS": 2, "OFFSETS": [0, 4]}
    small |= {"INPUTS": [(torch.bfloat16, 300, True, 16)], "LLAMA": long_context.LLAMA | {"hidden_size": 64}}
    for name, value in small.items():
        monkeypatch.setattr(long_context, name, value)
    pretend_cuda(monkeypatch, long_context)
    for timer in ("gpu_ms", "long_ms"):
        monkeypatch.setattr(measure, timer, lambda call, *_: float(len(call())))
    assert long_context.main(["--steps", "5", "--tokens", "50"]) == 0
    errors, *offsets, first, last = table_rows(capsys.readouterr().out)
    assert float(errors["high"]) < 1e-2 < float(errors["sdpa"])
    assert [row["over offset 0"] for row in offsets] == ["1.000"] * 4
    assert float(last["loss"]) < float(first["loss"]) and float(last["high"]) < 1e-2
