"""The `keen-attn` command, with no GPU and no compilation."""

import re
import subprocess
import sys
from functools import partial

import pytest
import torch

import keen_attn as ka
from keen_attn import cli
from keen_attn.cli import bench, cases, catalog, precompile, site
from keen_attn.eager import hstu as eager_hstu
from keen_attn.eager import indexer as eager_indexer
from keen_attn.kernels.launch import (
    attention,
    dense_mla,
    indexer,
    indexer_loss,
    indexer_paged,
    ranges,
    sparse,
    sparse_paged,
    warmup_loss,
)
from keen_attn.ops import (
    backends,
)
from keen_attn.runtime.devices import Device

CPU, HOPPER = torch.device("cpu"), Device("sm_90a", 132, "sm_90a")
SMALL = "--device", "cpu", "--length", "20"


def rows(capsys):
    """Of the results, which follow the versions."""
    versions, results = capsys.readouterr().out.split("\n\n")
    assert f"keen-attn {ka.__version__}" in versions and f"torch {torch.__version__}" in versions
    return [line.split() for line in results.splitlines()]


def test_every_operator_has_kernels_and_a_case():
    assert tuple(catalog.KERNELS) == tuple(cases.CASES) == cli.OPERATORS


def test_help_and_importing_the_package_load_no_torch():
    script = "import sys, keen_attn.cli, keen_attn.cli.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    done = subprocess.run([sys.executable, "-m", "keen_attn", "--version"], capture_output=True, text=True)
    assert done.stdout == f"keen-attn {ka.__version__}\n"


def test_check_passes(capsys):
    assert cli.main(["check", "--device", "cpu"]) == 0
    assert [row[:3] for row in rows(capsys)[1:-1]] == [["ok", name, "torch"] for name in cli.OPERATORS]


@pytest.mark.parametrize(
    ("operator", "module", "name", "spoil"),
    [
        ("hstu", eager_hstu, "backward", lambda tensors, _: tensors["dk"].mul_(1.02)),
        ("hstu", eager_hstu, "forward", lambda tensors, _: tensors["out"][3].fill_(torch.nan)),
        ("indexer", eager_indexer, "select", lambda *arguments: arguments[-1][-1, 0].sub_(1)),
    ],
    ids=["gradient", "nan", "one id"],
)
def test_check_finds_a_wrong_result(operator, module, name, spoil, monkeypatch, capsys):
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: (right(*arguments), spoil(*arguments))[0])
    assert cli.main(["check", *SMALL, "--operators", operator, "softmax"]) == 1
    assert [row[:2] for row in rows(capsys)[1:]] == [
        ["FAILED", operator],
        ["ok", "softmax"],
        ["Failed:", operator],
    ]


@pytest.mark.parametrize("command", ["check", "bench"])
def test_a_strict_run_fails_without_a_kernel(command, capsys):
    assert cli.main([command, *SMALL, "--backend", "cute", "--operators", "hstu"]) == 1
    assert re.search("FAILED.*kernels need a CUDA device", capsys.readouterr().out)


def test_bench_gives_both_times_and_their_ratio(monkeypatch, capsys):
    monkeypatch.setattr(bench, "_SECONDS", 1e-3)
    assert cli.main(["bench", *SMALL]) == 0
    table = rows(capsys)[3:]
    assert tuple(row[0] for row in table) == cli.OPERATORS
    for *_, ours, theirs, ratio in table:
        assert float(ratio[:-1]) == pytest.approx(float(theirs) / float(ours), rel=0.02, abs=0.01)


def test_info_names_the_kernels_of_each_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("KEEN_ATTN_CACHE_DIR", str(tmp_path))
    (tmp_path / "toolchain").mkdir()
    (tmp_path / "toolchain/kernel.o").write_bytes(bytes(2**19))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a made-up GPU")
    monkeypatch.setattr(site, "describe", [HOPPER, Device("sm_70", 80, "sm_70")].__getitem__)
    monkeypatch.setattr(site, "unusable_gpu", lambda index: None)
    assert cli.main(["info"]) == 0
    versions, hopper, older, cache = capsys.readouterr().out.split("\n\n")
    assert f"torch {torch.__version__}" in versions
    assert re.search(r"hstu +cute: HSTU forward \(bfloat16, 128/128", hopper)
    assert re.search("hstu +torch: .*sm_70", older) and "cute" not in older
    assert cache == f"Cache: {tmp_path}, 1 kernels in 0.5 MiB\n"

    monkeypatch.setattr(site, "unusable_gpu", lambda index: "the driver is too old")
    assert cli.main(["info"]) == 0
    hopper = capsys.readouterr().out.split("\n\n")[1]
    assert re.search("hstu +torch: the driver is too old", hopper) and "cute" not in hopper


