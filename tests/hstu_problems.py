"""Seeded HSTU problems, and the comparison of their results with the oracle."""

import random

import torch

import keen_attn as ka
from oracles.hstu import hstu as oracle
from sites import NAN, offsets

LIMITS = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-5, torch.float64: 1e-12}

BANDS = ["full", "causal", "window", "lookback", "lookahead", "diagonal"]
TARGETS = ["targets", "groups", "meta", "meta_exempt"]
INTERVALS = ["intervals", "intervals_in_window"]
MASKS = BANDS + TARGETS + INTERVALS
KINDS = ["causal", "groups", "intervals"]  # one mask for each kind of kernel


class Problem:
    """Random inputs for sequences of these lengths. Rows outside every sequence hold NaN.

    `mask` is a name from `MASKS`, or a dictionary of mask arguments.
    """

    def __init__(
        self, site, len_q, len_k=None, mask="causal", *, heads=(2, 2), dims=(64, 64), dtype=torch.bfloat16,
        before=0, spare=(0, 0), index_dtype=torch.int32, seed=0, **options,
    ):  # fmt: skip
        self.site, self.len_q, self.len_k = site, len_q, len_k or len_q
        self.cu_q = offsets(self.len_q, site.device, before, index_dtype)
        self.cu_k = offsets(self.len_k, site.device, before, index_dtype)
        generator = torch.Generator().manual_seed(seed)

        def draw(lengths, spare, heads, dim):
            x = torch.full((before + sum(lengths) + spare, heads, dim), NAN, device="cpu")
            x[before : before + sum(lengths)].normal_(generator=generator)
            return x.to(dtype).to(site.device)

        self.q, self.dout = (draw(self.len_q, spare[0], heads[0], dim) for dim in dims)
        self.k, self.v = (draw(self.len_k, spare[1], heads[1], dim) for dim in dims)
        masks = self._draw_mask(mask, random.Random(seed), generator) if isinstance(mask, str) else mask
        self.options = {"scaling_seqlen": 100, "alpha": dims[0] ** -0.5, **masks, **options}

    def _draw_mask(self, name, rng, generator):
        longest = max(self.len_k, default=0)

        def width():
            return rng.randint(longest // 16 + 1, longest // 4 + 1)

        if name in BANDS:
            return {
                "full": {},
                "causal": {"causal": True},
                "window": {"window": (width(), width())},
                "lookback": {"causal": True, "window": (width(), None)},
                "lookahead": {"window": (-1, width())},
                "diagonal": {"window": (0, 0)},
            }[name]
        if name in TARGETS:
            lengths = list(zip(self.len_q, self.len_k, strict=True))
            targets = [rng.randint(0, min(len_q, (len_k + 1) // 2)) for len_q, len_k in lengths]
            contexts = [rng.randint(0, (n - t) // 3) for n, t in zip(self.len_k, targets, strict=True)]
            targets, contexts = self.cu_q.new_tensor(targets), self.cu_q.new_tensor(contexts)
            return {
                "mask": {
                    "targets": ka.Targets(targets),
                    "groups": ka.Targets(targets, contexts, rng.choice([2, 7, 100])),
                    "meta": ka.Targets(targets, contexts, 1, width()),
                    "meta_exempt": ka.Targets(targets, contexts, 1, width(), width()),
                }[name]
            }
        # Unsorted and overlapping, some empty or reversed, some past either end of the sequence.
        keys = torch.full((len(self.q), 1), 50)
        own = torch.tensor(self.len_k, dtype=torch.int64).repeat_interleave(torch.tensor(self.len_q).long())
        keys[int(self.cu_q[0]) : int(self.cu_q[-1]), 0] = own
        start, length = torch.rand(2, len(self.q), 3, generator=generator)
        start = ((1.2 * start - 0.2) * keys).floor()
        bounds = torch.stack([start, start + ((0.6 * length - 0.1) * keys).ceil()], 2).to(self.cu_q)
        window = {"causal": True, "window": (2 * width(), 5)} if name == "intervals_in_window" else {}
        return {"mask": ka.Intervals(bounds), **window}

    @property
    def inputs(self):
        return self.q, self.k, self.v, self.cu_q, self.cu_k

    @property
    def keywords(self):
        return {**self.options, "backend": self.site.backend}

    def forward(self, **keywords):
        return ka.hstu_attention_forward(*self.inputs, **self.keywords | keywords)

    def backward(self, **keywords):
        return ka.hstu_attention_backward(self.dout, *self.inputs, **self.keywords | keywords)

    def autograd(self, function=ka.hstu_attention, **keywords):
        """(out, dq, dk, dv) through autograd."""
        leaves = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
        out = function(*leaves, self.cu_q, self.cu_k, **self.keywords | keywords)
        return out.detach(), *torch.autograd.grad(out, leaves, self.dout)

    def pages(self, page_size, beside=False):
        """The keys and values as arguments of the paged function: shuffled pages, NaN wherever unused."""
        targets = self.options["mask"].num_targets if beside else 0
        targets = torch.as_tensor(targets).expand(len(self.len_q)).tolist()
        cached = [n - t for n, t in zip(self.len_k, targets, strict=True)]
        counts = [-(-n // page_size) for n in cached]
        order = 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        page_ids, page_indptr = order.to(self.cu_q), offsets(counts, self.site.device).to(self.cu_q)
        cache = self.k.new_full((sum(counts) + 2, 2, page_size, *self.k.shape[1:]), NAN)
        outside = self.k.new_full((len(self.q), 2, *self.k.shape[1:]), NAN)
        packed = torch.stack([self.k, self.v], 1)
        starts, ends_q, first_pages = self.cu_k.tolist(), self.cu_q[1:].tolist(), page_indptr.tolist()
        for b, (n, t) in enumerate(zip(cached, targets, strict=True)):
            j = torch.arange(n, device=self.site.device)
            cache[page_ids[first_pages[b] + j // page_size].long(), :, j % page_size] = packed[starts[b] + j]
            outside[ends_q[b] - t : ends_q[b]] = packed[starts[b] + n : starts[b + 1]]
        paging = {"kv_cache": cache, "page_ids": page_ids, "page_indptr": page_indptr}
        return paging | ({"k": outside[:, 0], "v": outside[:, 1]} if beside else {})

    def paged(self, pages, **keywords):
        offsets = {"cu_seqlens_q": self.cu_q, "cu_seqlens_k": self.cu_k}
        return ka.hstu_attention_paged(self.q, **offsets | pages | self.keywords | keywords)

    def expected(self, gradients=True):
        leaves = [x.detach().double().requires_grad_(gradients) for x in (self.q, self.k, self.v)]
        out = oracle(*leaves, self.cu_q, self.cu_k, **self.options)
        if not gradients:
            return (out,)
        return out.detach(), *torch.autograd.grad(out, leaves, self.dout.double())

    def verify(self, *results):
        """Compare `out`, or `out, dq, dk, dv`, with the oracle."""
        self.compare(results, self.expected(len(results) > 1))

    def compare(self, results, expected):
        assert len(results) == len(expected)
        sides = (self.cu_q, self.cu_q, self.cu_k, self.cu_k)
        for name, got, want, cu in zip(("out", "dq", "dk", "dv"), results, expected, sides, strict=False):
            assert got.dtype == self.q.dtype, name
            assert_accurate(name, got, want, cu)

    def check(self, **keywords):
        self.verify(*self.autograd(**keywords))


def assert_accurate(name, got, want, cu):
    """Bound each sequence's relative L2 error, pooling those under 16 rows. Other rows must be zero."""
    assert got.shape == want.shape, name
    first, last = int(cu[0]), int(cu[-1])
    assert not got[:first].any() and not got[last:].any(), f"{name}: rows of no sequence must be zero"
    got, want, lengths = got[first:last], want[first:last].double(), cu.diff().long().cpu()
    pool = len(lengths)
    owner = torch.arange(pool).masked_fill(lengths < 16, pool).repeat_interleave(lengths)

    def norms(x):
        return torch.zeros(pool + 1).double().index_add_(0, owner, x.square().sum((1, 2)).cpu()).sqrt()

    error, size = norms(got.double() - want), norms(want)
    allowed = torch.maximum(LIMITS[got.dtype] * size, 2 * norms(want.to(got.dtype).double() - want))
    wrong = [
        f"{'short sequences' if b == pool else f'sequence {b} of {int(lengths[b])} rows'}: "
        f"{error[b] / size[b]:.2e} > {allowed[b] / size[b]:.2e}"
        for b in (~(error <= allowed)).nonzero()[:8, 0].tolist()
    ]
    assert not wrong, f"{name}: relative error of {'; '.join(wrong)}"
