"""What sparse MLA and the indexer's loss refuse."""

import math
import warnings

import numpy
import pytest
import torch

import keen_attn as ka
from sites import CPU
from sparse_problems import Attention, Loss, both

zeros = torch.zeros


def small(kind):
    """q is [5, 2, 28], kv [9, 28], ids [5, 4], index_q [5, 6, 12]."""
    return kind(CPU, 5, 9, 4, heads=2, dtype=torch.float32)


SHARED = [
    ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
    ({"q": zeros(5, 28)}, ValueError, r"q must have shape \[Q, H, D\], got \[5, 28\]"),
    ({"q": zeros(5, 2, 28).int()}, TypeError, "q must have dtype .*, got torch.int32"),
    ({"q": zeros(5, 0, 28)}, ValueError, "q must have at least one head"),
    ({"kv": zeros(9, 1, 28)}, ValueError, r"kv must have shape \[K, D\], got \[9, 1, 28\]"),
    ({"kv": zeros(9, 24)}, ValueError, "kv must have q's head size 28, got 24"),
    ({"kv": zeros(9, 28).half()}, TypeError, "kv must have dtype torch.float32, got torch.float16"),
    ({"ids": [[0]] * 5}, TypeError, "ids must be a tensor, got list"),
    ({"ids": zeros(5, 4)}, TypeError, "ids must have dtype torch.int32 or torch.int64, got torch.float32"),
    ({"ids": zeros(5, 1, 4).int()}, ValueError, r"ids must have shape \[Q, topk\], got \[5, 1, 4\]"),
    ({"ids": zeros(6, 4).int()}, ValueError, r"ids must have shape .* with q's Q = 5, got \[6, 4\]"),
    ({"ids": zeros(5, 4, device="meta").int()}, ValueError, "ids must be on cpu .*, got meta"),
    ({"deterministic": 1}, TypeError, "deterministic must be a bool, got int"),
    ({"backend": "cuda"}, ValueError, "backend must be 'auto', 'cute' or 'torch', got 'cuda'"),
    ({"backend": "cute"}, ka.UnsupportedError, "the inputs are on cpu"),
]
ATTENTION = [
    ({"scale": None}, TypeError, "scale must be a number, got NoneType"),
    ({"scale": math.nan}, ValueError, "scale must be finite, got nan"),
    ({"value_dim": 0}, ValueError, "value_dim must be at least 1, got 0"),
    ({"value_dim": 29}, ValueError, "value_dim must be at most the 28 columns of kv, got 29"),
    ({"value_dim": 8.0}, TypeError, "value_dim must be an int, got float"),
    ({"sink": 0.0}, TypeError, "sink must be a tensor, got float"),
    ({"sink": zeros(3)}, ValueError, r"sink must have shape \[H\] = \[2\], got \[3\]"),
    ({"sink": zeros(2).int()}, TypeError, "sink must have dtype"),
]
LOSS = [
    ({"index_q": zeros(4, 6, 12)}, ValueError, r"index_q must have shape .* Q = 5, .*got \[4, 6, 12\]"),
    ({"index_q": zeros(5, 0, 12)}, ValueError, r"index_q must have shape .* Hi >= 1 .*got \[5, 0, 12\]"),
    ({"index_q": zeros(5, 6, 12).half()}, TypeError, "index_q must have dtype torch.float32, got"),
    ({"index_k": zeros(8, 12)}, ValueError, r"index_k must have shape \[K, Di\] = \[9, 12\], got \[8, 12\]"),
    ({"index_k": zeros(9, 12).half()}, TypeError, "index_k must have dtype torch.float32, got"),
    ({"weights": zeros(5, 2)}, ValueError, r"weights must have shape \[Q, Hi\] = \[5, 6\], got \[5, 2\]"),
    ({"index_scale": zeros(())}, TypeError, "index_scale must be a number, got Tensor"),
    ({"attn_scale": math.inf}, ValueError, "attn_scale must be finite, got inf"),
]


@pytest.mark.parametrize(
    ("kind", "change", "error", "message"),
    [(Attention, *case) for case in SHARED + ATTENTION] + [(Loss, *case) for case in SHARED + LOSS],
)
def test_bad_arguments_are_named(kind, change, error, message):
    with pytest.raises(error, match=rf"\b{message}"):
        small(kind).forward(**change)


def test_numpy_scalars_and_whole_scales():
    problem = small(Attention).replace(scale=1.0)
    problem.verify(problem.forward(scale=1, value_dim=numpy.int64(24)))
    problem.verify(problem.forward(scale=numpy.float32(1)))


def test_values_default_to_512_columns():
    out, _ = ka.sparse_mla(zeros(1, 2, 576), torch.arange(576.0)[None], zeros(1, 1).int(), scale=1)
    assert torch.equal(out, torch.arange(512.0).expand(1, 2, -1))


@both
def test_auto_is_silent_on_the_cpu(kind):
    problem = small(kind)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ka.FallbackWarning)
        problem.verify(problem.autograd(backend="auto"))