@pytest.mark.parametrize("operator", cli.OPERATORS)
def test_the_catalog_agrees_with_the_operators(operator, monkeypatch):
    """It names exactly the kernels that they load."""
    assert not catalog.KERNELS[operator].unsupported(HOPPER.target, catalog.Sizes())
    loaded = set()
    monkeypatch.setattr(backends, "_find", lambda *arguments: HOPPER)
    for launcher in (
        attention,
        dense_mla,
        indexer,
        indexer_loss,
        indexer_paged,
        ranges,
        sparse,
        sparse_paged,
        warmup_loss,
    ):
        monkeypatch.setattr(launcher, "load", lambda spec, device: loaded.add(spec) or (lambda *_: None))
    for length, deterministic in ((20, True), (600, False)):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", partial(bool, deterministic))
        case = cases.CASES[operator](length, CPU)
        cases.evaluate(case, partial(case.ours, backend="cute"))()
        cases.evaluate(case._replace(learned=0), partial(case.ours, backend="cute"))()
    if operator in ("softmax", "softmax-scores"):  # and a query that decodes
        q, k, v, *more = case.operands.values()
        case.ours(q[:, :, :2], k, v, *[x[:, :, :2] for x in more[:1]], *more[1:], backend="cute")
    assert loaded == set(catalog.KERNELS[operator].specs(HOPPER.arch, catalog.Sizes()))


def test_precompile_lists_each_kernel_once(capsys):
    options = "--operators hstu indexer --head-dims 100 128 192/128 --masks targets boolean --index-heads 8"
    assert cli.main(["precompile", "--dry-run", "--arch", "9.0", "sm_90a", "sm_70", *options.split()]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "Skipped hstu for sm_90a: HSTU attention takes no boolean mask" in lines
    assert any(line.startswith("Skipped indexer for sm_70") for line in lines)
    assert [line.split("(")[-1] for line in lines if not line.startswith("Skipped")] == [
        *["bfloat16, 128/128, targets mask) for sm_90a"] * 2,
        *["bfloat16, 192/128, targets mask) for sm_90a"] * 2,
        "bfloat16, 8 heads) for sm_90a",
        "causal ranges for sm_90a",
    ]


RELATIVE = {"score_mod": lambda score, b, h, i, j: score + TABLE[j - i], "sink": torch.zeros(4)}
TABLE = torch.zeros(9, requires_grad=True)


def test_precompile_takes_a_programs_own_keywords(capsys):
    options = f"--operators softmax --head-dims 64 --scores softcap+dropout {__name__}:RELATIVE"
    assert cli.main(["precompile", "--dry-run", "--arch", "sm_90", *options.split()]) == 0
    assert [
        line.replace("bfloat16, 64/64, band mask, modified scores, ", "")
        for line in capsys.readouterr().out.splitlines()
    ] == [
        f"{name} for sm_90a"
        for name in (
            "softmax forward (dropout)",
            "softmax backward (dropout)",
            "softmax forward (sink)",
            "softmax backward (learned tables, sink)",
            "anchored softmax forward (sink)",
            "anchored softmax backward (learned tables, sink)",
            "softmax decoding (sink)",
        )
    ]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("alibi", "takes plain, softcap"),
        ("absent:NAME", "cannot import absent"),
        ("math:pi", "must be a dict"),
    ],
)
def test_scores_that_precompile_cannot_read(value, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["precompile", "--dry-run", "--arch", "sm_90", "--scores", value])


def test_precompile_says_why_it_can_do_nothing(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="no kernel matches"):
        cli.main(["precompile", "--arch", "sm_70"])
    monkeypatch.setattr(precompile, "missing_toolchain", lambda: "run pip install")
    with pytest.raises(SystemExit, match="run pip install"):
        cli.main(["precompile", "--arch", "sm_90"])
    monkeypatch.setattr(precompile, "missing_toolchain", lambda: None)
    (tmp_path / "file").touch()
    monkeypatch.setenv("KEEN_ATTN_CACHE_DIR", str(tmp_path / "file/cache"))
    with pytest.raises(SystemExit, match="cannot write to .*KEEN_ATTN_CACHE_DIR"):
        cli.main(["precompile", "--arch", "sm_90"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("precompile --arch hopper", "--arch: must be a GPU architecture such as sm_90 or 9.0, got 'hopper'"),
        ("precompile --arch sm_90 --head-dims 64/", "--head-dims: must be a whole number from 1"),
        ("check --length 3", "--length: must be a whole number from 16, got '3'"),
        ("bench --device cuda:99", "--device must be cpu.* got 'cuda:99'"),
    ],
)
def test_bad_options(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(line.split())
    assert stop.value.code and re.search(message, f"{stop.value.code} {capsys.readouterr().err}")
