"""Hard inputs for a softmax-attention backward, an fp64 oracle, and pass thresholds.

    q, k, v, do = CASES[name](S, D, dtype, seed)     # each [S, D], on the CPU; S >= 32, D >= 16
    ref = oracle(q, k, v, do)                        # scale = D ** -0.5, no mask
    errors((dq, dk, dv), ref, dtype)                 # compare the largest with LIMITS[dtype]

The oracle agrees with 120-digit arithmetic to 2e-16, on saturated rows too.
"""

import math
from functools import partial

import torch

BF16, FP16 = torch.bfloat16, torch.float16
CASES = {}


def _register(name, build):
    def case(S, D, dtype, seed=0):
        gen = torch.Generator().manual_seed(seed)
        return tuple(t.to(dtype) for t in build(S, D, dtype, gen))

    CASES[name] = case


def _normals(S, D, gen):
    return [torch.randn(S, D, generator=gen, dtype=torch.float64) for _ in range(4)]


def _zeros(S, D):
    return [torch.zeros(S, D, dtype=torch.float64) for _ in range(4)]


def _unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def normal(S, D, dtype, gen):
    return _normals(S, D, gen)


def large_logits(S, D, dtype, gen, size):
    """Tokens sit near one of 16 directions; logits inside a group are about `size`."""
    q, k, v, do = _normals(S, D, gen)
    home = _unit(torch.randn(16, D, generator=gen, dtype=torch.float64))[torch.arange(S) % 16]
    length = (size * D**0.5) ** 0.5
    return length * (home + 0.03 * q), length * (home + 0.03 * k), v, do


def logits_1e7_exact(S, D, dtype, gen):
    """Raw scores are +-2^26 plus multiples of 8: huge, yet exact in fp32, and not one-hot."""
    _, _, v, do = _normals(S, D, gen)
    q = 4.0 * torch.randint(-1, 2, (S, D), generator=gen).double()
    k = 2.0 * torch.randint(-1, 2, (S, D), generator=gen).double()
    q[:, 0] = k[:, 0] = 8192.0 * (1 - 2 * (torch.arange(S) % 2))
    return q, k, v, do / 64


def _lookup(q, keys, gap, gen):
    """Aim each query at one key so that it beats the best other key by `gap` nats."""
    aim = keys[torch.randint(len(keys), (len(q),), generator=gen)] + 0.02 * q
    top = (aim @ keys.T).topk(2, dim=1).values
    return aim * (gap * q.shape[1] ** 0.5 / (top[:, :1] - top[:, 1:]))


def _sphere(k):
    return _unit(k) * k.shape[1] ** 0.5


def _deep(dtype):
    """(gap in nats, loss scale) that leaves tiny but representable gradients."""
    return (40.0, 1.0) if dtype == BF16 else (14.0, 1024.0)


def saturated(S, D, dtype, gen, gap=None):
    q, k, v, do = _normals(S, D, gen)
    deep, boost = _deep(dtype)
    k = _sphere(k)
    return _lookup(q, k, gap or deep, gen), k, v, do * boost


