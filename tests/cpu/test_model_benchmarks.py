"""The benchmarks of whole models, on tiny ones and the torch backend."""

import pytest
import torch

from benchmark_tools import pretend_cuda, table_rows

pytest.importorskip("transformers")
pytest.importorskip("peft")

import dsa_model  # noqa: E402
import finetune  # noqa: E402
import generate  # noqa: E402
import model_steps  # noqa: E402
from dsa_models import COUNTED, OTHERS  # noqa: E402
from transformers_problems import FAMILIES  # noqa: E402

WIDTHS = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
GLM = WIDTHS | FAMILIES["deepseek_v32"]
TINY = ["--layers", "1", "--batch", "2", "--tokens", "24", "--steps", "4", "--rate", "1e-2"]


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    for name, value in {"DEVICE": "cpu", "DTYPE": torch.float32, "BACKEND": "torch"}.items():
        monkeypatch.setattr(model_steps, name, value)
    monkeypatch.setattr(finetune, "LLAMA", WIDTHS | {"num_key_value_heads": 2})
    monkeypatch.setattr(finetune, "COMPILER", "eager")
    monkeypatch.setitem(dsa_model.FAMILIES, "glm_moe_dsa", {"num_hidden_layers": 2} | GLM)
    monkeypatch.setattr(dsa_model, "CHUNK", 7)
    for module in (model_steps, dsa_model, generate):
        pretend_cuda(monkeypatch, module)


@pytest.mark.parametrize(("layout", "scope"), [("padded", "layers"), ("packed", "model")])
def test_the_fine_tune_follows_sdpa(layout, scope, capsys):
    assert finetune.main([*TINY, "--layouts", layout, "--compile", scope]) == 0
    *curve, summary = table_rows(capsys.readouterr().out)
    assert len(curve) == 4 and float(curve[-1]["keen loss"]) < float(curve[0]["keen loss"]) - 0.05
    assert float(summary["largest loss gap"]) < 1e-4 and float(summary["keen / sdpa"]) > 0


def test_the_fine_tune_is_strict(monkeypatch, capsys):
    monkeypatch.setattr(model_steps, "BACKEND", "cute")
    assert finetune.main([*TINY, "--layouts", "whole"]) == 1
    assert "need a CUDA device" in capsys.readouterr().err


def test_both_models_generate(monkeypatch, capsys):
    monkeypatch.setattr(generate, "LLAMA", WIDTHS | {"num_key_value_heads": 2})
    assert generate.main(["--layers", "1", "--batch", "2", "--tokens", "24", "--new", "3"]) == 0
    rows = table_rows(capsys.readouterr().out)
    assert [row["attention"] for row in rows] == ["keen", "sdpa"]
    assert all(float(row[name]) > 0 for row in rows for name in ("tokens/s", "again"))


def test_each_dsa_model_runs_until_it_is_out_of_memory(monkeypatch, capsys):
    train = dsa_model.train

    def on_a_small_gpu(name, tokens, options):
        if name == "stock" and tokens > 20:
            raise torch.OutOfMemoryError
        return train(name, tokens, options)

    monkeypatch.setattr(dsa_model, "train", on_a_small_gpu)
    assert dsa_model.main(["--tokens", "40", "20", "--steps", "2"]) == 0
    output = capsys.readouterr()
    rows = {(row["model"], row["tokens"]): row for row in table_rows(output.out)}
    assert list(rows) == [("keen", "20"), ("keen", "40"), ("stock", "20")]
    assert "stock model does not fit in this GPU's memory at 40" in output.err
    ours, theirs = (float(rows[name, "20"]["last loss"]) for name in dsa_model.MODELS)
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.skipif(not COUNTED, reason="needs a later release of transformers")
def test_deepseek_v4_learns_as_the_stock_model_does(monkeypatch, capsys):
    sizes = WIDTHS | OTHERS["deepseek_v4"] | dsa_model.FAMILIES["deepseek_v4"]
    monkeypatch.setitem(dsa_model.FAMILIES, "deepseek_v4", sizes)
    assert dsa_model.main(["--family", "deepseek_v4", "--tokens", "30", "--steps", "2"]) == 0
    ours, theirs = table_rows(capsys.readouterr().out)
    assert (ours["model"], theirs["model"]) == dsa_model.MODELS
    assert float(ours["last loss"]) == pytest.approx(float(theirs["last loss"]), abs=1e-3)


def test_the_chunked_loss_is_the_model_s():
    model = dsa_model.build("glm_moe_dsa")
    ids = model_steps.text(0, 1, 20)
    torch.testing.assert_close(dsa_model.loss_of(model, ids), model(ids, labels=ids).loss)


@pytest.mark.parametrize("benchmark", [finetune, dsa_model])
def test_too_few_steps(benchmark, capsys):
    with pytest.raises(SystemExit):
        benchmark.main(["--steps", "1"])
    assert "--steps must be at least" in capsys.readouterr().err
