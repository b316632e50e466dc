"""`keen_attn.compat.xtuner` against the DSA oracles."""

from types import SimpleNamespace

import pytest
import torch

import keen_attn as ka
from indexer_problems import Problem as IndexerProblem
from keen_attn.compat import xtuner
from oracles.dsa import packed_ranges
from sparse_problems import Attention


def select(problem, cu_seqlens, topk, batch=1, function=xtuner.dsa_topk_indices):
    """The problem's queries are the last shard of the packed documents."""

    def ranges(rows, device):
        cu = torch.tensor(cu_seqlens, device=device)
        problem.starts, problem.ends = packed_ranges(cu, rows, len(problem.k) - rows)
        return problem.starts.long(), problem.ends.long()

    operands = (x.expand(batch, *x.shape) for x in (problem.q, problem.k, problem.weights))
    context = SimpleNamespace(packed_causal_query_ranges=ranges)
    return function(*operands, context, index_head_dim=128, index_topk=topk)


@pytest.mark.parametrize(("topk", "width"), [(16, 16), (2048, 150)])
def test_xtuner_indexer(site, topk, width):
    problem = IndexerProblem(site, 100, 150, width)
    ids = select(problem, [0, 80, 150], topk)
    assert ids.shape == (100, 1, width)
    problem.verify(ids[:, 0])
    assert torch.equal(
        select(problem, [0, 80, 150], topk, function=xtuner.get_dsa_topk_indices("tilelang")), ids
    )


def test_xtuner_indexer_without_keys(site):
    ids = select(IndexerProblem(site, 0, 0, 1), [0], 8)
    assert (ids.shape, ids.dtype) == ((0, 1, 0), torch.int32)


def verify_sparse(problem, function, *rest):
    def adapted(q, kv, ids, scale, value_dim, backend):
        result = function(q, kv[:, None], ids[:, None], *rest)
        assert result._fields == ("raw_output", "softmax_lse")
        return result

    problem.verify(problem.autograd(adapted))


def with_defaults(site, head_dim, value_dim):
    problem = Attention(site).skip_some()
    shapes = {"q": (20, 16, head_dim), "kv": (150, head_dim), "dout": (20, 16, value_dim)}
    wide = {name: problem.normal(torch.bfloat16, *shape) for name, shape in shapes.items()}
    return problem.replace(**wide, sink=None, value_dim=value_dim, scale=head_dim**-0.5)


def test_xtuner_sparse_mla(site):
    problem = Attention(site).skip_some().replace(sink=None, scale=0.05)
    verify_sparse(problem, xtuner.sparse_mla, 0.05, problem.dout.shape[2])


@pytest.mark.parametrize(("backend", "value_dim"), [("torch", 576), ("tilelang", 512), ("cudnn_dsa", 512)])
def test_xtuner_backends_have_their_own_default_width(site, backend, value_dim):
    head_dim = 512 if backend == "torch" and site.backend == "cute" else 576  # no kernel has 576 values
    problem = with_defaults(site, head_dim, min(head_dim, value_dim))
    verify_sparse(problem, xtuner.get_sparse_mla(backend), None)


def test_xtuner_returns_every_column_by_default(site):
    width = 512 if site.backend == "cute" else 576
    verify_sparse(with_defaults(site, width, width), xtuner.sparse_mla, None)


def test_xtuner_refusals(site):
    with pytest.raises(ValueError, match="q must be packed into a leading batch of 1"):
        select(IndexerProblem(site, 4, 4, 2), [0, 4], 2, batch=2)
    problem = Attention(site)
    kv, ids = (x[:, None].expand(-1, 2, -1) for x in (problem.kv, problem.ids))
    with pytest.raises(ka.UnsupportedError, match="several groups of keys"):
        xtuner.sparse_mla(problem.q, kv, ids, 0.1)
    with pytest.raises(ValueError, match=r"indices must have shape \[Q, 1, topk\]"):
        xtuner.sparse_mla(problem.q, kv[:, :1], ids, 0.1)
    for get in (xtuner.get_sparse_mla, xtuner.get_dsa_topk_indices):
        with pytest.raises(ValueError, match="backend must be one of xtuner's.* got 'triton'"):
            get("triton")
