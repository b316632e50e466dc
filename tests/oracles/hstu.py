"""HSTU attention, one dense step a sequence, differentiable by autograd.

    out[i] = scale * sum_j keep[i, j] * silu(alpha * q[i] . k[j]) * v[j]

A mask is a function `(b, rows, p, j) -> bool [Lq, Lk]` of a sequence's index, its slice of packed query rows,
its queries' key positions `p [Lq, 1]` and its keys' positions `j [1, Lk]`.
"""

import torch
import torch.nn.functional as F


def _at(x, b):
    """A sequence's count, out of None, an int or a [B] tensor."""
    return 0 if x is None else x if isinstance(x, int) else int(x[b])


def window_mask(left=-1, right=-1):
    """Both ends are inclusive, and -1 is unbounded."""
    return lambda b, rows, p, j: ((j >= p - left) | (left < 0)) & ((j <= p + right) | (right < 0))


def intervals_mask(bounds):
    return lambda b, rows, p, j: ((bounds[rows, :, :1] <= j) & (j < bounds[rows, :, 1:])).any(1)


def nvidia_mask(num_contexts, num_targets, group_size):
    """Causal over [contexts | history | targets], with targets in groups."""

    def mask(b, rows, p, j):
        first = j.shape[1] - _at(num_targets, b)
        same_group = (p - first) // group_size == (j - first) // group_size
        return ((j <= p) & ((j < first) | same_group)) | ((p >= 0) & (p < _at(num_contexts, b)) & (j < first))

    return mask


def meta_mask(num_contexts, num_targets, max_attn_len, min_full_attn_len):
    """Distances count slots. All contexts share slot 0, and all targets share the last slot."""

    def mask(b, rows, p, j):
        contexts = _at(num_contexts, b)
        shift = max(contexts - 1, 0)
        last = j.shape[1] - shift - _at(num_targets, b)
        slot_p, slot_j = ((x - shift).clamp(min=0).clamp(max=last) for x in (p, j))
        gap = slot_p - slot_j
        exempt = (slot_p >= last - min_full_attn_len) & (min_full_attn_len > 0)
        keep = ((gap > 0) | (p == j)) & ((gap <= max_attn_len) | exempt)
        return keep | ((p >= 0) & (slot_p == 0) & (slot_j < last) & (contexts > 0))

    return mask


def mask_of(causal=False, window=None, mask=None):
    """The mask that the library's three mask arguments stand for."""
    if hasattr(mask, "num_targets"):
        if mask.max_attn_len:
            return meta_mask(mask.num_contexts, mask.num_targets, mask.max_attn_len, mask.min_full_attn_len)
        return nvidia_mask(mask.num_contexts, mask.num_targets, mask.group_size)
    band = window_mask(*(-1 if width is None else width for width in window or ()))
    diagonal = window_mask(-1, 0 if causal else -1)
    intervals = window_mask() if mask is None else intervals_mask(mask.bounds)
    return lambda *where: band(*where) & diagonal(*where) & intervals(*where)


def hstu(q, k, v, cu_q, cu_k, *, scaling_seqlen, alpha=1.0, **masks):
    """q [Tq, H, D], k [Tk, Hk, D], v [Tk, Hk, Dv] -> fp64 [Tq, H, Dv]. Rows of no sequence are zero."""
    mask = mask_of(**masks)
    q = q.double()
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    cu_q, cu_k = cu_q.tolist(), cu_k.tolist()
    parts = []
    for b in range(len(cu_q) - 1):
        rows, keys = slice(cu_q[b], cu_q[b + 1]), slice(cu_k[b], cu_k[b + 1])
        len_q, len_k = rows.stop - rows.start, keys.stop - keys.start
        p = torch.arange(len_k - len_q, len_k, device=q.device)[:, None]
        j = torch.arange(len_k, device=q.device)[None, :]
        scores = torch.einsum("ihd,jhd->hij", q[rows], k[keys])
        weights = torch.where(mask(b, rows, p, j), F.silu(alpha * scores), 0.0)
        parts.append(torch.einsum("hij,jhd->ihd", weights, v[keys]) / scaling_seqlen)
    before, after = (q.new_zeros(n, q.shape[1], v.shape[2]) for n in (cu_q[0], len(q) - cu_q[-1]))
    return torch.cat([before, *parts, after])
