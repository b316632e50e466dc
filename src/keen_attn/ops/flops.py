"""What `FlopCounterMode` counts for each operator.

As for PyTorch's own attention, that is the products of each query with each key of its sequence, whatever the
mask, and a backward computes the scores again. A formula takes the operator's arguments by name.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import flop_counter


def _has_values(x: Tensor) -> bool:
    return not x.is_meta and not is_fake(x)


def _dot(len_q: Tensor, len_k: Tensor) -> int:
    return int((len_q.long() * len_k.long()).sum())


def _packed_pairs(q: Tensor, keys: int, cu_q: Tensor, cu_k: Tensor) -> int:
    """Without values, the sequences count as equally long, with `keys` keys among them."""
    if _has_values(cu_q):
        return _dot(cu_q.diff(), cu_k.diff())
    return q.shape[0] * keys // torch.sym_max(cu_q.shape[0] - 1, 1)


def _range_pairs(starts: Tensor, ends: Tensor, keys: int) -> int:
    if not _has_values(starts):
        return starts.shape[0] * keys
    return int((ends.long().clamp(0, keys) - starts.long().clamp(0, keys)).clamp(min=0).sum())


def _attention(pairs: int, key_dim: int, value_dim: int, backward: bool = False) -> int:
    """`pairs` counts every head's."""
    return 2 * pairs * (3 * key_dim + 2 * value_dim if backward else key_dim + value_dim)


def _dense(
    backward: bool, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Any, cu_seqlens_k: Any, **_: Any
) -> int:
    if cu_seqlens_q is None:
        pairs = prod(q.shape[:3]) * k.shape[2]
    else:
        pairs = q.shape[1] * _packed_pairs(q, k.shape[0], cu_seqlens_q, cu_seqlens_k)
    return _attention(pairs, q.shape[-1], v.shape[-1], backward)


def _hstu_paged(
    q: Tensor, kv_cache: Tensor, page_ids: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **_: Any
) -> int:
    pairs = _packed_pairs(q, page_ids.shape[0] * kv_cache.shape[2], cu_seqlens_q, cu_seqlens_k)
    return _attention(q.shape[1] * pairs, q.shape[2], q.shape[2])


def _softmax_paged(
    q: Tensor, v_cache: Tensor, cu_seqlens_q: Tensor, seqlens_k: Tensor, block_table: Tensor | None, **_: Any
) -> int:
    room = v_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    pairs = _dot(cu_seqlens_q.diff(), seqlens_k) if _has_values(seqlens_k) else q.shape[0] * room
    return _attention(q.shape[1] * pairs, q.shape[2], v_cache.shape[3])


def _sparse(backward: bool, q: Tensor, ids: Tensor, value_dim: int, **_: Any) -> int:
    return _attention(q.shape[1] * ids.numel(), q.shape[2], value_dim, backward)


def _sparse_paged(q: Tensor, slots: Tensor, extra_slots: Tensor | None, value_dim: int, **_: Any) -> int:
    pairs = slots.numel() + (0 if extra_slots is None else extra_slots.numel())
    return _attention(q.shape[1] * pairs, q.shape[2], value_dim)


def _scoring(q: Tensor) -> int:
    """Of one query's heads with one key."""
    return 2 * q.shape[-2] * q.shape[-1]


def _topk(q: Tensor, k: Tensor, starts: Tensor, ends: Tensor, **_: Any) -> int:
    return _range_pairs(starts, ends, k.shape[0]) * _scoring(q)


def _topk_paged(q: Tensor, k_cache: Tensor, seqlens_k: Tensor, block_table: Tensor, **_: Any) -> int:
    room = k_cache.shape[1] * block_table.shape[1]
    return (int(seqlens_k.sum()) if _has_values(seqlens_k) else seqlens_k.numel() * room) * _scoring(q)


def _indexer_loss(index_q: Tensor, q: Tensor, ids: Tensor, **_: Any) -> int:
    return ids.numel() * (_scoring(index_q) + _scoring(q))


def _indexer_loss_backward(index_q: Tensor, ids: Tensor, **_: Any) -> int:
    return 3 * ids.numel() * _scoring(index_q)


def _warmup_loss(
    backward: bool, index_q: Tensor, index_k: Tensor, q: Tensor, starts: Tensor, ends: Tensor, **_: Any
) -> int:
    each = (3 if backward else 1) * _scoring(index_q) + _scoring(q)
    return _range_pairs(starts, ends, index_k.shape[0]) * each


def _both_passes(name: str, formula: Callable[..., int]) -> dict[str, Callable[..., int]]:
    return {f"{name}_forward": partial(formula, False), f"{name}_backward": partial(formula, True)}


# By an operator's name without its version. One that multiplies no matrices has no entry.
FORMULAS: dict[str, Callable[..., int]] = {
    **_both_passes("softmax", _dense),
    **_both_passes("scored_softmax", _dense),
    **_both_passes("hstu", _dense),
    **_both_passes("scored_hstu", _dense),
    **_both_passes("sparse_mla", _sparse),
    **_both_passes("dsa_warmup_loss", _warmup_loss),
    "hstu_paged": _hstu_paged,
    "softmax_paged": _softmax_paged,
    "softmax_paged_lse": _softmax_paged,
    "sparse_mla_paged": _sparse_paged,
    "dsa_topk": _topk,
    "dsa_topk_paged": _topk_paged,
    "dsa_indexer_loss_forward": _indexer_loss,
    "dsa_indexer_loss_backward": _indexer_loss_backward,
}


def register(name: str, parameters: list[str]) -> None:
    """Have counters count the operator `keen_attn::name`, which takes those parameters."""
    formula, packet = FORMULAS.get(name.rpartition("_v")[0]), getattr(torch.ops.keen_attn, name)
    if formula is None:
        return

    @flop_counter.register_flop_formula(packet, get_raw=True)
    def count(*arguments: Any, out_val: Any = None) -> int:
        return formula(**dict(zip(parameters, arguments, strict=True)))

    # A counter copies the formulas when it is made, which may be before an operator's module loads.
    @torch.library.register_torch_dispatch(packet.default, flop_counter._FlopCounterMode)
    def introduce(mode: Any, *call: Any) -> Any:
        mode.counter.flop_registry.setdefault(packet, count)
        return mode.__torch_dispatch__(*call)
