"""`eager.softmax` for calls with a `Scoring`.

Scores are scaled and modified in fp64, and so lose nothing before their maximum is taken out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from keen_attn.eager import softmax
from keen_attn.eager.blocks import BlockGrid
from keen_attn.eager.packing import Group, cut
from keen_attn.eager.precision import accumulating
from keen_attn.eager.scoring import Scored, Scorer
from keen_attn.eager.strips import Strip, plan
from keen_attn.options import Scoring, SoftmaxOptions, Tensors


class _Rows(NamedTuple):
    scored: Scored
    weights: Tensor  # they sum to 1, or are all 0. Neither the sink nor dropout has touched them
    lse: Tensor
    share: Tensor | float  # of the keys, beside the sink
    rest: Tensor | float  # the sink's


class Weigher:
    """Turns a strip's queries and keys into weights. `scale` is a number or `[kv_heads, 1, 1]`."""

    def __init__(
        self, tensors: Tensors, scoring: Scoring, kv_heads: int, scale: Tensor | float, dtype: torch.dtype
    ) -> None:
        q, self.kv_heads, self.scale, self.sink = tensors["q"], kv_heads, scale, tensors.get("sink")
        self.dtype, self.score_dtype = dtype, softmax.dtype_of_scores(q, dtype)
        self.wide = torch.float32 if q.is_mps else torch.float64
        self.scorer = Scorer(tensors, scoring, self.kv_heads)

    def rows(self, group: Group, strip: Strip, group_q: Tensor, k: Tensor) -> _Rows:
        members, q = group_q.shape[3], cut(group_q, strip.queries)
        scores = (q.to(self.score_dtype) @ k.to(self.score_dtype).mT).to(self.wide).mul_(self.scale)
        keys = torch.cat([group.keys.positions[run] for run in strip.runs])
        scored = self.scorer.apply(scores, group, strip.queries, keys)
        scores = scored.scores
        for columns, hidden in strip.hidden:
            scores.unflatten(2, (-1, members))[..., columns].masked_fill_(hidden, -math.inf)
        top = scores.amax(3, keepdim=True)
        is_empty = top == -math.inf
        weights = scores.sub_(top.masked_fill(is_empty, 0)).to(self.dtype).exp_()
        total = weights.sum(3, keepdim=True).clamp_(min=1)
        lse = top + total.to(self.wide).log()
        if self.sink is None:
            return _Rows(scored, weights.div_(total), lse, 1.0, 0.0)
        sink = self.sink.to(self.wide).view(-1, 1, members, 1)
        lead = (lse.unflatten(2, (-1, members)) - sink).flatten(2, 3).masked_fill_(is_empty, -math.inf)
        share, rest = lead.sigmoid().to(self.dtype), lead.neg().sigmoid().to(self.dtype)
        return _Rows(scored, weights.div_(total), lse, share, rest)


class _Pass(Weigher):
    """What both passes do alike."""

    def __init__(
        self, tensors: Tensors, options: SoftmaxOptions, scoring: Scoring, dtype: torch.dtype
    ) -> None:
        q, k = softmax.rows_first(tensors, "q k")
        super().__init__(tensors, scoring, k.shape[-2], options.scale_for(q.shape[-1]), dtype)
        grid = BlockGrid(tensors["blocks"], *scoring.block_size) if "blocks" in tensors else None
        offsets = options.cu_seqlens_q, options.cu_seqlens_k
        self.groups = plan(q, k, *offsets, options.mask, options.allowed, grid)


def _by_row(x: Tensor) -> Tensor:
    """`lse` or its gradient, laid out as an operand of one feature."""
    return (x if x.ndim == 2 else x.transpose(1, 2))[..., None]


