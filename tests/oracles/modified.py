"""Softmax attention with modified scores, a sink, dropout and a log-sum-exp that has a gradient.

`oracle` is exact in fp64, on saturated rows too, where plain autograd is not.
"""

import numpy as np
import torch


def oracle(q, k, v, dout, modify=None, sink=-torch.inf, dlse=0.0, keep=1.0):
    """One head, `[S, D]`, whose rows all see a key.

    `keep` is dropout's mask over 1 - p. `dlse` is `[S, 1]`. `dscores` is the gradient of a bias.
    """
    q, k, v, dout = (t.double() for t in (q, k, v, dout))
    raw, scale = q @ k.T, q.shape[1] ** -0.5
    if modify is None:
        top = raw.amax(1, keepdim=True)
        scores, top, slope = (raw - top) * scale, top * scale, 1.0
    else:
        scaled = (raw * scale).requires_grad_()
        (slope,) = torch.autograd.grad((scores := modify(scaled)).sum(), scaled)
        top = scores.detach().amax(1, keepdim=True)
        scores = scores.detach() - top
    p, lse = scores.softmax(1), top + scores.logsumexp(1, keepdim=True)
    share, rest = torch.sigmoid(lse - sink), torch.sigmoid(sink - lse)
    dp = keep * (dout @ v.T)
    rise = dp - dp.gather(1, p.argmax(1, keepdim=True))
    pull = share * rest * (p * dp).sum(1, keepdim=True)
    dz = p * (share * (rise - (p * rise).sum(1, keepdim=True)) + pull + dlse)
    ds, weights = dz * slope * scale, share * p * keep
    grads = ds @ k, ds.T @ q, weights.T @ dout
    return {
        "out": weights @ v,
        "lse": lse,
        "grads": grads,
        "dscores": dz,
        "dsink": -pull.sum(),
        "pulls": pull,
    }


def _philox(a, b):
    a, b = np.broadcast_arrays(a, b)
    for step in range(7):
        wide = a.astype(np.uint64) * np.uint64(0xD256D193)
        key = np.uint32(step * 0x9E3779B9 % 2**32)
        a, b = (wide >> np.uint64(32)).astype(np.uint32) ^ b ^ key, wide.astype(np.uint32)
    return a, b


def dropout_factors(seed, p, batch, heads, queries, keys):
    """`[heads, queries, keys]` of sequence `batch`: 0 for a dropped weight, and the rescaling for others."""
    rate, seed = round(p * 65536), seed.cpu().numpy().view(np.uint32)
    head, query, key = np.ix_(*(np.arange(n, dtype=np.uint32) for n in (heads, queries, keys)))
    s, t = _philox(seed[:1] + np.uint32(batch), seed[1:] + head)
    words = _philox(s + (query & ~np.uint32(8)), t + (key & ~np.uint32(8)))
    x = np.where((query >> 3) & 1, words[1], words[0]) >> 16 * ((key >> 3) & 1) & 0xFFFF
    return torch.from_numpy(x.astype(np.int64) >= rate).double() * 65536 / max(65536 - rate, 1)
