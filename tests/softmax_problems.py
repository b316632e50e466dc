"""Seeded softmax attention problems, packed and padded, and their comparison with the oracle."""

from itertools import pairwise

import torch

import keen_attn as ka
from hstu_problems import Problem
from oracles.hstu import mask_of
from softmax_oracle import dense

KINDS = ["causal", "intervals", "boolean"]  # one padded mask for each kind of kernel


def precisions(site):
    """The values of `precision` that run different code."""
    return ["high"] if site.backend == "torch" else ["high", "highest"]


class Packed(Problem):
    """The inputs and masks of an HSTU problem, given to `ka.attention_packed`."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        del self.options["scaling_seqlen"], self.options["alpha"]

    def call(self, q, k, v, function=None, **keywords):
        return (function or ka.attention_packed)(q, k, v, self.cu_q, self.cu_k, **self.keywords | keywords)

    def forward(self, **keywords):
        return self.call(self.q, self.k, self.v, **keywords)

    def autograd(self, function=None, **keywords):
        """(out, dq, dk, dv) through autograd."""
        leaves = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
        out = self.call(*leaves, function, **keywords)
        return out.detach(), *torch.autograd.grad(out, leaves, self.dout)

    def check(self, function=None):
        """Verify the forward without gradients, and both passes at each precision."""
        expected = self.expected()
        self.compare([self.forward(function=function)], expected[:1])
        for precision in precisions(self.site):
            self.compare(self.autograd(function, precision=precision), expected)

    def pack(self, x):
        return x

    def visible(self, b, rows, p, j):
        return mask_of(*map(self.options.get, ("causal", "window", "mask")))(b, rows, p, j)

    def expected(self, gradients=True):
        """Packed fp64 results."""
        q, k, v = (self.pack(x.detach()).double() for x in (self.q, self.k, self.v))
        dout = self.pack(self.dout).double()
        out, dq, dk, dv = map(torch.zeros_like, (dout, q, k, v))
        spans = zip(pairwise(self.cu_q.tolist()), pairwise(self.cu_k.tolist()), strict=True)
        for b, (rows, keys) in enumerate(spans):
            rows, keys = slice(*rows), slice(*keys)
            len_q, len_k = len(q[rows]), len(k[keys])
            p = torch.arange(len_k - len_q, len_k, device=q.device)[:, None]
            visible = self.visible(b, rows, p, torch.arange(len_k, device=q.device)[None])
            leaves = [x.requires_grad_() for x in (q[rows], k[keys], v[keys])]
            heads = (x.transpose(0, 1) for x in leaves)
            result = dense(*heads, visible, self.options.get("scale")).transpose(0, 1)
            out[rows] = result.detach()
            if gradients:
                dq[rows], dk[keys], dv[keys] = torch.autograd.grad(result, leaves, dout[rows])
        return (out, dq, dk, dv) if gradients else (out,)

    def compare(self, results, expected):
        super().compare([self.pack(x) for x in results], expected)


class Padded(Packed):
    """Contiguous `[B, H, S, D]` inputs for `ka.attention`. `mask` may also be "boolean"."""

    def __init__(self, site, batch, len_q, len_k=None, mask="causal", **keywords):
        len_k = len_q if len_k is None else len_k
        named = {} if mask == "boolean" else mask
        super().__init__(site, [len_q] * batch, [len_k] * batch, named, **keywords)
        for name, length in (("q", len_q), ("dout", len_q), ("k", len_k), ("v", len_k)):
            setattr(
                self, name, getattr(self, name).unflatten(0, (batch, length)).transpose(1, 2).contiguous()
            )
        if mask == "boolean":
            self.options["mask"] = self.coins(*self.q.shape[:3], len_k)
        elif isinstance(mask, str) and isinstance(self.options.get("mask"), ka.Intervals):
            self.options["mask"] = ka.Intervals(self.options["mask"].bounds.unflatten(0, (batch, len_q)))

    def coins(self, *shape):
        """A boolean mask that shows most keys."""
        return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.7).to(self.site.device)

    def call(self, q, k, v, function=None, **keywords):
        return (function or ka.attention)(q, k, v, **self.keywords | keywords)

    def pack(self, x):
        return x.transpose(1, 2).flatten(0, 1)

    def visible(self, b, rows, p, j):
        causal, window, mask = map(self.options.get, ("causal", "window", "mask"))
        if isinstance(mask, torch.Tensor):
            allowed = mask.expand(*self.q.shape[:3], self.k.shape[2])[b]
            return allowed & mask_of(causal, window)(b, rows, p, j)
        if isinstance(mask, ka.Intervals):
            mask = ka.Intervals(mask.bounds.expand(len(self.q), -1, -1, -1).flatten(0, 1))
        return mask_of(causal, window, mask)(b, rows, p, j)
