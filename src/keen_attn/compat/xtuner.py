"""The DSA operators of `xtuner.v1.ops.sparse_mla`.

`backend` names one of xtuner's implementations. Each runs here as `backend="auto"` does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keen_attn.compat._shared import refuse
from keen_attn.ops import sparse
from keen_attn.ops.arguments import FLOATS, INTEGERS, check_int, check_tensor
from keen_attn.ops.indexer import dsa_topk

__all__ = ["SparseMLAOutputs", "dsa_topk_indices", "get_dsa_topk_indices", "get_sparse_mla", "sparse_mla"]

_BACKENDS = ("torch", "tilelang", "cudnn_dsa")
_LATENT = 512  # the only value_dim of xtuner's kernels


class SparseMLAOutputs(NamedTuple):
    raw_output: Tensor
    softmax_lse: Tensor


def dsa_topk_indices(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    seq_ctx: Any,
    *,
    index_head_dim: int,
    index_topk: int,
    backend: str = "torch",
) -> Tensor:
    """Each query's best keys, as int32 `[Q, 1, min(index_topk, K)]`: ascending, then -1.

    `q` is `[1, Q, Hi, D]`, `k` is `[1, K, D]` and `weights` is `[1, Q, Hi]`. The ranges come from
    `seq_ctx.packed_causal_query_ranges(Q, device)`. `index_head_dim` scales all scores alike, so it moves
    no key.
    """
    _check_backend(backend)
    operands = ("q", q, ("Q", "Hi", "D")), ("k", k, ("K", "D")), ("weights", weights, ("Q", "Hi"))
    for name, x, axes in operands:
        if check_tensor(name, x, ("1", *axes), FLOATS)[0] != 1:
            raise ValueError(f"{name} must be packed into a leading batch of 1, got shape {list(x.shape)}")
    check_int("index_head_dim", index_head_dim, 1)
    width = min(check_int("index_topk", index_topk, 1), k.shape[1])
    if not hasattr(seq_ctx, "packed_causal_query_ranges"):
        raise TypeError(
            f"seq_ctx must have a method packed_causal_query_ranges, got {type(seq_ctx).__name__}"
        )
    if width == 0:
        return q.new_empty(q.shape[1], 1, 0, dtype=torch.int32)
    starts, ends = seq_ctx.packed_causal_query_ranges(q.shape[1], q.device)
    return dsa_topk(q[0], k[0], weights[0], starts, ends, width).unsqueeze(1)


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scaling: float | None,
    value_dim: int | None = None,
    backend: str = "torch",
) -> SparseMLAOutputs:
    """Attention of `q [Q, H, D]` over the rows of `kv [K, 1, D]` that `indices [Q, 1, topk]` names.

    `scaling` defaults to `D ** -0.5`. As in xtuner, `value_dim` defaults to `D` under `backend="torch"`, and
    to 512 under the others.
    """
    _check_backend(backend)
    _, groups, head_dim = check_tensor("kv", kv, ("K", "1", "D"), FLOATS)
    refuse({"sparse MLA over several groups of keys (kv.shape[1] other than 1)": groups != 1})
    if check_tensor("indices", indices, ("Q", "1", "topk"), INTEGERS)[1] != 1:
        raise ValueError(f"indices must have shape [Q, 1, topk], got {list(indices.shape)}")
    if value_dim is None:
        value_dim = head_dim if backend == "torch" else min(head_dim, _LATENT)
    out, lse = sparse.sparse_mla(
        q,
        kv.squeeze(1),
        indices.squeeze(1),
        scale=head_dim**-0.5 if scaling is None else scaling,
        value_dim=value_dim,
    )
    return SparseMLAOutputs(out, lse)


def get_sparse_mla(backend: str) -> Callable[..., SparseMLAOutputs]:
    """`sparse_mla` for that backend."""
    return partial(sparse_mla, backend=_check_backend(backend))


def get_dsa_topk_indices(backend: str) -> Callable[..., Tensor]:
    """`dsa_topk_indices` for that backend."""
    return partial(dsa_topk_indices, backend=_check_backend(backend))


def _check_backend(backend: str) -> str:
    if backend not in _BACKENDS:
        raise ValueError(
            f"backend must be one of xtuner's, {', '.join(map(repr, _BACKENDS))}, got {backend!r}"
        )
    return backend
