"""Softmax attention's passes for a caller that keeps only `out` and `lse` between them. No autograd.

A precise backward needs more than those two, so it runs the forward again.
"""

import torch
from torch import Tensor

from keen_attn.ops.scored_dispatch import must_repeat
from keen_attn.ops.softmax_dispatch import Requests, scored
from keen_attn.options import Scoring, SoftmaxOptions, Tables

# Two values of `lse` this close are one row's: other keys would move `out` by less than its rounding.
_RTOL, _ATOL = 2**-20, 2**-12
_NO_SINK_SEED_OR_BLOCKS = None, None, None


def forward(q: Tensor, k: Tensor, v: Tensor, options: SoftmaxOptions) -> tuple[Tensor, Tensor]:
    """`out` and `lse`, as `attention` or `attention_packed` gives them."""
    return _forward(q, k, v, options, training=False)[:2]


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: SoftmaxOptions
) -> tuple[Tensor, ...]:
    """`dq`, `dk` and `dv`. As in ring attention, `out` and `lse` may cover more keys than `k`.

    These keys then hold a share of a row's weight, and get the gradients that merging would hand them.
    A row that is whole takes nothing from `out` and `lse`, whose rounding would spoil its gradients.
    """
    own_out, own_lse, stats = _forward(q, k, v, options, training=True)
    is_whole = torch.isclose(own_lse, lse.to(own_lse.dtype), _RTOL, _ATOL) | own_lse.isneginf()
    share = (own_lse - lse).exp_().masked_fill_(is_whole, 1)
    pull = (own_out - out).to(share.dtype).mul_(dout).sum(-1)
    dlse = (share * pull).masked_fill_(is_whole, 0).contiguous()
    dout = torch.mul(dout, share[..., None], out=torch.empty_like(own_out))
    operands = dout, dlse, q, k, v, *_NO_SINK_SEED_OR_BLOCKS, own_out, own_lse, stats
    flat = scored.backward.parameters.flatten((*operands, *_settings(options), 0))
    return scored.backward.call_flat(flat)[:3]


def _forward(
    q: Tensor, k: Tensor, v: Tensor, options: SoftmaxOptions, training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    arguments = q, k, v, *_NO_SINK_SEED_OR_BLOCKS, *_settings(options), training
    return scored.forward.call_flat(scored.forward.parameters.flatten(arguments))


def _settings(options: SoftmaxOptions) -> tuple[Tables, SoftmaxOptions, Scoring, Requests]:
    return Tables(), options, Scoring(), Requests(True, False, 0, must_repeat(False, False))
