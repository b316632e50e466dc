"""The indexer's loss over whole ranges of keys, and `extra_lse` in both losses."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import keen_attn as ka
from behaviour.indexer_layouts import spread, transposed
from oracles import dsa as oracle
from oracles.sparse import CASES, SCALE
from sites import NAN, offsets
from sparse_problems import Loss, assert_same


class Elsewhere(Loss):
    """The loss by its definition, for heads that may have their own keys and give mass elsewhere."""

    arguments, extra_lse = (*Loss.arguments, "extra_lse"), None

    def oracle(self, rows, index_q, index_k, weights):
        if self.extra_lse is None and self.kv.ndim == 2:
            return super().oracle(rows, index_q, index_k, weights)
        q, ids = self.q[rows].double(), self.ids[rows].long()
        valid = (ids >= 0) & (ids < len(self.kv))
        ids, hidden = ids * valid, ~valid & valid.any(1, keepdim=True)
        k = self.kv.double().view(len(self.kv), -1, q.shape[2])
        scores = self.scale * torch.einsum(
            "thd,shd->ths", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        )
        scores = scores.gather(2, ids[:, None].expand(-1, q.shape[1], -1))
        scores = scores.masked_fill(hidden[:, None], -math.inf)
        total = scores.logsumexp(2)
        if self.extra_lse is not None:
            total = total.logaddexp(self.extra_lse[rows].double())
        target = (scores - total[..., None]).exp().sum(1)
        target = target / target.sum(1, keepdim=True)
        logits = oracle.index_scores(index_q[rows], index_k, weights[rows], self.index_scale).gather(1, ids)
        log_guess = logits.masked_fill(hidden, -math.inf).log_softmax(1).masked_fill(hidden, 0)
        return (torch.xlogy(target, target) - target * log_guess).sum(1) * valid.any(1)


class Warmup(Elsewhere):
    """Its ranges are random: some are empty or reversed, and some pass either end of the keys."""

    function = "dsa_warmup_loss"
    arguments = *Loss.leaves, "q", "k", "starts", "ends", "extra_lse"

    def __init__(self, site, queries=70, keys=300, *, heads=4, kv_heads=None, dim=None, **sizes):
        super().__init__(site, queries, keys, heads=1 if dim else heads, **sizes)
        if dim:
            self.q, self.kv = (
                self.normal(self.q.dtype, queries, heads, dim),
                self.normal(self.q.dtype, keys, dim),
            )
            self.scale = dim**-0.5
        if kv_heads:
            self.kv = self.normal(self.q.dtype, keys, kv_heads, self.q.shape[2])
        self.starts, self.ends = self.integers(keys + 40, 2, queries) - 20

    @property
    def k(self):
        return self.kv

    @property
    def ids(self):
        keys = torch.arange(len(self.kv), device=self.site.device)
        return torch.where(oracle.visible(self.starts, self.ends, len(keys)), keys, -1)

    @ids.setter
    def ids(self, _):
        """The ranges decide them."""


@pytest.mark.parametrize("kv_heads", [None, 1, 2, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_warmup_over_any_ranges(site, kv_heads, dtype):
    if site.backend == "cute" and dtype.itemsize > 2:
        pytest.skip("the kernels take 16-bit inputs")
    Warmup(site, kv_heads=kv_heads, dtype=dtype).check()


@pytest.mark.parametrize(
    ("dim", "index_dim", "index_heads"),
    [(20, 5, 1), (128, 64, 3), (192, 128, 64), (256, 100, 70), (512, 128, 9)],
)
def test_warmup_with_other_sizes(site, dim, index_dim, index_heads):
    problem = Warmup(site, heads=6, kv_heads=3, index_heads=index_heads, dim=dim)
    narrowed = {name: getattr(problem, name)[..., :index_dim] for name in ("index_q", "index_k")}
    problem.replace(**narrowed).check()


def test_the_weights_of_a_query_without_keys_change_no_gradient_in_fp16(site):
    problem = Warmup(site, 9, 200, dtype=torch.float16)
    problem.weights, problem.ends[-1] = problem.weights.float(), 0
    clean = problem.autograd(deterministic=True)
    problem.weights[-1] = 1e30
    assert_same(problem.autograd(deterministic=True), clean)


def test_warmup_with_the_most_distant_bounds(site):
    problem = Warmup(site, 6, 40, index_heads=2)
    problem.starts = torch.tensor([-(2**63), 2**32 + 3, 5, -(2**32) + 9, 2**63 - 1, 0], device=site.device)
    problem.ends = torch.tensor([2**63 - 1, 2**32 + 9, 2**32 + 7, 20, -(2**63), -1], device=site.device)
    problem.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_warmup_with_an_offset_in_the_indexers_keys(site, dtype):
    """The ReLU then passes all of a head's keys or none, and the offset cancels out of its gradients."""
    problem = Warmup(site, 9, 1000, dtype=dtype)
    problem.replace(index_k=problem.index_k + 32).check()