def sink(S, D, dtype, gen):
    """Every query puts nearly all its weight on one key in the middle."""
    q, k, v, do = _normals(S, D, gen)
    q[:, 0], k[:, 0] = 8.0, 0.0
    k[S // 2, 0] = (10 + math.log(S)) * D**0.5 / 8
    return q, k, v, do * (1.0 if dtype == BF16 else 256.0)


def saturated_scalar(S, D, dtype, gen):
    """One live channel: key 0 leads all the others by 50 nats (bf16) or 6 + ln S (fp16)."""
    q, k, v, do = _zeros(S, D)
    gap = 50.0 if dtype == BF16 else 6 + math.log(S)
    q[:, 0], k[:, 0], v[:, 0], do[:, 0] = 10 * D**0.5, 10 - gap / 10, -1.0, 1.0 if dtype == BF16 else 16.0
    k[0, 0], v[0, 0] = 10.0, 1.0
    return q, k, v, do


def tied(S, D, dtype, gen, same):
    """Two keys share each row's top score. `same` lists what else the pair shares ('k', 'v')."""
    q, k, v, do = _normals(S, D, gen)
    half = S // 2
    gap, boost = _deep(dtype) if "v" in same else (8.0, 1.0)
    q[:, -1] = k[:, -1] = 0
    k = _sphere(k)
    q = _lookup(q, k[: S - half], gap, gen)
    k[S - half :] = k[:half]
    if "k" not in same:
        k[:half, -1], k[S - half :, -1] = 1.0, -1.0  # a channel that no query looks at
    if "v" in same:
        v[S - half :] = v[:half]
    return q, k, v, do * boost


def equal_values(S, D, dtype, gen):
    q, k, v, do = _normals(S, D, gen)
    return q, k, v[:1].expand(S, D).clone(), do


def offset(S, D, dtype, gen, which):
    q, k, v, do = _normals(S, D, gen)
    shift = 64 * torch.randn(D, generator=gen, dtype=torch.float64)
    return (q, k + shift, v, do) if which == "k" else (q, k, v + shift, do)


def group_offsets(S, D, dtype, gen):
    """Four groups attend to themselves; each has its own K and V offset, so no head mean helps."""
    q, k, v, do = _normals(S, D, gen)
    group = torch.arange(S) % 4
    k_home = _sphere(torch.randn(4, D, generator=gen, dtype=torch.float64))[group]
    v_home = torch.randn(4, D, generator=gen, dtype=torch.float64)[group]
    return q + k_home, k + 32 * k_home, v + 32 * v_home, do


def negative_lse(S, D, dtype, gen):
    """All logits near -120: exp(0 - lse) overflows fp32 if a padded key is left unmasked."""
    q, k, v, do = _normals(S, D, gen)
    q[:, 0], k[:, 0] = 2.0, -60 * D**0.5
    return q, k, v, do


def zero_covariance(S, D, dtype, gen):
    """Uniform attention; the one odd value sits at the mean key, so dQ is exactly zero."""
    q, k, v, do = _zeros(S, D)
    k[0, 0], k[2, 0] = -1.0, 1.0
    v[:, 0], do[:, 0] = 1.0, 1.0
    v[1, 0] += torch.finfo(dtype).eps
    return q, k, v, do


def cancellation(S, D, dtype, gen, which):
    """Two halves of the queries pull entry [0, 0] of dK (or dV) in opposite directions, leaving about 1%."""
    q, k, v, do = _zeros(S, D)
    half = S // 2
    pull = torch.tensor([math.log(S) + 1.3, 2.4], dtype=torch.float64).mul(D**0.5).to(dtype).double()
    weight = torch.sigmoid(pull * D**-0.5 - math.log(S - 1))
    q[:half, 1], q[half:, 1], k[0, 1] = pull[0], pull[1], 1.0
    if which == "k":
        q[:, 0], k[:, 0], v[0, 0] = 20.0, -20.0, 1.0
        weight = weight * (1 - weight)
    do[:half, 0], do[half:, 0] = 1.0, -1.01 * half * weight[0] / ((S - half) * weight[1])
    return q, k, v, do


for _name, _build in {
    "normal": normal,
    "logits_1e2": partial(large_logits, size=1e2),
    "logits_1e4": partial(large_logits, size=1e4),
    "logits_1e7_exact": logits_1e7_exact,
    "saturated_mild": partial(saturated, gap=8.0),
    "saturated_deep": saturated,
    "saturated_scalar": saturated_scalar,
    "sink": sink,
    "tied_same_k": partial(tied, same="k"),
    "tied_same_kv": partial(tied, same="kv"),
    "equal_values": equal_values,
    "v_offset": partial(offset, which="v"),
    "k_offset": partial(offset, which="k"),
    "group_offsets": group_offsets,
    "negative_lse": negative_lse,
    "zero_covariance": zero_covariance,
    "cancel_dk": partial(cancellation, which="k"),
    "cancel_dv": partial(cancellation, which="v"),
}.items():
    _register(_name, _build)


def dense(q, k, v, visible, scale=None):
    """q [H, Sq, D], k [Hk, Sk, D], v [Hk, Sk, Dv] -> [H, Sq, Dv]. A row that sees no key is zero.

    Autograd through this is wrong on saturated rows, even in fp64. `oracle` is right there too.
    """
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT * (q.shape[2] ** -0.5 if scale is None else scale)
    return (scores.masked_fill(~visible, torch.finfo(q.dtype).min).softmax(2) * visible) @ v


def oracle(q, k, v, do, scale=None, visible=None, scores=None):
    """fp64 gradients with dP and K measured from each row's top key, so no large terms cancel.

    Returns {'o', 'grads': (dq, dk, dv), 'gross': norms the gradients would have without cancellation}.
    `visible` is an optional [Sq, Sk] boolean mask; `scores` overrides q k^T (to study score rounding).
    """
    q, k, v, do = (t.double() for t in (q, k, v, do))
    scale = q.shape[1] ** -0.5 if scale is None else scale
    raw = q @ k.T if scores is None else scores.double()
    if visible is None:
        visible = torch.ones_like(raw, dtype=torch.bool)
    top = (raw * scale).masked_fill(~visible, -math.inf).argmax(1, keepdim=True)
    p = ((raw - raw.gather(1, top)) * scale).masked_fill(~visible, -math.inf).exp()
    p = p / p.sum(1, keepdim=True).clamp_min(1.0)
    dp = do @ v.T
    rise = dp - dp.gather(1, top)
    ds = p * (rise - (p * rise).sum(1, keepdim=True))
    dq = torch.empty_like(q)
    for anchor in top.unique().tolist():
        rows = top[:, 0] == anchor
        away = k - k[anchor]
        part = ds[rows] @ away
        dq[rows] = torch.where(part.abs() < 1e-13 * (ds[rows].abs() @ away.abs()), 0.0, part)  # fp64 dust
    size = p * dp.abs()
    gross = (
        abs(scale) * (size @ k.abs()).norm(),
        abs(scale) * (size.T @ q.abs()).norm(),
        (p.T @ do.abs()).norm(),
    )
    return {
        "o": p @ v,
        "grads": (scale * dq, scale * ds.T @ q, p.T @ do),
        "gross": gross,
        "spread": bool((p.amax(1) < 0.99).all()),
    }  # False when a zero could be mere underflow


def with_offsets(len_q, len_k, size, dtype, dim=128):
    """Normal inputs, with `size` times one more normal vector on all keys, and another on all values."""
    gen = torch.Generator().manual_seed(0)
    q, k, v, do, shifts = (torch.randn(n, dim, generator=gen) for n in (len_q, len_k, len_k, len_q, 2))
    return tuple(x.to(dtype) for x in (q, k + size * shifts[0], v + size * shifts[1], do))


def long_oracle(q, k, v, do, causal=False):
    """As `oracle`, in blocks of rows. It is for rows that are not saturated, and a truth that is not zero."""
    q, k, v, do = (t.double() for t in (q, k, v, do))
    o, dq, dk, dv = map(torch.zeros_like, (do, q, k, v))
    scale, height = q.shape[1] ** -0.5, max(2**27 // len(k), 1)
    for first in range(0, len(q), height):
        rows, position = slice(first, first + height), first + len(k) - len(q)
        keys = slice(position + height if causal else None)
        scores = q[rows] * scale @ k[keys].T
        if causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(position + 1), -math.inf)
        p = scores.softmax(1)
        o[rows] = p @ v[keys]
        ds = (do[rows] @ v[keys].T).sub_((do[rows] * o[rows]).sum(1, keepdim=True)).mul_(p)
        dq[rows] = scale * (ds @ k[keys])
        dk[keys] += scale * (ds.T @ q[rows])
        dv[keys] += p.T @ do[rows]
    return {"o": o, "grads": (dq, dk, dv), "gross": (0, 0, 0), "spread": False}


def errors(grads, ref, dtype):
    """Relative L2 error of (dq, dk, dv); inf when not finite.

    A truth below the dtype's smallest normal number is measured against that number. A truth that is zero by
    cancellation is measured against its gross size.
    """
    out = []
    for got, want, gross in zip(grads, ref["grads"], ref["gross"], strict=True):
        floor = torch.finfo(dtype).tiny * want.numel() ** 0.5
        cancelled = not want.any() and ref["spread"]
        err = float((got.double() - want).norm() / max(float(gross if cancelled else want.norm()), floor))
        out.append(err if math.isfinite(err) else math.inf)
    return tuple(out)


LIMITS = {BF16: 1e-2, FP16: 1.5e-3}
# The true dq and dk of these cases are zero.
EXACT_ZERO = {"equal_values", "zero_covariance"}
