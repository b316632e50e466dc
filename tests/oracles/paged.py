"""Softmax attention over a paged cache in fp64, one request at a time."""

from itertools import pairwise

import torch


def _keys(cache, pages, length, scale):
    """`[Hk, length, D]` of one request."""
    used = [cache[page].cpu().double() for page in pages[: -(-length // cache.shape[1])]]
    scale = torch.as_tensor(1 if scale is None else scale, dtype=torch.float64).cpu().reshape(-1, 1, 1)
    return torch.cat(used)[:length].transpose(0, 1) * scale


def attention_paged(
    q, k_cache, v_cache, cu_seqlens_q, seqlens_k, block_table, causal=False, window=None, scale=None,
    softcap=None, score_mod=None, sink=None, k_scale=None, v_scale=None,
):  # fmt: skip
    """`out` and `lse`, on the CPU. `score_mod` gets tensors on `q`'s device."""
    device, q = q.device, q.detach().cpu().double()
    rows, heads, head_dim = q.shape
    out, lse = q.new_zeros(rows, heads, v_cache.shape[3]), q.new_full((rows, heads), -torch.inf)
    left, right = (None if x == -1 else x for x in window or (None, None))
    for b, (first, last) in enumerate(pairwise(cu_seqlens_q.tolist())):
        if first == last or not (length := int(seqlens_k[b])):
            continue
        pages = [b] if block_table is None else block_table[b].tolist()
        k, v = (
            _keys(cache, pages, length, factor).repeat_interleave(heads // cache.shape[2], 0)
            for cache, factor in ((k_cache, k_scale), (v_cache, v_scale))
        )
        scores = q[first:last].transpose(0, 1) @ k.mT * (head_dim**-0.5 if scale is None else scale)
        i, j = torch.arange(last - first)[:, None], torch.arange(length)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if score_mod is not None:
            place = scores, torch.tensor(b), torch.arange(heads)[:, None, None], i, j
            scores = score_mod(*(x.to(device) for x in place)).cpu().expand_as(scores)
        ahead = j - (i + length - (last - first))
        for limit, distance in ((0 if causal else right, ahead), (left, -ahead)):
            if limit is not None:
                scores = scores.masked_fill(distance > limit, -torch.inf)
        lse[first:last] = scores.logsumexp(2).T
        sinks = torch.full((heads,), -torch.inf) if sink is None else sink.detach().cpu()
        logits = torch.cat([scores, sinks.double()[:, None, None].expand(-1, last - first, 1)], 2)
        weights = logits.softmax(2)[..., :-1].masked_fill((scores == -torch.inf).all(2, keepdim=True), 0)
        out[first:last] = (weights @ v).transpose(0, 1)
    return out, lse
