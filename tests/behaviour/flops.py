"""What `FlopCounterMode` counts. The yardstick is its count for PyTorch's own attention."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import indexer_problems
import keen_attn as ka
from hstu_problems import Problem
from paged_problems import Paged
from scored_problems import normal
from softmax_problems import Packed, Padded
from sparse_problems import Attention, Loss

LEN_Q, LEN_K = [30, 0, 7], [41, 5, 7]


def counted(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def stock(heads, len_q, len_k, head_dim, value_dim, passes=1):
    total = 0
    for rows, keys in zip(len_q, len_k, strict=True):
        shapes = (1, heads, rows, head_dim), (1, heads, keys, head_dim), (1, heads, keys, value_dim)
        total += sdpa_flop_count(*shapes)
        total += sdpa_backward_flop_count((1, heads, rows, value_dim), *shapes) * (passes - 1)
    return total


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}], ids=str)
def test_softmax_attention_counts_as_sdpa_does(site, options):
    shape = {"heads": (4, 2), "dims": (64, 32)}
    for problem, lengths in (
        (Padded(site, 2, 20, 33, **shape), ([20] * 2, [33] * 2)),
        (Packed(site, LEN_Q, LEN_K, **shape), (LEN_Q, LEN_K)),
    ):
        problem.options |= options
        assert counted(problem.forward) == stock(4, *lengths, 64, 32)
        assert counted(problem.autograd) == stock(4, *lengths, 64, 32, passes=2)


def test_hstu_counts_as_sdpa_does(site):
    problem = Problem(site, LEN_Q, LEN_K, heads=(2, 2), dims=(64, 64))
    pages, both = problem.pages(32), stock(2, LEN_Q, LEN_K, 64, 64, passes=2)
    assert counted(problem.autograd) == both
    problem.options["score_mod"] = lambda score, *_: score + 1
    assert counted(problem.autograd) == both
    del problem.options["score_mod"]
    offsets = {"cu_seqlens_q": problem.cu_q, "cu_seqlens_k": problem.cu_k}
    count = counted(lambda: ka.hstu_attention_paged(problem.q, **offsets, **pages, **problem.keywords))
    assert count == stock(2, LEN_Q, LEN_K, 64, 64)


@pytest.mark.parametrize("return_lse", [False, True])
def test_paged_attention_counts_the_keys_in_use(site, return_lse):
    problem = Paged(site, LEN_Q, LEN_K)
    _, heads, head_dim = problem.q.shape
    want = stock(heads, LEN_Q, LEN_K, head_dim, problem.v_cache.shape[3])
    assert counted(lambda: problem.call(return_lse=return_lse)) == want


def test_sparse_mla_counts_each_id_as_a_key(site):
    problem = Attention(site)
    (rows, heads, head_dim), topk = problem.q.shape, problem.ids.shape[1]
    assert counted(problem.autograd) == stock(heads, [rows], [topk], head_dim, problem.dout.shape[2], 2)


def test_the_indexers_loss_counts_both_scores_and_the_indexers_backward(site):
    problem = Loss(site)
    each = 4 * problem.index_q[0].numel() + problem.q[0].numel()
    assert counted(problem.autograd) == 2 * problem.ids.numel() * each


def test_the_indexer_counts_its_clipped_ranges(site):
    problem = indexer_problems.Problem(site, 3, 100, 8)
    ranges = {
        "starts": problem.starts.new_tensor([-5, 60, 90]),
        "ends": problem.ends.new_tensor([10, 50, 999]),
    }
    count = counted(lambda: ka.dsa_topk(**problem.tensors | ranges, topk=8, backend=site.backend))
    assert count == 2 * 20 * problem.q[0].numel()


def test_dsa_over_fp8_caches_counts_lengths_and_slots(site):
    def zeros(*shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype, device=site.device)

    q, weights = zeros(1, 2, 4, 128, dtype=torch.float8_e4m3fn), zeros(1, 2, 4, dtype=torch.float32)
    operands = q, zeros(1, 64, 1, 132, dtype=torch.uint8), weights, zeros(1, 2) + 9, zeros(1, 1)
    assert counted(lambda: ka.dsa_topk_paged(*operands, 4, backend="torch")) == 2 * 18 * 4 * 128
    q, cache = normal(site, 3, 4, 576, dtype=torch.bfloat16), zeros(1, 64, 1, 656, dtype=torch.uint8)
    keywords = {"scale": 1.0, "extra_cache": cache, "extra_slots": zeros(3, 2), "backend": "torch"}
    assert counted(lambda: ka.sparse_mla_paged(q, cache, zeros(3, 5), **keywords)) == stock(
        4, [3], [7], 576, 512
    )
