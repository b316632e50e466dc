"""Seeded problems for `ka.attention_paged`, and the comparison of their results with the oracle."""

import torch

import keen_attn as ka
from hstu_problems import assert_accurate
from oracles.paged import attention_paged as oracle
from sites import NAN, offsets

E4M3 = torch.float8_e4m3fn
JUNK = -7, 2**31 - 1, 0  # what the unused entries of a table hold. No request has page 0


def shuffled_table(lengths, page_size, generator):
    """A table that gives each request its own pages in a random order, and how many pages its cache needs."""
    counts = [-(-n // page_size) for n in lengths]
    width = max(counts, default=0) + 1
    table = torch.tensor(JUNK)[torch.randint(len(JUNK), (len(lengths), width), generator=generator)]
    order = 1 + torch.randperm(sum(counts), generator=generator)
    for row, pages in zip(table, order.split(counts), strict=True):
        row[: len(pages)] = pages
    return table, sum(counts) + 2


class Paged:
    """Random requests with these numbers of queries and keys. Spare rows and unused slots hold NaN.

    `heads` is `(H, Hk)` and `dims` is `(D, Dv)`. With `mla`, `v_cache` is a view of `k_cache`. Without a
    `table`, each request has one page. `options` go to the call, where `causal` is on by default.
    `operands` may give each request's `(q, k, v)`, as `[length, heads, size]`.
    """

    def __init__(
        self, site, len_q, len_k, *, heads=(4, 2), dims=(64, 64), page_size=16, dtype=torch.bfloat16,
        cache_dtype=None, mla=False, table=True, before=0, spare=0, index_dtype=torch.int32, seed=0,
        operands=None, **options,
    ):  # fmt: skip
        self.site, self.options = site, {"causal": True} | options
        generator = torch.Generator().manual_seed(seed)
        self.operands = operands or [
            [
                torch.randn(shape, generator=generator)
                for shape in ((m, heads[0], dims[0]), (n, heads[1], dims[0]), (n, heads[1], dims[1]))
            ]
            for m, n in zip(len_q, len_k, strict=True)
        ]
        if table:
            ids, pages = shuffled_table(len_k, page_size, generator)
        else:
            ids, pages = torch.arange(len(len_k))[:, None], len(len_k)
        q = torch.full((before + sum(len_q) + spare, heads[0], dims[0]), NAN)
        caches = [torch.full((pages, page_size, heads[1], size), NAN) for size in dims]
        self.cu_seqlens_q = offsets(len_q, site.device, before, index_dtype)
        for b, (rows, *keys) in enumerate(self.operands):
            q[self.rows(b)], j = rows.float(), torch.arange(len_k[b])
            for cache, x in zip(caches, keys, strict=True):
                cache[ids[b, j // page_size], j % page_size] = x.float()
        self.q = q.to(dtype).to(site.device)
        self.k_cache, self.v_cache = (x.to(cache_dtype or dtype).to(site.device) for x in caches)
        if mla:
            self.v_cache = self.k_cache[..., : dims[1]]
        self.seqlens_k = torch.tensor(len_k, dtype=index_dtype, device=site.device)
        self.block_table = ids.to(site.device, index_dtype) if table else None

    def rows(self, request):
        return slice(*self.cu_seqlens_q[request : request + 2].tolist())

    @property
    def arguments(self):
        """All of the call's but `backend`, by name."""
        names = "q", "k_cache", "v_cache", "cu_seqlens_q", "seqlens_k", "block_table"
        return {name: getattr(self, name) for name in names} | self.options

    def call(self, function=None, **keywords):
        return (function or ka.attention_paged)(**self.arguments | {"backend": self.site.backend} | keywords)

    def verify(self, results):
        """Compare `out`, or `(out, lse)`, with the oracle."""
        (out, lse), (want, want_lse) = (
            (results, None) if torch.is_tensor(results) else results,
            oracle(**self.arguments),
        )
        assert out.dtype == self.q.dtype
        assert_accurate("out", out.cpu(), want, self.cu_seqlens_q)
        assert not out.cpu()[want_lse == -torch.inf].any(), "a row that sees no key must be zero"
        if lse is not None:
            assert lse.dtype == torch.float32 and lse.is_contiguous()
            torch.testing.assert_close(lse.cpu().double(), want_lse, rtol=1e-5, atol=1e-4)

    def check(self, **keywords):
        self.verify(self.call(return_lse=True, **keywords))
