"""Problems with modified scores, and their comparison with dense fp64 code.

A `score_mod` here takes its tables after its own five arguments, so that dense code can give it fp64 ones.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F

import keen_attn as ka
from oracles.hstu import mask_of
from oracles.modified import dropout_factors
from softmax_oracle import BF16, CASES, LIMITS
from softmax_problems import Packed, Padded

LIMITS = LIMITS | {torch.float32: 2e-5, torch.float64: 1e-6}  # the last for an `lse`, which is always fp32
PEAKED_OR_REDONE = [
    ["normal", "v_offset", "saturated_deep", "sink"],
    ["v_offset", "v_offset", "saturated_deep", "sink"],
]


def peaked_or_redone(site, length):
    """Two sequences with those cases for heads: each head's q, k, v and dout, and the four as a batch."""
    heads = [
        [CASES[name](length, 64, BF16, seed) for name in own] for seed, own in enumerate(PEAKED_OR_REDONE)
    ]
    batch = (torch.stack([torch.stack([x[i] for x in own]) for own in heads]) for i in range(4))
    return heads, [x.to(site.device) for x in batch]


def padded(site, mask="causal", **keywords):
    """Two sequences with ragged lengths and grouped heads."""
    return Padded(site, 2, 150, 203, mask, **{"heads": (4, 2)} | keywords)


def packed(site, mask="causal", kind=Packed, **keywords):
    """Sequences of all kinds, and spare rows. `kind` may be HSTU's `Problem`."""
    shape = {"heads": (4, 2), "before": 3, "spare": (2, 5)}
    return kind(site, [70, 0, 131, 17, 5], [90, 4, 131, 9, 0], mask, **shape | keywords)


def normal(site, *shape, dtype=torch.float32, learns=True, seed=1):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return x.to(site.device, dtype).requires_grad_(learns)


def seed_after(site, number):
    """The seed of the first call with dropout after `torch.manual_seed(number)`."""
    torch.manual_seed(number)
    return torch.empty(2, dtype=torch.int32, device=site.device).random_()


def assert_near(got, want, dtype, name=""):
    """Within the limit for operands of `dtype`, or for `got` if that is coarser."""
    limit = max(LIMITS[dtype], LIMITS[got.dtype])
    assert got.shape == want.shape, name
    error, size = (got.double() - want).norm(), want.double().norm()
    assert error <= limit * size, f"{name}: relative error of {error / size:.2e} > {limit:.1e}"


def assert_lse(got, want):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), want.double(), rtol=1e-5, atol=1e-4)


def _learning(problem, tensors):
    named = {"q": problem.q, "k": problem.k, "v": problem.v} | tensors
    return {name: x for name, x in named.items() if torch.is_tensor(x) and x.requires_grad}


def _with_gradients(problem, results, leaves, douts):
    grads = (
        torch.autograd.grad(results, list(leaves.values()), douts, materialize_grads=True) if leaves else ()
    )
    named = dict(zip(("out", "lse"), (x.detach() for x in results), strict=False))
    return named | {f"d{name}": x for name, x in zip(leaves, grads, strict=True)}


def _douts(problem, features):
    dout = problem.dout.nan_to_num()
    return [dout, dout[..., 0].float().cos()] if features.get("return_lse") else [dout]


def run(problem, function=None, tables=(), **features):
    """The results and gradients of a call, by name. Dropout follows `torch.manual_seed(0)`."""
    if score_mod := features.get("score_mod"):
        features["score_mod"] = lambda *place: score_mod(*place, *tables)
    leaves = _learning(problem, features | {f"table{i}": x for i, x in enumerate(tables)})
    torch.manual_seed(0)
    if isinstance(problem, Packed):
        results = problem.call(problem.q, problem.k, problem.v, function, **features)
    else:
        results = (function or ka.hstu_attention)(*problem.inputs, **problem.keywords | features)
    results = results if features.get("return_lse") else (results,)
    return _with_gradients(problem, results, leaves, _douts(problem, features))


def _modified(scores, b, tables, softcap=None, bias=None, score_mod=None, **_):
    """Of one sequence, `[H, Lq, Lk]`."""
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)]
        scores = scores + bias[b % len(bias), :, : scores.shape[1], : scores.shape[2]]
    if score_mod is not None:
        h, i, j = (torch.arange(n, dtype=torch.int32, device=scores.device) for n in scores.shape)
        place = h.new_full((1, 1, 1), b), h[:, None, None], i[:, None], j
        scores = score_mod(scores, *place, *tables).double().expand_as(scores)
    return scores


