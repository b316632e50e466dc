"""Under either switch for determinism, a request's bits do not depend on the rest of its batch."""

import pytest
import torch

from dsa_paged_problems import Sparse, Topk
from hstu_problems import Problem
from paged_problems import Paged
from sparse_problems import Attention


@pytest.fixture(params=["keyword", "global switch"])
def determinism(request):
    """The keywords that ask for it."""
    torch._C._set_deterministic_algorithms(request.param != "keyword")
    yield {"deterministic": request.param == "keyword"}
    torch._C._set_deterministic_algorithms(False)


def _dtype(site):
    """Rounding to 16 bits would hide most differences."""
    return torch.float32 if site.backend == "torch" else torch.bfloat16


def _assert_same_rows(part, whole, rows):
    assert all(torch.equal(a, b[rows]) for a, b in zip(part, whole, strict=True)), rows


def test_softmax_requests_alone_and_together(site, determinism):
    sink = torch.arange(4.0, device=site.device)
    problem = Paged(site, [1, 9, 2, 1], [70, 75, 66, 90], dtype=_dtype(site), sink=sink, softcap=5.0)
    whole = problem.call(return_lse=True, **determinism)
    for b in range(4):
        own = {name: problem.arguments[name][b : b + 1] for name in ("seqlens_k", "block_table")}
        rows, offsets = problem.rows(b), problem.cu_seqlens_q[b : b + 2] - problem.cu_seqlens_q[b]
        part = problem.call(q=problem.q[rows], cu_seqlens_q=offsets, **own, return_lse=True, **determinism)
        _assert_same_rows(part, whole, rows)


def test_hstu_users_alone_and_together(site, determinism):
    problem = Problem(site, [1, 9, 2, 1], [70, 75, 66, 90], heads=(2, 1), dims=(128, 128), dtype=_dtype(site))
    pages = problem.pages(16)
    whole = problem.paged(pages, **determinism)
    for b in range(4):
        cu_q, cu_k, indptr = (x[b : b + 2] for x in (problem.cu_q, problem.cu_k, pages["page_indptr"]))
        part = problem.paged(pages, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, page_indptr=indptr, **determinism)
        rows = slice(*cu_q.tolist())
        _assert_same_rows([part[rows]], [whole], rows)


def test_sparse_rows_in_batches_of_any_size(site, determinism):
    problem = Attention(site, 16, heads=16, dtype=_dtype(site))
    whole = problem.forward(**determinism).values()
    for rows in (slice(4), slice(5, 6), slice(9, 16)):
        part = problem.forward(q=problem.q[rows], ids=problem.ids[rows], **determinism)
        _assert_same_rows(part.values(), whole, rows)


@pytest.mark.parametrize(("size", "heads"), [(584, 16), (656, 24)])
def test_paged_sparse_rows_in_batches_of_any_size(site, determinism, size, heads):
    problem = Sparse(
        site, size, 16, 200, heads=heads, extra=7, dtype=_dtype(site), sink=torch.arange(heads) / 2
    )
    whole = problem.call(**determinism)
    for rows in (slice(4), slice(5, 6), slice(9, 16)):
        own = {name: problem.arguments[name][rows] for name in ("q", "slots", "extra_slots")}
        _assert_same_rows(problem.call(**own, **determinism), whole, rows)


def test_the_indexer_needs_no_switch(site):
    problem = Topk(site, [[200, 201], [1100, 90]], 30)
    own = {name: problem.arguments[name][1:, 1:] for name in ("q", "weights", "seqlens_k")}
    part = problem.call(**own, block_table=problem.arguments["block_table"][1:])
    assert torch.equal(part, problem.call()[1:, 1:])
