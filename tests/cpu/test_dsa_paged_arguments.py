"""What the functions over FP8 caches refuse, and how much of a cache their torch backend touches."""

from functools import partial

import pytest
import torch

import keen_attn as ka
from dsa_paged_problems import Sparse, Topk
from keen_attn.compat import flash_mla
from keen_attn.eager import fp8_cache
from paged_problems import E4M3
from sites import CPU

zeros = torch.zeros


def cache(*shape):
    return zeros(shape, dtype=torch.uint8)


def write(**changes):
    ka.write_cache(
        **{"cache": cache(2, 4, 1, 132), "slots": torch.arange(3), "values": zeros(3, 128)} | changes
    )


def topk(**changes):
    Topk(CPU, [[5, 6]], 4).call(**changes)


def sparse(**changes):
    Sparse(CPU, 656).call(**changes)


def decode(**changes):
    arguments = {"q": zeros(2, 1, 4, 576), "k_cache": zeros(2, 4, 1, 576), "head_dim_v": 512}
    paging = {"block_table": zeros(2, 1).int(), "cache_seqlens": zeros(2).int()}
    flash_mla.flash_mla_with_kvcache(**arguments | paging | changes, tile_scheduler_metadata=None)


def prefill(**changes):
    arguments = {
        "q": zeros(2, 4, 576),
        "kv": zeros(5, 1, 576),
        "indices": zeros(2, 1, 3).int(),
        "sm_scale": 1,
    }
    flash_mla.flash_mla_sparse_fwd(**arguments | changes)