def _softmax(scores, sink):
    """The weights and the log-sum-exp."""
    is_empty = (scores == -torch.inf).all(2, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    lse, weights = scores.logsumexp(2, keepdim=True), scores.softmax(2) * ~is_empty
    weights = weights if sink is None else weights * torch.sigmoid(lse - sink[:, None, None])
    return weights, lse.masked_fill(is_empty, -torch.inf)[..., 0]


def expected(problem, tables=(), visible=None, **features):
    """As `run`. `visible` is `[B, H, Sq, Sk]`, and stands in for a `BlockMask`."""

    def wide(x):
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return x.detach().double().requires_grad_(x.requires_grad) if is_float else x

    tables, features = [wide(x) for x in tables], {name: wide(x) for name, x in features.items()}
    operands = {name: wide(getattr(problem, name)) for name in "qkv"}
    leaves = _learning(problem, operands | features | {f"table{i}": x for i, x in enumerate(tables)})
    is_softmax, options, seed = isinstance(problem, Packed), problem.options, seed_after(problem.site, 0)
    q, k, v = map(problem.pack, operands.values()) if is_softmax else operands.values()
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_full(q.shape[:2], -torch.inf)
    mask = problem.visible if is_softmax else mask_of(*map(options.get, ("causal", "window", "mask")))
    spans = zip(pairwise(problem.cu_q.tolist()), pairwise(problem.cu_k.tolist()), strict=True)
    for b, (rows, keys) in enumerate(spans):
        rows, keys = slice(*rows), slice(*keys)
        scores = torch.einsum("ihd,jhd->hij", q[rows], k[keys])
        if not scores.numel():
            continue
        _, len_q, len_k = scores.shape
        p, j = torch.arange(len_k - len_q, len_k, device=q.device), torch.arange(len_k, device=q.device)
        seen = mask(b, rows, p[:, None], j[None]) & (True if visible is None else visible[b])
        scale = options.get("scale", options.get("alpha", q.shape[2] ** -0.5))
        scores = _modified(scores * scale, b, tables, **features).masked_fill(~seen, -torch.inf)
        if is_softmax:
            weights, own = _softmax(scores, features.get("sink"))
            lse[rows] = own.T
        else:
            weights = F.silu(scores.clamp(min=-1e4)) / options["scaling_seqlen"]
        if features.get("dropout_p"):
            weights = weights * dropout_factors(seed, features["dropout_p"], b, *scores.shape).to(q.device)
        out[rows] = torch.einsum("hij,jhd->ihd", weights, v[keys])
    if isinstance(problem, Padded):
        out, lse = (x.unflatten(0, (len(problem.q), -1)).transpose(1, 2) for x in (out, lse))
    douts = [x.double() for x in _douts(problem, features)]
    return _with_gradients(problem, [out, lse][: len(douts)], leaves, douts)


def learn(problem, learns=True):
    """Have q, k and v require gradients, or not."""
    for name in "qkv":
        setattr(problem, name, getattr(problem, name).detach().requires_grad_(learns))
    return problem


def compare(got, want, dtype):
    assert got.keys() == want.keys()
    for name in got:
        if name == "lse":
            assert_lse(got[name], want[name])
        else:
            assert_near(got[name], want[name], dtype, name)


def check(problem, function=None, frozen=False, visible=None, **features):
    """Verify both passes of a call. With `frozen`, q, k and v get no gradients."""
    got = run(learn(problem, not frozen), function, **features)
    compare(got, expected(problem, visible=visible, **features), problem.q.dtype)
    return got


def alibi(score, b, h, q_idx, kv_idx, slopes):
    return score - slopes[h].abs() / 16 * abs(q_idx - kv_idx)


def by_distance(score, b, h, q_idx, kv_idx, table):
    return score + table[h, (q_idx - kv_idx).clamp(-16, 15) + 16]


def everything(site, problem):
    """All the features that go together in one call of softmax attention."""
    heads = problem.q.shape[1]
    tensors = {"bias": normal(site, heads, 150, 203), "sink": normal(site, heads)}
    return tensors | {
        "softcap": 5,
        "score_mod": by_distance,
        "tables": [normal(site, heads, 32)],
        "dropout_p": 0.2,
    }
