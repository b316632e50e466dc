"""The indexer's loss over whole ranges of keys in plain PyTorch, a tile of scores at a time.

Each query has a softmax for every head of the attention, and a last one for the indexer. The forward saves
two numbers of each, `norms[t, :, h]`: its top score before scaling, and what to subtract from the scaled
distances to that score to get log weights. A head's weights then sum to its share of the target.
"""

import math

import torch
from torch import Tensor

from keen_attn.eager.indexer_loss import log_shares
from keen_attn.eager.precision import accumulating, sum_dtype
from keen_attn.eager.sweeps import Sweep, Tile, sweeps
from keen_attn.options import LossOptions, Tensors, pick


class _Scores:
    """A sweep's scores. Each takes the sign of its scale, so that the highest has the most weight."""

    def __init__(self, tensors: Tensors, options: LossOptions, sweep: Sweep, dtype: torch.dtype) -> None:
        self.index_k, k = pick(tensors, "index_k k")
        self.k = k if k.ndim == 3 else k[:, None]
        self.sweep, self.least, self.dtype = sweep, sum_dtype(k), dtype
        self.index_q, self.weights, q = (
            x[sweep.rows].to(self.dtype).contiguous() for x in pick(tensors, "index_q weights q")
        )
        self.q = q.mul_(math.copysign(1, options.attn_scale)).unflatten(1, (self.k.shape[1], -1))
        self.signed_weights = self.weights[:, None] * math.copysign(1, options.index_scale)
        scales = [abs(options.attn_scale)] * q.shape[1] + [abs(options.index_scale)]
        self.scales = q.new_tensor(scales, dtype=self.least)[:, None]

    def of(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """`[rows, H + 1, keys]` with the indexer's last, and its heads' `[rows, Hi, keys]` after the ReLU."""
        index_k, k = (x[tile.keys].to(self.dtype) for x in (self.index_k, self.k))
        active = (self.index_q[tile.rows] @ index_k.T).relu_().masked_fill_(tile.hidden, 0)
        attention = torch.einsum("tghd,sgd->tghs", self.q[tile.rows], k).flatten(1, 2)
        return torch.cat([attention, self.signed_weights[tile.rows] @ active], 1).to(self.least), active

    def logits(self, scores: Tensor, tops: Tensor, tile: Tile) -> Tensor:
        """In place. Scaling large scores first would round away their differences."""
        return scores.sub_(tops).mul_(self.scales).masked_fill_(tile.hidden, -math.inf)

    def norms(self, extra_lse: Tensor | None) -> Tensor:
        lowest = torch.finfo(self.least).min
        tops = self.scales.new_full((len(self.q), *self.scales.shape), lowest)
        totals = torch.zeros_like(tops)
        for tile in self.sweep:
            scores, old = self.of(tile)[0], tops[tile.rows]
            new = torch.maximum(old, scores.masked_fill_(tile.hidden, lowest).amax(2, keepdim=True))
            kept = totals[tile.rows] * (old - new).clamp_(min=lowest).mul_(self.scales).exp_()
            totals[tile.rows] = kept + self.logits(scores, new, tile).exp_().sum(2, keepdim=True)
            tops[tile.rows] = new
        logs = totals.log_()
        if extra_lse is None:
            logs[:, :-1] += math.log(len(self.scales) - 1)
        else:
            logs[:, :-1] -= log_shares((tops * self.scales + logs)[:, :-1], extra_lse[self.sweep.rows])
        return torch.stack([tops, logs], 1)[..., 0]

    def distributions(self, scores: Tensor, norms: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        """The target and the log of the guess, each `[rows, 1, keys]`. Hidden keys may hold anything."""
        tops, logs = norms[tile.rows, :, :, None].unbind(1)
        log_weights = self.logits(scores, tops, tile).sub_(logs)
        return log_weights[:, :-1].exp_().sum(1, keepdim=True), log_weights[:, -1:]


def _sweeps(tensors: Tensors) -> list[Sweep]:
    index_q, q, k, starts, ends = pick(tensors, "index_q q k starts ends")
    return list(sweeps(starts, ends, len(k), q.shape[1] + index_q.shape[1]))


def forward(tensors: Tensors, options: LossOptions) -> None:
    q, extra_lse, losses, saved = pick(tensors, "q extra_lse losses norms")
    with accumulating(q) as dtype:
        losses.zero_()
        if saved is not None:
            saved.zero_()
        for sweep in _sweeps(tensors):
            scores = _Scores(tensors, options, sweep, dtype)
            norms, total = scores.norms(extra_lse), losses.new_zeros(len(sweep.rows))
            for tile in sweep:
                target, log_guess = scores.distributions(scores.of(tile)[0], norms, tile)
                terms = torch.xlogy(target, target).sub_(target * log_guess)
                total[tile.rows] += terms.masked_fill_(tile.hidden, 0).sum((1, 2))
            losses[sweep.rows] = total
            if saved is not None:
                saved[sweep.rows] = norms


def backward(tensors: Tensors, options: LossOptions) -> None:
    """Every sum has a fixed order."""
    dloss, index_k, saved, dq, dk, dweights = pick(tensors, "dloss index_k norms dq dk dweights")
    with accumulating(index_k) as dtype:
        dq.zero_()
        dweights.zero_()
        k_total = index_k.new_zeros(index_k.shape, dtype=dtype)
        for sweep in _sweeps(tensors):
            scores, norms = _Scores(tensors, options, sweep, dtype), saved[sweep.rows]
            factors = options.index_scale * dloss[sweep.rows, None, None].to(scores.dtype)
            q_total, weights_total = torch.zeros_like(scores.index_q), torch.zeros_like(scores.weights)
            queries = _finite(scores.index_q)
            for tile in sweep:
                raw, active = scores.of(tile)
                target, log_guess = scores.distributions(raw, norms, tile)
                dscores = (log_guess.exp_().sub_(target) * factors[tile.rows]).masked_fill_(tile.hidden, 0)
                weights_total[tile.rows] += (active @ dscores.mT)[..., 0]
                dproducts = (scores.weights[tile.rows, :, None] * dscores).masked_fill_(active == 0, 0)
                q_total[tile.rows] += dproducts @ _finite(index_k[tile.keys].to(scores.dtype))
                k_total[tile.keys] += dproducts.flatten(0, 1).T @ queries[tile.rows].flatten(0, 1)
            dq[sweep.rows], dweights[sweep.rows] = q_total.to(dq.dtype), weights_total.to(dweights.dtype)
        dk.copy_(k_total)


def _finite(x: Tensor) -> Tensor:
    """A NaN times a hidden pair's zero would reach other documents. Its own pairs carry it already."""
    return x.nan_to_num(0, 0, 0)
