"""Bad arguments to softmax attention get an error that names them."""

import inspect

import pytest
import torch

import keen_attn as ka


def bools(*shape, **keywords):
    return torch.ones(shape, dtype=torch.bool, **keywords)


def intervals(*shape, dtype=torch.int32):
    return ka.Intervals(torch.zeros(shape, dtype=dtype))


def padded(**changes):
    operands = {"q": torch.ones(2, 4, 5, 8), "k": torch.ones(2, 2, 7, 8), "v": torch.ones(2, 2, 7, 3)}
    return ka.attention(**operands | changes)


def packed(**changes):
    operands = {"q": torch.ones(6, 4, 8), "k": torch.ones(6, 2, 8), "v": torch.ones(6, 2, 3)}
    return ka.attention_packed(**operands | {"cu_seqlens_q": torch.tensor([0, 2, 6])} | changes)


def test_signatures():
    def spelled(function):
        signature = inspect.signature(function)
        bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
        return str(inspect.Signature(bare))

    keywords = (
        "*, causal=False, window=None, mask=None, scale=None, softcap=None, bias=None, score_mod=None, "
        "sink=None, dropout_p=0, return_lse=False, precision='high', deterministic=False, backend='auto')"
    )
    assert spelled(ka.attention) == "(q, k, v, " + keywords
    assert spelled(ka.attention_packed) == "(q, k, v, cu_seqlens_q, cu_seqlens_k=None, " + keywords
    assert spelled(ka.scaled_dot_product_attention) == (
        "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False, "
        "*, precision='high', backend='auto')"
    )


@pytest.mark.parametrize("call", [padded, packed])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
        ({"v": torch.ones(7, 3)}, ValueError, r"v must have shape \[.*Dv\], got \[7, 3\]"),
        ({"scale": "1"}, TypeError, "scale must be a number, got str"),
        ({"scale": float("nan")}, ValueError, "scale must be finite, got nan"),
        ({"precision": "low"}, ValueError, "precision must be 'high' or 'highest', got 'low'"),
        ({"deterministic": 1}, TypeError, "deterministic must be a bool, got int"),
        ({"causal": None}, TypeError, "causal must be a bool"),
        ({"window": (-2, 0)}, ValueError, r"window\[0\] must be at least -1, got -2"),
        ({"mask": ka.Targets(1), "causal": True}, ValueError, "has its own causality"),
        ({"mask": "causal"}, TypeError, "mask must be .*Intervals, Targets or None, got str"),
        ({"backend": "cudnn"}, ValueError, "backend must be 'auto', 'cute' or 'torch', got 'cudnn'"),
        ({"backend": "cute"}, ka.UnsupportedError, "the inputs are on cpu"),
    ],
)
def test_arguments_of_both_layouts(call, changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(4, 5, 8)}, ValueError, r"q must have shape \[B, H, Sq, D\], got \[4, 5, 8\]"),
        ({"q": torch.ones(2, 4, 5, 8).long()}, TypeError, "q must have dtype .* got torch.int64"),
        ({"q": torch.ones(2, 0, 5, 8)}, ValueError, "q must have at least one head"),
        (
            {"k": torch.ones(2, 2, 7, 8).half()},
            TypeError,
            "k must have dtype torch.float32, got torch.float16",
        ),
        ({"k": torch.ones(2, 2, 7, 8, device="meta")}, ValueError, "k must be on cpu"),
        ({"k": torch.ones(1, 2, 7, 8)}, ValueError, "k must have q's batch size 2, got 1"),
        (
            {"k": torch.ones(2, 3, 7, 8)},
            ValueError,
            "k must have a number of heads that divides q's 4, got 3",
        ),
        ({"k": torch.ones(2, 2, 7, 9)}, ValueError, "k must have q's head size 8, got 9"),
        ({"v": torch.ones(1, 2, 7, 3)}, ValueError, r"k's B = 2, .* got \[1, 2, 7, 3\]"),
        ({"v": torch.ones(2, 4, 7, 3)}, ValueError, r"Hk = 2 .* got \[2, 4, 7, 3\]"),
        ({"v": torch.ones(2, 2, 6, 3)}, ValueError, r"Sk = 7, .* got \[2, 2, 6, 3\]"),
        ({"v": torch.ones(2, 2, 7, 0)}, ValueError, "Dv >= 1"),
        ({"mask": torch.ones(5, 7)}, TypeError, "mask must have dtype torch.bool, got torch.float32"),
        ({"mask": bools(5, 7, device="meta")}, ValueError, "mask must be on cpu"),
        ({"mask": bools(2, 5, 7)}, ValueError, r"mask must broadcast to .* \[2, 4, 5, 7\], got \[2, 5, 7\]"),
        ({"mask": bools(1, 2, 4, 5, 7)}, ValueError, "mask must broadcast to"),
        ({"mask": bools(5, 7), "window": 3}, TypeError, "window must be a pair"),
        ({"mask": intervals(10, 1, 2)}, ValueError, r"mask.bounds must have shape \[B or 1, Sq, n, 2\]"),
        ({"mask": intervals(3, 5, 1, 2)}, ValueError, r"B = 2 and Sq = 5, got \[3, 5, 1, 2\]"),
        ({"mask": intervals(2, 1, 1, 2)}, ValueError, r"B = 2 and Sq = 5, got \[2, 1, 1, 2\]"),
        ({"mask": intervals(2, 5, 1, 3)}, ValueError, r"got \[2, 5, 1, 3\]"),
        ({"mask": intervals(2, 5, 1, 2, dtype=torch.int16)}, TypeError, "mask.bounds must have dtype"),
        ({"mask": ka.Targets(torch.tensor([1]))}, ValueError, "a count for each of the 2 sequences, got 1"),
    ],
)
def test_padded_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        padded(**changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(1, 6, 4, 8)}, ValueError, r"q must have shape \[Tq, H, D\]"),
        ({"cu_seqlens_q": [0, 6]}, TypeError, "cu_seqlens_q must be a tensor, got list"),
        ({"cu_seqlens_k": torch.tensor([0, 6])}, ValueError, "cu_seqlens_k must have B . 1 = 3 offsets"),
        ({"mask": bools(6, 6)}, TypeError, "mask must be Intervals, Targets or None, got Tensor"),
        ({"mask": intervals(1, 6, 1, 2)}, ValueError, r"mask.bounds must have shape \[Tq, n, 2\]"),
    ],
)
def test_packed_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        packed(**changes)