decode_sparsely = partial(
    decode, k_cache=cache(2, 4, 1, 656), indices=zeros(2, 1, 3).int(), is_fp8_kvcache=True
)
HUGE = cache(1, 64, 1, 132).expand(2**25, -1, -1, -1)
REFUSED = [
    (write, {"cache": zeros(2, 4, 1, 132)}, TypeError, "cache must have dtype torch.uint8"),
    (write, {"cache": cache(2, 4, 132)}, ValueError, r"cache must have shape \[pages, P, 1, bytes\]"),
    (write, {"cache": cache(2, 4, 2, 132)}, ValueError, r"656 or 584 or 132 bytes, got \[2, 4, 2, 132\]"),
    (write, {"cache": cache(2, 4, 1, 128)}, ValueError, r"656 or 584 or 132 bytes, got \[2, 4, 1, 128\]"),
    (write, {"cache": cache(2, 8, 1, 132)[:, ::2]}, ValueError, "cache must have contiguous pages"),
    (write, {"slots": zeros(3)}, TypeError, "slots must have dtype torch.int32 or torch.int64"),
    (write, {"values": zeros(3, 576)}, ValueError, r"values must have shape \[T, width\] = \[3, 128\]"),
    (write, {"values": zeros(3, 128).to(E4M3)}, TypeError, "values must have dtype"),
    (topk, {"q": zeros(1, 2, 4, 128)}, TypeError, "q must have dtype torch.float8_e4m3fn"),
    (topk, {"q": zeros(1, 2, 4, 64).to(E4M3)}, ValueError, "q must have a head size of 128"),
    (topk, {"k_cache": cache(3, 64, 1, 656)}, ValueError, "k_cache must have shape .* with 132 bytes"),
    (topk, {"k_cache": cache(3, 48, 1, 132)}, ValueError, "k_cache must have a page size that is a power"),
    (topk, {"k_cache": HUGE}, ValueError, "k_cache must have at most 2147483647 slots"),
    (topk, {"weights": zeros(2, 4)}, ValueError, r"weights must have shape \[B, N, Hi\]"),
    (topk, {"seqlens_k": zeros(1).int()}, ValueError, r"seqlens_k must have shape \[B, N\]"),
    (topk, {"block_table": None}, TypeError, "block_table must be a tensor"),
    (topk, {"topk": 0}, ValueError, "topk must be at least 1"),
    (topk, {"out": zeros(1, 2, 4).long()}, TypeError, "out must have dtype torch.int32"),
    (topk, {"backend": "cute", "topk": 4097}, ka.UnsupportedError, "needs topk from 1 to 4096"),
    (sparse, {"q": zeros(3, 8, 512)}, ValueError, "q must have a head size of 576, as the keys in kv_cache"),
    (sparse, {"q": zeros(3, 0, 576)}, ValueError, "q must have at least one head"),
    (sparse, {"kv_cache": cache(2, 4, 1, 132)}, ValueError, "kv_cache must have shape .* 656 or 584 bytes"),
    (sparse, {"slots": zeros(4, 5).int()}, ValueError, r"slots must have shape \[Q, topk\] with q's Q = 3"),
    (sparse, {"extra_slots": zeros(3, 5).int()}, ValueError, "must come together"),
    (
        sparse,
        {"extra_cache": cache(2, 2, 1, 584), "extra_slots": zeros(3, 5).int()},
        ValueError,
        "extra_cache must have shape .* with 656 bytes",
    ),
    (sparse, {"sink": zeros(3)}, ValueError, r"sink must have shape \[H\] = \[8\]"),
    (sparse, {"scale": None}, TypeError, "scale must be a number"),
    (sparse, {"backend": "cute", "q": zeros(3, 8, 576)}, ka.UnsupportedError, "need float16 or bfloat16"),
    (decode, {"block_table": None}, ValueError, "needs block_table and cache_seqlens"),
    (decode, {"cache_seqlens": zeros(3).int()}, ValueError, r"cache_seqlens must have shape \[B\] = \[2\]"),
    (decode, {"head_dim_v": 577}, ValueError, "head_dim_v must be at most k_cache's 576 columns"),
    (decode, {"topk_length": zeros(2).int()}, ValueError, "need indices"),
    (decode, {"is_fp8_kvcache": True}, ka.UnsupportedError, "is_fp8_kvcache without indices"),
    (decode_sparsely, {"causal": True}, ValueError, "indices need causal=False"),
    (decode_sparsely, {"k_cache": zeros(2, 4, 1, 576)}, TypeError, "k_cache must have dtype torch.uint8 or"),
    (
        decode_sparsely,
        {"indices": zeros(1, 2, 3).int()},
        ValueError,
        r"indices must have shape \[2, 1, topk\]",
    ),
    (decode_sparsely, {"extra_topk_length": zeros(2).int()}, ValueError, "extra_topk_length needs both"),
    (prefill, {"kv": zeros(5, 2, 576)}, ka.UnsupportedError, "several groups of keys"),
    (prefill, {"topk_length": zeros(3).int()}, ValueError, "topk_length must have shape"),
]


@pytest.mark.parametrize(("call", "changes", "error", "message"), REFUSED, ids=[x[3] for x in REFUSED])
def test_bad_arguments(call, changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


def test_a_huge_cache_costs_only_the_slots_that_are_read():
    """Each of its pages is the same memory, and a copy of them all would not fit."""
    problem = Sparse(CPU, 656, slots=torch.tensor([[0, 5], [-1, -1], [63, 7]]))
    page, slots = problem.arguments["kv_cache"][:1], problem.arguments["slots"]
    ka.write_cache(page, torch.arange(64), torch.randn(64, 576, generator=torch.Generator().manual_seed(0)))
    problem.verify(problem.call(kv_cache=page.expand(2**30, -1, -1, -1), slots=slots + 2**35 * (slots >= 0)))


@pytest.mark.parametrize(("size", "width"), [(656, 576), (584, 512), (132, 128)])
def test_a_write_needs_no_value_on_the_host(size, width):
    """A meta tensor has no values. Unchecked, as on a GPU, slots outside the cache are skipped."""
    fp8_cache.write(*(x.to("meta") for x in (cache(2, 4, 1, size), torch.arange(3), zeros(3, width))))
    got, want, values = cache(2, 4, 1, size), cache(2, 4, 1, size), torch.ones(4, width).cumsum(0)
    fp8_cache.write(got, torch.tensor([8, -3, 6, 2**40]), values)
    ka.write_cache(want, torch.tensor([6]), values[2:3])
    assert torch.equal(got, want) and got.any()
