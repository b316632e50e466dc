"""The example DSA language model: its documents, what each loss reaches, and that it learns."""

import re

import pytest
import torch

import documents
import train_dsa
from keen_attn.kernels.launch import indexer


def make_model(device="cpu"):
    torch.manual_seed(0)
    options = train_dsa.make_parser().parse_args(["--topk=4"])
    return train_dsa.LanguageModel(train_dsa.SIZES[device], options)


def test_paragraphs_are_joined_cut_and_not_repeated():
    text = b"\nab\r\n\r\ncd\n \n\nab\n\n0123456789ABCDEFG\n\nlast one\n"
    assert documents.split(text, 8) == [b"ab\n\ncd", b"01234567", b"89ABCDEF", b"last one"]


def test_packing():
    batch = documents.pack([b"abc", b"de"], "cpu")
    assert [x.tolist() for x in batch] == [[*b"abd"], [*b"bce"], [0, 1, 0], [0, 2, 3]]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "cannot read"),
        (b"", [], "must hold 2 different documents"),
        (b"one short line", [], "got 1"),
        (b"first\n\nsecond", ["--topk=0"], "--topk"),
        (b"first\n\nsecond", ["--max-length=6", "--device=cpu", "--backend=cute"], "the inputs are on cpu"),
    ],
)
def test_names_what_is_wrong(tmp_path, capsys, content, flags, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        train_dsa.main([str(tmp_path / "text"), *flags])
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("stage", [*train_dsa.STAGES, "mass"])
def test_a_token_sees_only_its_own_past(stage):
    def run(*texts):
        return make_model()(documents.pack(texts, "cpu"), stage)

    packed = run(b"another text", b"sparse attention")[:, 11:]
    torch.testing.assert_close(packed[:, :9], run(b"sparse att"))
    assert not torch.allclose(packed[0, 2], run(b"Spar")[0, 2], atol=1e-3)


def test_dense_and_sparse_agree_while_every_key_is_chosen():
    model, batch = make_model(), documents.pack([b"sparse attention"], "cpu")
    (dense, mass), (sparse, _) = model(batch, "mass"), model(batch, "sparse")
    torch.testing.assert_close(dense, model(batch, "dense")[0])
    torch.testing.assert_close((dense[:4], mass[:4]), (sparse[:4], torch.ones(4)))
    assert (mass[4:] < 0.99).all()


@pytest.mark.parametrize("stage", ["warm-up", "sparse"])
def test_each_loss_trains_its_own_parameters_at_the_gpus_sizes(stage):
    model, sizes = make_model("cuda"), train_dsa.SIZES["cuda"]
    assert (sizes.value_dim, sizes.value_dim + sizes.rope_dim) == (512, 576)
    assert not indexer.unsupported("sm_90a", torch.bfloat16, sizes.index_dim, sizes.index_heads, 16)
    names, parameters = zip(*model.named_parameters(), strict=True)
    losses = model(documents.pack([b"sparse attention"], "cpu"), stage).mean(1)
    for loss, of_indexer in zip(losses, (False, True), strict=True):
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True)
        reached = {name for name, x in zip(names, gradients, strict=True) if x.any()}
        assert reached == {name for name in names if (".index_" in name) == of_indexer}


def test_each_stage_does_its_part(capsys):
    train_dsa.main("--device=cpu --steps=100 --layers=1 --max-length=48 --topk=8 --batch-size=8".split())
    output = capsys.readouterr()
    found = re.findall(r"dense loss (\S+)  sparse loss (\S+)  mass on the chosen keys (\S+)", output.out)
    dense, sparse, mass = ([float(x) for x in column] for column in zip(*found, strict=True))
    assert dense[1] < 0.55 * dense[0]
    assert dense[2] == dense[1] and mass[2] > mass[1] + 0.1
    assert sparse[3] < sparse[2] < sparse[1]
    assert "50/50" in output.err
