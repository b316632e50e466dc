"""Seeded indexer problems, and the comparison of their results with the oracle."""

import copy
from functools import cache

import torch

import keen_attn as ka
from indexer_cases import PATTERNS, spell
from keen_attn.runtime.devices import describe
from keen_attn.runtime.targets import HOPPER
from oracles.dsa import best_keys, check_topk, index_scores

E4M3 = torch.float8_e4m3fn
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": E4M3}
TENSORS = ("q", "k", "weights", "starts", "ends", "k_scale")

# Counts of queries: so few that the kernel splits the keys, and so many that blocks take several items.
FEW, MANY = 27, 4301

FP32_ERROR = 2.0**-21  # of a product that accumulates in fp32, relative to the product of magnitudes
_ORACLE_PRODUCTS = 1 << 25  # at once; the oracle holds a few fp64 tensors of this size


class Problem:
    """Random inputs for the last `queries` tokens of one causal sequence.

    With `exact`, they are small integers and powers of two. Every backend then computes the oracle's very
    scores, which tie often, so only one result is right. Otherwise they are normal, and scores may round.
    """

    def __init__(self, site, queries, keys, topk, *, heads=32, dim=128, dtype="bf16", exact=True, seed=0):
        self.site, self.topk, self.exact, self.spelled = site, topk, exact, None
        self.generator = torch.Generator(site.device).manual_seed(seed)
        dtype = DTYPES.get(dtype, dtype)
        shapes = (queries, heads, dim), (keys, dim), (queries, heads)
        if exact:
            q, k, self.weights = (self.integers(-2, 3, *shape).float() for shape in shapes)
            k_scale = 2 ** self.integers(0, 3, keys) / 2 * (1 - 2 * (self.integers(0, 8, keys) == 0))
        else:
            q, k, self.weights = (
                torch.randn(x, generator=self.generator, device=site.device) for x in shapes
            )
            k_scale = k.abs().amax(1) / 448
            k = k / k_scale[:, None] if dtype == E4M3 else k
        self.q, self.k, self.k_scale = q.to(dtype), k.to(dtype), k_scale if dtype == E4M3 else None
        self.ends = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32, device=site.device)
        self.starts = torch.zeros_like(self.ends)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator, device=self.site.device).int()

    def see_all(self):
        self.starts.zero_()
        self.ends.fill_(len(self.k))
        return self

    def scatter_ranges(self):
        """Unrelated ranges: long, within a key of `topk`, short, empty, reversed, and past either end."""
        queries, keys = len(self.q), len(self.k)
        self.starts = self.integers(-keys // 8 - 1, keys // 2 + 1, queries)
        lengths = self.integers(-keys // 8 - 1, keys + 1, queries)
        lengths[1::5] = self.topk + self.integers(-1, 2, queries)[1::5]
        lengths[2::11] = 0
        self.ends = self.starts + lengths
        return self

    def spell(self, levels, base=0.0, step=1.0):
        """Make every query score key `s` exactly `base + step * levels[s]`."""
        spell(self.q, self.k, self.weights, levels, base, step)
        self.exact, self.spelled = True, base + step * levels.double()
        if self.k_scale is not None:
            self.k_scale.fill_(1)
        return self

    def follow(self, pattern):
        return self.spell(*PATTERNS[pattern](self.ids()))

    def ids(self):
        return torch.arange(len(self.k), device=self.site.device)

    def replace(self, **attributes):
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def rows(self, rows):
        """The problem of some queries alone."""
        per_query = ("q", "weights", "starts", "ends")
        return self.replace(**{name: getattr(self, name)[rows] for name in per_query})

    def on(self, site):
        return self.replace(site=site, **{name: x.to(site.device) for name, x in self.tensors.items()})

    @property
    def tensors(self):
        return {name: x for name in TENSORS if (x := getattr(self, name)) is not None}

    def select(self, function=None, **keywords):
        arguments = self.tensors | {"topk": self.topk, "backend": self.site.backend} | keywords
        return (function or ka.dsa_topk)(**arguments)

    def check(self, sample=None, **keywords):
        ids = self.select(**keywords)
        self.verify(ids, sample)
        return ids

    def verify(self, ids, sample=None):
        """Check the form of every row, and the choice of every row or of about `sample` of them."""
        assert (ids.shape, ids.dtype, ids.device) == ((len(self.q), self.topk), torch.int32, self.q.device)
        starts, ends = (x.long().clamp(0, len(self.k))[:, None] for x in (self.starts, self.ends))
        used = torch.arange(self.topk, device=ids.device) < ends - starts
        assert_rows(torch.where(used, (starts <= ids) & (ids < ends), ids == -1), "ids in range, then -1")
        assert_rows((ids[:, 1:] > ids[:, :-1]) | ~used[:, 1:], "ascending ids")

        # That settles the rows whose whole range fits.
        rows = (ends - starts > self.topk).nonzero()[:, 0]
        if not len(rows):
            return
        if sample is not None and len(rows) > sample:
            drawn = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: sample - 2]
            rows = rows[[0, *drawn.tolist(), -1]]
        scores_a_row = len(self.k) * (self.q.shape[1] if self.spelled is None else 2)
        for chunk in rows.split(max(_ORACLE_PRODUCTS // scores_a_row, 1)):
            self._verify_choice(ids[chunk], chunk)

    def _verify_choice(self, ids, rows):
        q, weights, ranges = self.q[rows], self.weights[rows], (self.starts[rows], self.ends[rows])
        scale = 1.0 if self.k_scale is None else self.k_scale.double()
        if self.exact:
            scores = index_scores(q, self.k, weights) if self.spelled is None else self.spelled
            expected = best_keys((scale * scores).expand(len(q), -1), *ranges, self.topk).sort().values
            assert_rows(ids == expected, "the best keys", rows)
        else:
            k = self.k if self.k_scale is None else self.k.double().mul_(scale[:, None])
            on_hopper = q.is_cuda and self.site.backend == "cute" and describe(q.get_device()).arch == HOPPER
            rel = 4 * fp8_product_error() if on_hopper and q.dtype == E4M3 else FP32_ERROR
            check_topk(ids, q, k, weights, *ranges, rel=rel, lowest_id_ties=True)


def assert_rows(right, what, rows=None):
    wrong = (~right.all(1)).nonzero()[:, 0]
    named = (wrong if rows is None else rows[wrong])[:8].tolist()
    assert not named, f"{len(wrong)} of {len(right)} rows do not hold {what}, such as {named}"


@cache
def fp8_product_error():
    """The largest error of a plain FP8 product on the tensor cores, relative to the product of magnitudes."""
    generator = torch.Generator("cuda").manual_seed(0)
    a, b = (torch.randn(1024, 128, generator=generator, device="cuda").to(E4M3) for _ in range(2))
    one = torch.ones((), device="cuda")
    product = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=True)
    a, b = a.double(), b.double()
    return float(((product - a @ b.T).abs() / (a.abs() @ b.abs().T)).max())
