"""The indexer's loss in plain PyTorch, a block of queries at a time.

`slopes[t, n]` is the derivative of `loss[t]` by the index logit of `ids[t, n]`. The forward saves it, so the
backward needs nothing of the attention.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.eager.precision import accumulating
from keen_attn.eager.selection import blocks, new_total
from keen_attn.options import LossOptions, Tensors, pick


def forward(tensors: Tensors, options: LossOptions) -> None:
    index_q, index_k, weights, q, kv, ids, extra = pick(tensors, "index_q index_k weights q kv ids extra_lse")
    (loss, slopes), index_scale, attn_scale = (
        pick(tensors, "losses slopes"),
        options.index_scale,
        options.attn_scale,
    )
    with accumulating(q) as dtype:
        loss.zero_()
        if slopes is not None:
            slopes.zero_()
        for block in blocks(ids, len(kv), dtype, index_q, q):
            heads, lse = block.attend(q, block.gather(kv), attn_scale)
            if extra is None:
                target = heads.mean(1)
            else:
                target = heads.mul_(log_shares(lse, extra[block.rows]).exp_()).sum(1)
            active = (block.take(index_q) @ block.gather(index_k).mT).relu_()
            log_guess = block.log_softmax(block.take(weights)[:, None] @ active, index_scale)[0][:, 0]
            terms = torch.xlogy(target, target).sub_(target * log_guess)
            loss[block.rows] = terms.masked_fill_(block.skipped, 0).sum(1)
            if slopes is not None:
                slopes[block.rows] = log_guess.exp_().sub_(target).masked_fill_(block.skipped, 0)


def log_shares(lse: Tensor, extra_lse: Tensor) -> Tensor:
    """`[rows, H, 1]`: each head's part in the target. Logs keep it however far `extra_lse` leads."""
    return F.logsigmoid(lse - extra_lse[..., None].to(lse.dtype)).log_softmax(1)


def backward(tensors: Tensors, index_scale: float, deterministic: bool) -> None:
    dloss, index_q, index_k, weights, ids, slopes = pick(tensors, "dloss index_q index_k weights ids slopes")
    dindex_q, dindex_k, dweights = pick(tensors, "dq dk dweights")
    with accumulating(index_q) as dtype:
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
