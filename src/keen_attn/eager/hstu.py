"""HSTU attention in plain PyTorch. The backward recomputes the scores, so memory stays linear in length.

Within a group, tensors are `[sequences, kv_heads, rows, heads per kv head, size]`. The query heads that share
a key head are thus more rows of one matrix product, which also sums their key and value gradients.
"""

import torch
from torch import Tensor
from torch.nn.functional import silu

from keen_attn.eager.blocks import Block, plan
from keen_attn.eager.packing import Group, cut, unpage
from keen_attn.eager.precision import accumulating
from keen_attn.eager.scoring import Scored, Scorer
from keen_attn.options import HstuOptions, Tensors, pick

_HIDDEN = -1e30  # SiLU and its derivative are both exactly 0 here, so one fill masks both


def forward(tensors: Tensors, options: HstuOptions) -> None:
    q, k, v, out, cache, *pages = pick(tensors, "q k v out kv_cache page_ids page_indptr")
    cu_q, cu_k = options.cu_seqlens_q, options.cu_seqlens_k
    alpha, scale = options.alpha, 1 / options.scaling_seqlen
    with accumulating(q) as dtype:
        out.zero_()
        if cache is not None:
            k, v, cu_k = unpage(cache, k, v, cu_q, cu_k, pages[0], pages[1], options.mask.num_targets)
        scorer = None if options.scoring is None else Scorer(tensors, options.scoring, k.shape[1])
        alone = cache is not None and options.deterministic
        for group, blocks in plan(cu_q, cu_k, options.mask, q.shape[1], alone):
            _, queries, keys = group
            group_q = queries.gather_heads(q, k.shape[1], dtype).mul_(alpha)
            group_k, group_v = (keys.gather_heads(x, k.shape[1], dtype) for x in (k, v))
            group_out = group_q.new_zeros(*group_q.shape[:4], v.shape[2])
            for block in blocks:
                weights = silu(_scores(group_q, group_k, group, block, scorer)[0], inplace=True)
                cut(group_out, block.queries).add_(weights @ cut(group_v, block.keys))
            queries.scatter_heads(group_out.mul_(scale), out)


def backward(tensors: Tensors, options: HstuOptions) -> None:
    dout, q, k, v, dq, dk, dv = pick(tensors, "dout q k v dq dk dv")
    alpha, scale = options.alpha, 1 / options.scaling_seqlen
    with accumulating(q) as dtype:
        for grad in (dq, dk, dv):
            grad.zero_()
        groups = plan(options.cu_seqlens_q, options.cu_seqlens_k, options.mask, q.shape[1])
        scorer = None if options.scoring is None else Scorer(tensors, options.scoring, k.shape[1])
        for group, blocks in groups:
            _, queries, keys = group
            group_q = queries.gather_heads(q, k.shape[1], dtype).mul_(alpha)
            group_dout = queries.gather_heads(dout, k.shape[1], dtype)
            group_k, group_v = (keys.gather_heads(x, k.shape[1], dtype) for x in (k, v))
            group_dq, group_dk, group_dv = (torch.zeros_like(x) for x in (group_q, group_k, group_v))
            for block in blocks:
                rows, columns, _ = block
                scores, scored = _scores(group_q, group_k, group, block, scorer)
                block_dout = cut(group_dout, rows)
                dscores = torch.ops.aten.silu_backward(block_dout @ cut(group_v, columns).mT, scores)
                if scorer is not None and scored is not None:
                    dscores = scorer.differentiate(scored, dscores)
                cut(group_dv, columns).add_(silu(scores, inplace=True).mT @ block_dout)
                cut(group_dk, columns).add_(dscores.mT @ cut(group_q, rows))
                cut(group_dq, rows).add_(dscores @ cut(group_k, columns))
            queries.scatter_heads(group_dq.mul_(alpha * scale), dq)
            keys.scatter_heads(group_dk.mul_(scale), dk)
            keys.scatter_heads(group_dv.mul_(scale), dv)
        if scorer is not None:
            scorer.finish(scale)


def _scores(
    q: Tensor, k: Tensor, group: Group, block: Block, scorer: Scorer | None
) -> tuple[Tensor, Scored | None]:
    scores, scored = cut(q, block.queries) @ cut(k, block.keys).mT, None
    if scorer is not None:
        scored = scorer.apply(scores, group, block.queries, group.keys.positions[block.keys])
        scores = scored.scores.clamp_(min=_HIDDEN)
    if block.hidden is not None:
        scores.unflatten(2, (-1, q.shape[3])).masked_fill_(block.hidden, _HIDDEN)
    return scores, scored
