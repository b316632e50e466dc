"""The indexer's loss in plain PyTorch, a block of queries at a time. Arguments are those of the kernels.

`slopes[t, n]` is the derivative of `loss[t]` by the index logit of `ids[t, n]`. The forward saves it, so the
backward needs nothing of the attention.
"""

import torch
from torch import Tensor

from keen_attn.eager.precision import accumulating
from keen_attn.eager.selection import blocks, new_total, working_dtype


def forward(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    loss: Tensor,
    slopes: Tensor | None,
    index_scale: float,
    attn_scale: float,
) -> None:
    with accumulating(q) as least:
        loss.zero_()
        if slopes is not None:
            slopes.zero_()
        for block in blocks(ids, len(kv), working_dtype(q, least), index_q, q):
            target = block.attend(q, block.gather(kv), attn_scale)[0].mean(1)
            active = (block.take(index_q) @ block.gather(index_k).mT).relu_()
            log_guess = block.log_softmax(block.take(weights)[:, None] @ active, index_scale)[0][:, 0]
            terms = torch.xlogy(target, target).sub_(target * log_guess)
            loss[block.rows] = terms.masked_fill_(block.skipped, 0).sum(1)
            if slopes is not None:
                slopes[block.rows] = log_guess.exp_().sub_(target).masked_fill_(block.skipped, 0)


def backward(
    dloss: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    ids: Tensor,
    slopes: Tensor,
    dindex_q: Tensor,
    dindex_k: Tensor,
    dweights: Tensor,
    index_scale: float,
    deterministic: bool,
) -> None:
    with accumulating(index_q) as least:
        dtype = working_dtype(index_q, least)
        dindex_q.zero_()
        dweights.zero_()
        total = new_total(index_k, dtype)
        for block in blocks(ids, len(index_k), dtype, index_q):
            queries, keys = block.take(index_q), block.gather(index_k)
            dscores = block.take(slopes) * (index_scale * block.take(dloss))[:, None]
            dscores.masked_fill_(block.skipped, 0)
            active = (queries @ keys.mT).relu_().masked_fill_(block.skipped[:, None], 0)
            dweights[block.rows] = (active @ dscores[..., None])[..., 0]
            dproducts = (block.take(weights)[..., None] * dscores[:, None]).masked_fill_(active == 0, 0)
            dindex_q[block.rows] = dproducts @ keys
            block.scatter(total, dproducts.mT @ queries, deterministic)
        dindex_k.copy_(total[:-1])
