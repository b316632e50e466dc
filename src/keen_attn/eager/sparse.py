"""Sparse MLA in plain PyTorch: each block of queries gathers its keys, so memory stays linear in length.

With whole rows at hand, the backward needs nothing from the forward.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from keen_attn.eager.precision import accumulating
from keen_attn.eager.selection import Block, blocks, new_total
from keen_attn.options import SparseOptions, Tensors, pick


def forward(tensors: Tensors, options: SparseOptions) -> None:
    kv, ids = pick(tensors, "kv ids")
    attend(tensors, options, ids, len(kv), lambda block: block.gather(kv))


def attend(
    tensors: Tensors, options: SparseOptions, ids: Tensor, count: int, gather: Callable[[Block], Tensor]
) -> None:
    """The forward over `count` keys, which `gather` finds as `Block.gather` does."""
    (q, sink, out, lse), scale = pick(tensors, "q sink out lse"), options.scale
    with accumulating(q) as dtype:
        out.zero_()
        lse.fill_(-math.inf)
        for block in blocks(ids, count, dtype, q, alone=options.deterministic):
            keys = gather(block)
            weights, block_lse = block.attend(q, keys, scale)
            if sink is not None:
                weights.mul_(_lead(block_lse, sink).sigmoid_())
            out[block.rows] = weights @ keys[..., : out.shape[2]]
            lse[block.rows] = block_lse[..., 0]


def backward(tensors: Tensors, options: SparseOptions) -> None:
    dout, dlse, q, kv, ids, sink, dq, dkv, dsink = pick(tensors, "dout dlse q kv ids sink dq dkv dsink")
    scale, deterministic = options.scale, options.deterministic
    with accumulating(q) as dtype:
        value_dim = dout.shape[2]
        dq.zero_()
        kv_total, sink_total = new_total(kv, dtype), q.new_zeros(q.shape[1], dtype=dtype)
        for block in blocks(ids, len(kv), dtype, q):
            keys = block.gather(kv)
            weights, block_lse = block.attend(q, keys, scale)
            block_dout = block.take(dout).masked_fill(block.empty, 0)
            rise, mean = _subtract_delta(block_dout @ keys[..., :value_dim].mT, weights)
            if sink is not None:
                lead = _lead(block_lse, sink)
                kept, lost = lead.sigmoid(), mean * lead.neg().sigmoid_()
                sink_total -= (kept * lost).sum((0, 2))
                rise.add_(lost).mul_(kept)
            if dlse is not None:
                rise.add_(block.take(dlse)[..., None].masked_fill(block.empty, 0))
            dscores = rise.mul_(weights).mul_(scale)
            if sink is not None:
                weights.mul_(kept)
            dq[block.rows] = dscores @ keys
            terms = dscores.mT @ block.take(q)
            terms[..., :value_dim] += weights.mT @ block_dout
            block.scatter(kv_total, terms, deterministic)
        dkv.copy_(kv_total[:-1])
        if dsink is not None:
            dsink.copy_(sink_total)


def _lead(lse: Tensor, sink: Tensor) -> Tensor:
    """The log of the keys' share of a row over the sink's. It is -inf with no keys, whatever the sink."""
    return torch.where(lse == -math.inf, lse, lse - sink[:, None].to(lse.dtype))


def _subtract_delta(dweights: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`dweights` less their weighted mean, in place, and that mean, which is the delta.

    They are first measured from the top key's, so that what the other keys add survives, however small.
    """
    anchor = dweights.gather(2, weights.argmax(2, keepdim=True))
    rest = (dweights.sub_(anchor) * weights).sum(2, keepdim=True)
    return dweights.sub_(rest), anchor + rest
