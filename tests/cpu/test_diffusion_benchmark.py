"""The benchmark of a diffusion transformer, on a tiny one and the torch backend."""

import pytest
import torch

from benchmark_tools import pretend_cuda, table_rows
from override_tools import passes  # noqa: F401

for extra in ("diffusers", "peft", "transformers"):
    pytest.importorskip(extra)

import diffusion  # noqa: E402
import model_steps  # noqa: E402

TINY = ["--layers", "1", "--frames", "2", "--side", "3", "--steps", "3", "--rate", "1e-2"]


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    for name, value in {"DEVICE": "cpu", "BACKEND": "torch"}.items():
        monkeypatch.setattr(model_steps, name, value)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32, "text_dim": 8}
    monkeypatch.setattr(diffusion, "WAN", sizes)
    pretend_cuda(monkeypatch, model_steps)


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_only_one_model_runs_on_keen_attn_and_it_follows_sdpa(dtype, gap, monkeypatch, capsys, passes):  # noqa: F811
    monkeypatch.setattr(model_steps, "DTYPE", dtype)
    inputs = diffusion.inputs
    monkeypatch.setattr(diffusion, "inputs", lambda options, step: inputs(options, 0))
    assert diffusion.main(TINY) == 0
    *curve, summary = table_rows(capsys.readouterr().out)
    assert len(curve) == 3 and float(curve[-1]["keen loss"]) < float(curve[0]["keen loss"]) - 0.02
    assert float(summary["largest loss gap"]) < gap and float(summary["keen / sdpa"]) > 0
    assert passes == (["forward"] * 2 + ["backward"] * 2) * 3


def test_it_is_strict(monkeypatch, capsys):
    monkeypatch.setattr(model_steps, "BACKEND", "cute")
    assert diffusion.main(TINY) == 1
    assert "need a CUDA device" in capsys.readouterr().err
