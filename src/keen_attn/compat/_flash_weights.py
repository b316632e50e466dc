"""The matrix of weights that FlashAttention-2 returns beside dropout, so that a test can learn the mask."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.compat._flash import Scores
from keen_attn.compat._shared import refuse
from keen_attn.eager.dropout import kept
from keen_attn.ops.arguments import check_int
from keen_attn.ops.dropout import draw_seed
from keen_attn.runtime.streams import is_capturing

_BLOCK = 128  # the original pads both lengths to a multiple of this
_MOST_SCORES = 2**23  # that are worked on at once, unless one head has more


def next_seed(q: Tensor) -> Tensor:
    """The seed that the next call with dropout on this device will draw."""
    in_graph = is_compiling() or (q.is_cuda and is_capturing(q.device))
    refuse({"matrix of dropped weights in a graph (return_attn_probs with dropout_p above 0)": in_graph})
    with torch.random.fork_rng([q.device] if q.is_cuda else []):
        return draw_seed(q)


def padded(q: Tensor, k: Tensor, scores: Scores, rate: int, seed: Tensor) -> Tensor:
    """For `q [B, Sq, H, D]` and `k [B, Sk, Hk, D]`."""
    len_q, len_k = (torch.full(x.shape[:1], x.shape[1], device=x.device) for x in (q, k))
    return _signed_weights(q, k, len_q, len_k, scores, rate, seed)


def packed(
    q: Tensor,
    k: Tensor,
    offsets: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scores: Scores,
    rate: int,
    seed: Tensor,
) -> Tensor:
    """For `q [Tq, H, D]` and `k [Tk, Hk, D]`. It reads the offsets on the host."""
    q, k = _spread("q", q, offsets[0], longest[0]), _spread("k", k, offsets[1], longest[1])
    return _signed_weights(q, k, offsets[0].diff(), offsets[1].diff(), scores, rate, seed)


def _spread(side: str, x: Tensor, offsets: Tensor, longest: int) -> Tensor:
    """`[B, longest, H, D]`. The rows past a sequence's end repeat other rows."""
    least = max(offsets.diff().tolist(), default=0)
    places = torch.arange(check_int(f"max_seqlen_{side}", longest, least), device=x.device)
    if len(x) == 0:
        return x.new_zeros(len(offsets) - 1, len(places), *x.shape[1:])
    return x.detach()[(offsets[:-1, None] + places).clamp(0, len(x) - 1)]


def _signed_weights(
    q: Tensor, k: Tensor, len_q: Tensor, len_k: Tensor, scores: Scores, rate: int, seed: Tensor
) -> Tensor:
    """Each weight over its row's greatest, and negative if it is dropped. One that is masked is 0."""
    (batch, rows, heads, _), keys = q.shape, k.shape[1]
    result = q.new_zeros(batch, heads, rows + -rows % _BLOCK, keys + -keys % _BLOCK)
    if result.numel() == 0:
        return result
    keywords, shifts = scores.keywords(q, batch, len_k - len_q), len_k - len_q
    i, j = torch.arange(rows, device=q.device)[:, None], torch.arange(keys, device=q.device)
    pairs = torch.arange(batch * heads, device=q.device)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        for some in pairs.split(max(_MOST_SCORES // (rows * keys), 1)):
            b, h = (some // heads)[:, None, None], (some % heads)[:, None, None]
            seen = (i < len_q[b]) & (j < len_k[b]) & _in_window(j - i - shifts[b], keywords)
            score = _scores(q, k, keywords, b, h, i, j).masked_fill(~seen, -math.inf)
            weights = (score - score.amax(2, keepdim=True)).exp()
            weights = weights.where(kept(seed, rate, b, h, i, j), -weights).masked_fill(~seen, 0)
            result.flatten(0, 1)[some, :rows, :keys] = weights.to(result.dtype)
    return result


def _in_window(ahead: Tensor, keywords: dict[str, Any]) -> Tensor:
    left, right = keywords["window"] or (-1, -1)
    right = 0 if keywords["causal"] else right
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def _scores(
    q: Tensor, k: Tensor, keywords: dict[str, Any], b: Tensor, h: Tensor, i: Tensor, j: Tensor
) -> Tensor:
    dtype, group = torch.promote_types(q.dtype, torch.float32), q.shape[2] // k.shape[2]
    queries, keys = q[b.flatten(), :, h.flatten()], k[b.flatten(), :, h.flatten() // group]
    scale, cap, score_mod = keywords["scale"], keywords["softcap"], keywords["score_mod"]
    score = queries.to(dtype) @ keys.to(dtype).mT * (q.shape[3] ** -0.5 if scale is None else scale)
    score = score if cap is None else cap * torch.tanh(score / cap)
    return score if score_mod is None else score_mod(score, b, h, i, j)
