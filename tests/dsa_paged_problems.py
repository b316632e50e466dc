"""Seeded problems over the engines' FP8 caches, and the comparison of their results with the oracles."""

import torch

import keen_attn as ka
from hstu_problems import assert_accurate
from oracles import dsa, fp8_cache
from paged_problems import E4M3, shuffled_table


def cache_with(site, size, pages, page_size, used, generator):
    """A cache with gaps between its aligned pages, and NaN outside the `used` slots."""
    cache = fp8_cache.random_cache(size, pages, page_size, generator, gap=16 + -page_size * size % 16)
    slots = torch.arange(pages * page_size)
    fp8_cache.spoil(cache, slots[~torch.isin(slots, used)])
    return cache.new_empty_strided(cache.shape, cache.stride(), device=site.device).copy_(cache)


class _Problem:
    def __init__(self, site, arguments):
        self.site = site
        self.arguments = {
            name: x.to(site.device) if torch.is_tensor(x) else x for name, x in arguments.items()
        }

    def call(self, function=None, **keywords):
        arguments = self.arguments | {"backend": self.site.backend} | keywords
        return (function or getattr(ka, self.function))(**arguments)

    def check(self, **keywords):
        self.verify(self.call(**keywords))


class Topk(_Problem):
    """`lengths` has a list for each request, with the keys that each of its queries sees."""

    function = "dsa_topk_paged"

    def __init__(self, site, lengths, topk, *, heads=4, page_size=64, seed=0):
        generator, lengths = torch.Generator().manual_seed(seed), torch.tensor(lengths, dtype=torch.int32)
        longest = [max(row, default=0) for row in lengths.tolist()]
        table, pages = shuffled_table(longest, page_size, generator)
        self.slots = [
            (row[:, None] * page_size + torch.arange(page_size)).flatten()[:n]
            for row, n in zip(table, longest, strict=True)
        ]
        arguments = {
            "q": torch.randn(*lengths.shape, heads, 128, generator=generator).to(E4M3),
            "k_cache": cache_with(site, 132, pages, page_size, torch.cat(self.slots), generator),
            "weights": torch.randn(*lengths.shape, heads, generator=generator),
            "seqlens_k": lengths,
            "block_table": table.int(),
            "topk": topk,
        }
        super().__init__(site, arguments)

    def follow(self, scales):
        """Give all keys the same codes, so that scores follow these scales of the positions."""
        cache = self.arguments["k_cache"]
        for own in self.slots:
            fp8_cache.put(cache, own, 0, torch.full((len(own), 128), 56, dtype=torch.uint8))
            fp8_cache.put(cache, own, 1, scales[: len(own), None].float())
        self.arguments["weights"].abs_()
        self.arguments["q"].view(torch.uint8).bitwise_and_(127)
        return self

    def positions(self, slots):
        """Of the chosen slots in their requests, or -1."""
        found = torch.full(slots.shape, -1)
        for b, own in enumerate(self.slots):
            *places, position = (slots[b].cpu()[..., None] == own).nonzero().unbind(1)
            found[b][tuple(places)] = position
        assert torch.equal(found == -1, slots.cpu() == -1), "a slot is not its request's"
        return found

    def verify(self, slots):
        q, weights, lengths = (self.arguments[name].cpu() for name in ("q", "weights", "seqlens_k"))
        assert slots.dtype == torch.int32 and slots.shape == (*lengths.shape, self.arguments["topk"])
        keys, ids = fp8_cache.keys(self.arguments["k_cache"]), self.positions(slots)
        assert ((ids.diff() > 0) | (ids[..., 1:] == -1)).all(), "positions must ascend"
        for b, own in enumerate(self.slots):
            if len(own):
                dsa.check_topk(ids[b], q[b], keys[own], weights[b], 0 * lengths[b], lengths[b])


class Sparse(_Problem):
    """Slots in no order, some repeated and some outside the cache. Row 1 has only those."""

    function = "sparse_mla_paged"

    def __init__(
        self, site, size, rows=3, topk=40, *, heads=8, page_size=64, extra=0, dtype=torch.bfloat16, seed=0,
        **options,
    ):  # fmt: skip
        generator = torch.Generator().manual_seed(seed)

        def source(pages, page_size, count):
            end = pages * page_size
            slots = torch.randint(1, end - 1, (rows, count), generator=generator)
            wrong = torch.tensor([-1, -1, -5, end, 2**31 - 1])[
                torch.randint(5, slots.shape, generator=generator)
            ]
            skipped = (torch.rand(slots.shape, generator=generator) < 0.2) | (torch.arange(rows) == 1)[
                :, None
            ]
            slots = wrong.where(skipped, slots)
            return cache_with(site, size, pages, page_size, slots, generator), slots.int()

        arguments = {"q": torch.randn(rows, heads, fp8_cache.WIDTHS[size], generator=generator).to(dtype)}
        arguments["kv_cache"], arguments["slots"] = source(-(-max(128, topk) // page_size), page_size, topk)
        if extra:
            arguments["extra_cache"], arguments["extra_slots"] = source(9, 2, extra)
        super().__init__(site, arguments | {"scale": 0.07} | options)

    def expected(self):
        given = {name: x.cpu() if torch.is_tensor(x) else x for name, x in self.arguments.items()}
        keys, ids = fp8_cache.keys(given["kv_cache"]), given["slots"].long()
        if "extra_cache" in given:
            ids, more = ids.masked_fill(ids >= len(keys), -1), given["extra_slots"].long()
            ids = torch.cat([ids, (more + len(keys)).masked_fill(more < 0, -1)], 1)
            keys = torch.cat([keys, fp8_cache.keys(given["extra_cache"])])
        return dsa.sparse_mla(given["q"], keys, ids, given["scale"], sink=given.get("sink"))

    def verify(self, results):
        (out, lse), (want, want_lse) = results, self.expected()
        assert out.dtype == self.arguments["q"].dtype and lse.dtype == torch.float32
        assert_accurate("out", out.cpu(), want, torch.tensor([0, len(out)]))
        assert not out.cpu()[want_lse == -torch.inf].any(), "a row that sees no key must be zero"
        torch.testing.assert_close(lse.cpu().double(), want_lse, rtol=1e-5, atol=1e-4)