def forward(tensors: Tensors, options: SoftmaxOptions, scoring: Scoring) -> None:
    (q, k, v, out), lse = softmax.rows_first(tensors, "q k v out"), tensors.get("lse")
    with accumulating(q) as dtype:
        call = _Pass(tensors, options, scoring, dtype)
        out.zero_()
        if "stats" in tensors:
            tensors["stats"].zero_()
        if lse is not None:
            lse.fill_(-math.inf)
        for group, strips in call.groups:
            group_q = group.queries.gather_heads(q, call.kv_heads, dtype)
            group_k, group_v = (group.keys.gather_heads(x, call.kv_heads, dtype) for x in (k, v))
            group_out = group_q.new_zeros(*group_q.shape[:4], v.shape[-1])
            group_lse = group_q.new_full((*group_q.shape[:4], 1), -math.inf)
            for strip in strips:
                rows = call.rows(group, strip, group_q, strip.take(group_k))
                weights = rows.weights if rows.scored.keep is None else rows.weights.mul_(rows.scored.keep)
                cut(group_out, strip.queries).copy_((weights @ strip.take(group_v)).mul_(rows.share))
                cut(group_lse, strip.queries).copy_(rows.lse)
            group.queries.scatter_heads(group_out, out)
            if lse is not None:
                group.queries.scatter_heads(group_lse, _by_row(lse))


def backward(tensors: Tensors, options: SoftmaxOptions, scoring: Scoring) -> None:
    (dout, q, k, v, dq, dk, dv), dlse = (
        softmax.rows_first(tensors, "dout q k v dq dk dv"),
        tensors.get("dlse"),
    )
    with accumulating(q) as dtype:
        call = _Pass(tensors, options, scoring, dtype)
        kv_heads = call.kv_heads
        for grad in (dq, dk, dv):
            grad.zero_()
        dsink = q.new_zeros(kv_heads, q.shape[-2] // kv_heads, dtype=call.wide)
        for group, strips in call.groups:
            _, queries, keys = group
            group_q, group_dout = (queries.gather_heads(x, kv_heads, dtype) for x in (q, dout))
            group_k, group_v = (keys.gather_heads(x, kv_heads, dtype) for x in (k, v))
            group_dq, group_dk, group_dv = map(torch.zeros_like, (group_q, group_k, group_v))
            group_dlse = None if dlse is None else queries.gather_heads(_by_row(dlse), kv_heads, dtype)
            for strip in strips:
                strip_k, strip_dout = strip.take(group_k), cut(group_dout, strip.queries)
                rows = call.rows(group, strip, group_q, strip_k)
                strip_dlse = None if group_dlse is None else cut(group_dlse, strip.queries)
                dscores, pull = _dscores(rows, strip_dout @ strip.take(group_v).mT, strip_dlse)
                dsink -= pull.unflatten(2, (-1, dsink.shape[1])).sum((0, 2, 4), dtype=call.wide)
                dscores = call.scorer.differentiate(rows.scored, dscores)
                weights = rows.weights if rows.scored.keep is None else rows.weights.mul_(rows.scored.keep)
                strip.add(group_dv, weights.mT @ (strip_dout * rows.share))
                strip.add(group_dk, dscores.mT @ cut(group_q, strip.queries))
                cut(group_dq, strip.queries).copy_(dscores @ strip_k)
            queries.scatter_heads(group_dq.mul_(call.scale), dq)
            keys.scatter_heads(group_dk.mul_(call.scale), dk)
            keys.scatter_heads(group_dv, dv)
        call.scorer.finish()
        if "dsink" in tensors:
            tensors["dsink"].copy_(dsink.flatten())


def _dscores(rows: _Rows, dweights: Tensor, dlse: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradients of the modified scores, and what each row takes from the sink's.

    As in `eager.softmax`, `dweights` are measured from their value at each row's top key.
    """
    weights = rows.weights
    if rows.scored.keep is not None:
        dweights.mul_(rows.scored.keep)
    top = dweights.gather(3, weights.max(3, keepdim=True).indices)
    rise = dweights.sub_(top).mul_(weights)
    mean = rise.sum(3, keepdim=True)
    pull = (mean + top) * rows.share * rows.rest
    # A row of these sums to `expected`, where without a sink or `dlse` it would sum to zero.
    expected = pull if dlse is None else pull + dlse.masked_fill(rows.lse == -math.inf, 0)
    return rise.addcmul_(weights, mean, value=-1).mul_(rows.share).addcmul_(weights, expected), pull