@pytest.mark.parametrize(("pull", "weight"), [(1, 2.0**20), (2.0**12, 2.0**-20), (2.0**-4, 1)])
def test_warmup_with_small_and_large_factors_in_fp16(site, pull, weight):
    problem = Warmup(site, 20, 1000, dtype=torch.float16)
    problem.index_scale /= weight
    problem.replace(dloss=problem.dloss * pull, weights=problem.weights * weight).check()


@pytest.mark.parametrize("offset", [0, 250])
def test_warmup_of_packed_documents_and_their_shards(site, offset):
    problem = Warmup(site, 100, 350)
    cu_seqlens = offsets([1, 0, 40, 280, 20], site.device)
    problem.starts, problem.ends = ka.causal_ranges(cu_seqlens, 100, offset=offset)
    problem.check()


@pytest.mark.parametrize("case", CASES)
def test_warmup_with_offsets_and_peaked_rows(site, case):
    problem = Warmup(site, 1, 600)
    q, kv, _ = (x.to(site.device) for x in CASES[case](4, 600, torch.bfloat16))
    problem.starts[0], problem.ends[0] = 0, 600
    problem.replace(q=q[None], kv=kv, scale=SCALE, index_k=problem.index_k + 4).check()


@pytest.mark.parametrize("scales", [(-0.4, 0.3), (0.3, -0.4), (0.0, 0.3), (0.3, 0.0), (8.0, 8.0)], ids=str)
def test_warmup_with_scales_of_any_sign(site, scales):
    Warmup(site).replace(scale=scales[0], index_scale=scales[1]).check()


@pytest.mark.parametrize(("queries", "keys"), [(0, 9), (9, 0), (0, 0), (9, 1)])
def test_warmup_of_next_to_nothing(site, queries, keys):
    results = Warmup(site, queries, keys).autograd()
    assert results["loss"].shape == (queries,) and len(results["dindex_k"]) == keys
    assert all((x.abs() < 1e-6).all() for x in results.values())


@pytest.mark.parametrize("name", ["index_q", "index_k", "weights", "q", "kv", "dloss"])
def test_a_nan_stays_in_its_document_in_the_warmup(site, name):
    problem = Warmup(site, 40, 40)
    problem.starts, problem.ends = ka.causal_ranges(offsets([10, 15, 10], site.device), 40)
    clean = problem.autograd(deterministic=True)
    getattr(problem, name)[10:25] = getattr(problem, name)[35:] = NAN
    results, others = problem.autograd(deterministic=True), [*range(10), *range(25, 40)]
    assert results["dweights"][11:25].isnan().all()
    assert_same(*({name: x[others] for name, x in each.items()} for each in (results, clean)))


@pytest.mark.parametrize("layout", [spread, transposed])
def test_warmup_with_any_strides(site, layout):
    problem = Warmup(site, kv_heads=2)
    names = *Loss.leaves, "q", "kv"
    other = problem.replace(**{name: layout(getattr(problem, name)) for name in names})
    problem.verify(other.replace(ends=problem.ends.long()).autograd())


def test_the_warmup_trains_the_indexer_alone(site):
    problem = Warmup(site)
    problem.extra_lse = problem.normal(torch.float32, 70, 4)
    constants = [x.requires_grad_() for x in (problem.q, problem.kv, problem.extra_lse)]
    assert not problem.forward()["loss"].requires_grad
    problem.autograd()
    assert all(x.grad is None for x in constants)


def test_warmup_under_autocast(site):
    problem = Warmup(site)
    wide = problem.replace(**{name: getattr(problem, name).float() * (1 + 2.0**-12) for name in ("q", "kv")})
    with torch.autocast(site.device, torch.bfloat16):
        results = wide.autograd(deterministic=True)
    assert_same(results, problem.autograd(deterministic=True))


def test_one_checkpointed_graph_serves_every_warmup(site, fresh_compiler):
    def checkpointed(**arguments):
        return checkpoint(partial(ka.dsa_warmup_loss, **arguments), use_reentrant=False)

    compiled = torch.compile(checkpointed, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, problem in enumerate([Warmup(site, 20, 150, kv_heads=2), Warmup(site, 45, 33, kv_heads=2)]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            problem.verify(problem.autograd(compiled))


@pytest.mark.parametrize("kind", [Elsewhere, Warmup])
@pytest.mark.parametrize("level", [-math.inf, 0, 5, 150])
def test_extra_lse_weighs_the_heads(site, kind, level):
    problem = kind(site).skip_some()
    plain = problem.forward()["loss"]
    problem.extra_lse = 3 * problem.normal(torch.float32, *problem.q.shape[:2]) + level
    problem.extra_lse[::3, 1] = -math.inf
    problem.check()
    assert torch.allclose(problem.forward()["loss"], plain, atol=1e-5) == (level == -math.inf)
