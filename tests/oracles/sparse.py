"""Hard inputs for sparse MLA's backward, and an fp64 oracle that is right on saturated rows.

q, kv, dout = CASES[name](heads, keys, dtype)    # one query: [H, 576], [keys, 576], [H, 512]
"""

import math

import torch

SCALE = 192**-0.5


def _case(change):
    def build(heads, keys, dtype):
        generator = torch.Generator().manual_seed(0)
        shapes = (heads, 576), (keys, 576), (heads, 512), (576,)
        q, kv, dout, shift = (torch.randn(shape, generator=generator) for shape in shapes)
        q *= 0.6
        change(q, kv, shift)
        return q.to(dtype), kv.to(dtype), dout.to(dtype)

    return build


def _peak(nats):
    """Key 5 outweighs the rest together by that much."""

    def change(q, kv, _):
        q.mul_(0.3).add_(kv[5] * (nats + math.log(len(kv))) / SCALE / kv[5].square().sum())

    return change


def _sink_key(q, kv, _):
    q[:, -1], kv[:, -1], kv[0, -1] = 8, 0, (8 + math.log(len(kv))) / 8 / SCALE


def _exact_logits(q, kv, _):
    """Raw scores are 2^22 plus whole numbers: large, yet exact in fp32, and not one-hot."""
    q.round_(), kv.round_()
    q[:, -1] = kv[:, -1] = 2048


CASES = {
    "normal": _case(lambda *_: None),
    **{f"offset_{size}": _case(lambda q, kv, shift, size=size: kv.add_(size * shift)) for size in (1, 4, 16)},
    "latent_channel": _case(lambda q, kv, _: kv[:, 7].add_(50)),
    "rope_channel": _case(lambda q, kv, _: kv[:, 570].add_(200)),
    **{f"peak_{nats}": _case(_peak(nats)) for nats in (4, 8)},
    "sink_key": _case(_sink_key),
    "size_1e4": _case(lambda q, kv, _: (q.mul_(1e4), kv.mul_(1e4))),
    "exact_logits": _case(_exact_logits),
}


def oracle(q, kv, dout, sink=None, dlse=None):
    """`out`, `lse`, `dq`, `dkv` and the sink's gradient, for a query whose ids are all the keys."""
    q, kv, dout = q.double(), kv.double(), dout.double()
    scores, dp = q @ kv.T * SCALE, dout @ kv[:, :512].T
    p, lse = scores.softmax(1), scores.logsumexp(1)
    lead = (lse - (-math.inf if sink is None else sink.double()))[:, None]
    rise = dp - dp.gather(1, p.argmax(1, keepdim=True))
    lost = lead.sigmoid() * (-lead).sigmoid() * (p * dp).sum(1, keepdim=True)
    total = lost if dlse is None else lost + dlse.double()[:, None]
    ds = p * (lead.sigmoid() * (rise - (p * rise).sum(1, keepdim=True)) + total) * SCALE
    weights = p * lead.sigmoid()
    dkv = ds.T @ q + torch.nn.functional.pad(weights.T @ dout, (0, q.shape[1] - 512))
    return weights @ kv[:, :512], lse, ds @ kv, dkv, -lost[:, 0]
