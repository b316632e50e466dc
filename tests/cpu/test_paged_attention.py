"""What `ka.attention_paged` refuses, and what only its torch backend does."""

import math

import pytest
import torch

import keen_attn as ka
from keen_attn.eager import paged as eager
from keen_attn.options import PagedOptions
from paged_problems import E4M3, Paged
from sites import CPU, NAN
from watcher import Watcher

zeros = torch.zeros
FP8 = {"k_cache": zeros(5, 16, 2, 8).to(E4M3), "v_cache": zeros(5, 16, 2, 6).to(E4M3)}
REFUSED = [
    ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
    ({"q": zeros(1, 3, 4, 8)}, ValueError, r"q must have shape \[Tq, H, D\]"),
    ({"q": zeros(3, 4, 8).to(E4M3)}, TypeError, "q must have dtype .*, got torch.float8_e4m3fn"),
    ({"k_cache": zeros(80, 2, 8)}, ValueError, r"k_cache must have shape \[pages, P, Hk, D\]"),
    (
        {"k_cache": zeros(5, 16, 2, 8).half()},
        TypeError,
        "k_cache must have dtype torch.float32 or torch.float8",
    ),
    ({"k_cache": zeros(5, 16, 2, 9)}, ValueError, "k_cache must have q's head size 8, got 9"),
    ({"k_cache": zeros(5, 16, 3, 8)}, ValueError, "k_cache must have a number of heads that divides q's 4"),
    ({"v_cache": FP8["v_cache"]}, TypeError, "v_cache must have dtype torch.float32"),
    ({"v_cache": zeros(4, 16, 2, 6)}, ValueError, r"v_cache must .* first three sizes \[5, 16, 2\]"),
    ({"v_cache": zeros(5, 16, 2, 0)}, ValueError, "v_cache must .* Dv >= 1"),
    ({"k_cache": zeros(5, 12, 2, 8), "v_cache": zeros(5, 12, 2, 6)}, ValueError, "power of two, got 12"),
    ({"k_cache": zeros(5, 0, 2, 8), "v_cache": zeros(5, 0, 2, 6)}, ValueError, "power of two, got 0"),
    ({"cu_seqlens_q": zeros(3)}, TypeError, "cu_seqlens_q must have dtype torch.int32 or torch.int64"),
    ({"seqlens_k": zeros(3).int()}, ValueError, r"seqlens_k must have shape \[B\] = \[2\], got \[3\]"),
    ({"seqlens_k": [20, 7]}, TypeError, "seqlens_k must be a tensor, got list"),
    ({"block_table": zeros(3, 2).int()}, ValueError, r"block_table must have shape \[B, n\] with B = 2"),
    ({"block_table": zeros(2, 2, device="meta").int()}, ValueError, "block_table must be on cpu"),
    (
        {"block_table": None, "k_cache": zeros(1, 20, 2, 8), "v_cache": zeros(1, 20, 2, 6)},
        ValueError,
        "k_cache must have a page for each of the 2 sequences",
    ),
    ({"k_scale": 2.0}, ValueError, "k_scale needs caches of dtype torch.float8_e4m3fn, got torch.float32"),
    (FP8 | {"v_scale": 0}, ValueError, "v_scale must be above 0"),
    (FP8 | {"k_scale": math.inf}, ValueError, "k_scale must be finite"),
    (FP8 | {"k_scale": zeros(4)}, ValueError, r"k_scale must have shape \[Hk\] = \[2\], got \[4\]"),
    (FP8 | {"v_scale": zeros(2).half()}, TypeError, "v_scale must have dtype torch.float32"),
    ({"sink": zeros(2)}, ValueError, r"sink must have shape \[H\] = \[4\]"),
    ({"out": zeros(3, 4, 8)}, ValueError, r"out must have shape \[Tq, H, Dv\] = \[3, 4, 6\]"),
    ({"window": 4}, TypeError, "window must be a pair"),
    ({"scale": "1"}, TypeError, "scale must be a number"),
    ({"softcap": 0}, ValueError, "softcap must be above 0"),
    ({"score_mod": 1}, TypeError, "score_mod must be a function"),
    ({"return_lse": 1}, TypeError, "return_lse must be a bool"),
    ({"deterministic": None}, TypeError, "deterministic must be a bool"),
    ({"backend": "cuda"}, ValueError, "backend must be 'auto', 'cute' or 'torch'"),
    ({"backend": "cute"}, ka.UnsupportedError, "the inputs are on cpu"),
]


def small(len_q=(1, 2), len_k=(20, 7), dtype=torch.float32, **keywords):
    return Paged(CPU, len_q, len_k, dims=(8, 6), dtype=dtype, **keywords)


@pytest.mark.parametrize(("changes", "error", "message"), REFUSED, ids=[x[2] for x in REFUSED])
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        small().call(**changes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes_keep_their_precision(dtype):
    small([1, 70, 3], [300, 90, 3], dtype, sink=torch.arange(4.0), softcap=4.0, window=(40, 0)).check()


def test_what_no_query_sees_is_never_read():
    """An engine frees the pages that a window has passed, and leaves stale lengths for idle requests."""
    problem = small([2, 0], [100, 30], window=(30, 0))
    want = problem.call()
    problem.v_cache[problem.block_table[0, 4], :4] = NAN
    problem.block_table[0, :4], problem.seqlens_k[1] = -1, -5
    assert torch.equal(problem.call(), want)


def work(problem, left=-1):
    tensors = {name: x for name, x in problem.arguments.items() if torch.is_tensor(x)}
    tensors["out"] = problem.q.new_empty(*problem.q.shape[:2], 6)
    with Watcher() as watcher:
        eager.forward(tensors, PagedOptions(left, 0, None, 1.0, 1.0, False, "torch"))
    return watcher


def test_work_follows_the_keys_that_are_seen():
    short, long = small([1], [200]), small([1], [20000])
    assert work(long, left=99).elements == work(short, left=99).elements
    assert work(small([1] * 64, [20] * 64)).calls == work(small([1] * 2, [20] * 2)).calls


def test_memory_is_linear_in_length():
    assert work(small([2048], [2048], heads=(1, 1))).largest <= 2048**2 / 8


def test_a_decoding_row_beside_a_very_long_prompt():
    """The window keeps that prompt cheap."""
    options = {"heads": (1, 1), "window": (63, 0), "deterministic": True}
    short, long = (small([1, n], [60, n], **options).call() for n in (9, 40000))
    assert torch.equal(short[0], long[0])


def test_it_exports():
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return ka.attention_paged(*tensors, causal=True, return_lse=True)

    problem = small()
    tensors = tuple(filter(torch.is_tensor, problem.arguments.values()))
    problem.verify(torch.export.export(Layer(), tensors).module()(*tensors))
