"""Bad arguments among those that modify scores, and bad parts for `merge_attention`."""

from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, noop_mask

import keen_attn as ka

Q, K = torch.ones(2, 4, 5, 8), torch.ones(2, 2, 7, 8)
PACKED = (
    torch.ones(6, 4, 8),
    torch.ones(9, 2, 8),
    torch.ones(9, 2, 8),
    torch.tensor([0, 2, 6]),
    torch.tensor([0, 5, 9]),
)
padded, packed = partial(ka.attention, Q, K, K), partial(ka.attention_packed, *PACKED)
hstu = partial(ka.hstu_attention, *PACKED, scaling_seqlen=1)


@pytest.mark.parametrize("call", [padded, packed])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *(
            ({"softcap": x}, ValueError, "softcap must be")
            for x in (0, -1.0, torch.inf, torch.nan, 1e-30, 1e30)
        ),
        ({"softcap": "50"}, TypeError, "softcap must be a number, got str"),
        ({"sink": 1.0}, TypeError, "sink must be a tensor, got float"),
        ({"sink": torch.zeros(2)}, ValueError, r"sink must have shape \[H\] = \[4\], got \[2\]"),
        ({"sink": torch.zeros(4, 1)}, ValueError, r"sink must have shape \[H\]"),
        ({"sink": torch.zeros(4).long()}, TypeError, "sink must have a floating-point dtype"),
        ({"sink": torch.zeros(4, device="meta")}, ValueError, "sink must be on cpu"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must be from 0 to 1"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
        ({"dropout_p": torch.nan}, ValueError, "dropout_p must be finite"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a number"),
        ({"dropout_p": False}, TypeError, "dropout_p must be a number"),
        ({"return_lse": 0}, TypeError, "return_lse must be a bool"),
    ],
)
def test_a_bad_keyword(call, changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


@pytest.mark.parametrize("call", [padded, packed, hstu])
@pytest.mark.parametrize(
    ("bias", "error", "message"),
    [
        (1.0, TypeError, "bias must be a tensor"),
        (torch.ones(5, 7, dtype=torch.bool), TypeError, "bias must have a floating-point dtype"),
        (torch.ones(5, 7, device="meta"), ValueError, "bias must be on cpu"),
        (torch.ones(5, 7).to_sparse(), TypeError, "must be dense"),
        (torch.ones(2, 5, 7), ValueError, r"bias must broadcast to \[B, H, Sq, Sk\]"),
        (torch.ones(3, 4, 5, 7), ValueError, "bias must broadcast"),
        (torch.ones(1, 2, 4, 5, 7), ValueError, "bias must broadcast"),
    ],
)
def test_a_bad_bias(call, bias, error, message):
    with pytest.raises(error, match=message):
        call(bias=bias)


@pytest.mark.parametrize("call", [packed, hstu])
def test_a_packed_bias_must_cover_the_longest_lengths(call):
    assert torch.equal(call(bias=torch.zeros(4, 5)), call(bias=torch.zeros(1, 1)))
    with pytest.raises(ValueError, match="bias must cover the 4 queries of sequence 1, got a size of 3"):
        call(bias=torch.zeros(3, 5))
    with pytest.raises(ValueError, match="bias must cover the 5 keys of sequence 0, got a size of 4"):
        call(bias=torch.zeros(4))


@pytest.mark.parametrize(
    ("sizes", "changes", "error", "message"),
    [
        ((1, 1, 5, 8), {}, ValueError, r"BlockMask for Sq = 5 and Sk = 7, got one for \(5, 8\)"),
        ((3, 1, 5, 7), {}, ValueError, "mask.kv_num_blocks must have shape .* B = 2"),
        ((1, 2, 5, 7), {}, ValueError, "mask.kv_num_blocks must have shape .* H = 4"),
        ((1, 1, 5, 7), {"BLOCK_SIZE": (2, 2)}, ValueError, "rows = 3"),
        (
            (1, 1, 5, 7),
            {"kv_indices": torch.zeros(1, 1, 2, 1).int()},
            ValueError,
            "must have a list for each",
        ),
        ((1, 1, 5, 7), {"kv_indices": torch.zeros(1, 1, 1, 1)}, TypeError, "mask.kv_indices must have dtype"),
        ((1, 1, 5, 7), {"mask_mod": lambda b, h, i, j: i - j}, TypeError, "mask_mod must return a bool"),
    ],
)
def test_a_bad_block_mask(sizes, changes, error, message):
    mask = create_block_mask(noop_mask, *sizes, "cpu")
    vars(mask).update(changes)
    with pytest.raises(error, match=message):
        padded(mask=mask)


@pytest.mark.parametrize("call", [packed, hstu])
def test_packed_calls_take_no_block_mask(call):
    with pytest.raises(TypeError, match="mask must be Intervals, Targets or None, got BlockMask"):
        call(mask=create_block_mask(noop_mask, 1, 1, 6, 9, "cpu"))


LSE = Q[..., 0]


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        (Q, [LSE], TypeError, "outs must be a list or tuple"),
        ([], [], ValueError, "one tensor for each part, got 0 and 0"),
        ([Q, Q], [LSE], ValueError, "one tensor for each part, got 2 and 1"),
        ([Q, K], [LSE, LSE], ValueError, r"outs\[1\] must have shape"),
        ([Q, Q.half()], [LSE, LSE], TypeError, r"outs\[1\] must have dtype"),
        ([Q, Q], [LSE, LSE.mT], ValueError, r"lses\[1\] must have shape \[B, H, Sq\]"),
        ([Q], [LSE.half()], TypeError, r"lses\[0\] must have dtype"),
    ],
)
def test_bad_parts(outs, lses, error, message):
    with pytest.raises(error, match=message):
        ka.merge_attention(outs, lses)
