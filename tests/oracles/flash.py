"""What FlashAttention documents, for one sequence in fp64."""

import torch


def attention(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    attention_chunk=0, qv=None,
):  # fmt: skip
    """`out [Sq, H, Dv]` and `lse [H, Sq]` of `[S, H, D]` operands, with autograd. The slopes are `[H]`."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores, width = torch.einsum("ihd,jhd->hij", q, k), q.shape[2]
    if qv is not None:
        scores, width = scores + torch.einsum("ihd,jhd->hij", qv.double(), v), width + v.shape[2]
    scores = scores * (width**-0.5 if softmax_scale is None else softmax_scale)
    p, j = torch.arange(len(k) - len(q), len(k)).to(q.device)[:, None], torch.arange(len(k)).to(q.device)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[:, None, None] * (p - j).abs()
    left, right = window_size
    seen = ((left < 0) | (j >= p - left)) & ((right < 0) | (j <= p + right)) & ((not causal) | (j <= p))
    if attention_chunk:
        seen &= (j >= p - p % attention_chunk) & (j < p - p % attention_chunk + attention_chunk)
    has_keys = seen.any(1)
    scores = scores.masked_fill(~seen & has_keys[:, None], -torch.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(2) * seen, v)
    return out, scores.logsumexp(2).masked_fill(~has_keys, -torch.inf)


def rotary(x, cos, sin, positions, interleaved):
    """As products of complex numbers, rounded to the dtype of `x [S, H, D]`."""
    pairs, turned = cos.shape[1], x.double()
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    factors = torch.complex(cos.double(), sin.double())[positions, None]
    products = torch.complex(turned[..., real], turned[..., imaginary]) * factors
    turned[..., real], turned[..., imaginary] = products.real, products.imag
    return turned.to(x.dtype)
