"""Sequence parallelism: each rank of a process group holds an equal run of the tokens, in rank order."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed._functional_collectives import all_to_all_single

from keen_attn.errors import UnsupportedError
from keen_attn.ops.block_mask import is_block_mask
from keen_attn.ops.metadata import checks_requested
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.operands import check_padded_qkv, check_qkv


def sequence_parallel(
    operator: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *args: Any,
    group: "dist.ProcessGroup | None" = None,
    **options: Any,
) -> Any:
    """`operator(q, k, v, *args, **options)` over the tokens of all ranks, with autograd.

    An all-to-all gives each rank every token of some heads, and another brings the results back.

    Args:
        operator: `ka.attention`, `ka.attention_packed` or `ka.hstu_attention`.
        q: this rank's tokens, in the operator's layout. The group's size must divide the number of heads.
        k: likewise. Heads are repeated if the group's size does not divide their number.
        v: likewise.
        args: the operator's offsets. These and any mask describe all tokens, and are the same on every rank.
        group: defaults to all processes.
        options: the operator's keywords, but no `dropout_p` and no `BlockMask`. `bias`, `sink` and
            `score_mod` describe all heads. As with a weight, their gradients are sums over the ranks.

    Returns:
        The results for this rank's queries.
    """
    if not callable(operator):
        raise TypeError(f"operator must be a function such as ka.attention, got {type(operator).__name__}")
    if any_autocast():  # before they travel
        q, k, v = autocast(q), autocast(k), autocast(v)
    padded = isinstance(q, Tensor) and q.ndim == 4
    (check_padded_qkv if padded else check_qkv)(q, k, v)
    group = _joined(group)
    ranks, heads, kv_heads = group.size(), q.shape[1], k.shape[1]
    if heads % ranks != 0:
        raise ValueError(f"q must have a number of heads that the group's {ranks} ranks divide, got {heads}")
    _check_alike(group, q=q, k=k, v=v)

    if kv_heads % ranks != 0:
        k, v = (x.repeat_interleave(ranks // math.gcd(ranks, int(kv_heads)), 1) for x in (k, v))
    options = _for_heads(options, heads, group.rank() * (heads // ranks), heads // ranks)

    tokens = 2 if padded else 0
    q, k, v = (_trade(x, 1, tokens, group) for x in (q, k, v))
    results = operator(q, k, v, *args, **options)
    if isinstance(results, tuple):
        return tuple(_trade(x, tokens, 1, group) for x in results)
    return _trade(results, tokens, 1, group)


def _for_heads(options: dict[str, Any], heads: int, first: int, count: int) -> dict[str, Any]:
    """The keywords of a call on `count` of the heads."""
    if options.get("dropout_p"):
        raise UnsupportedError("sequence_parallel takes no dropout_p, since ranks would repeat one mask")
    if is_block_mask(options.get("mask")):
        raise UnsupportedError(
            "sequence_parallel takes no BlockMask, since a rank has only some of its heads"
        )
    own = dict(options)
    for name, axis in (("mask", -3), ("bias", -3), ("sink", -1)):
        x = options.get(name)
        if isinstance(x, Tensor) and x.ndim >= -axis and (x.shape[axis] != 1 or name == "sink"):
            if x.shape[axis] != heads:
                wanted = f"all {heads} heads" if name == "sink" else f"1 head or all {heads}"
                raise ValueError(f"{name} must have {wanted} of q's, got shape {list(x.shape)}")
            own[name] = x.narrow(axis, first, count)
    if callable(score_mod := options.get("score_mod")):
        own["score_mod"] = lambda score, b, h, q_idx, kv_idx: score_mod(score, b, h + first, q_idx, kv_idx)
    return own


def gather_keys(x: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The rows of every rank's `x`, in rank order. Its gradient is the sum of what all ranks find for it.

    For DSA, gather the indexer's keys and `kv`, and give `ka.causal_ranges` the `offset` of this rank's rows.

    Args:
        x: `[rows, ...]`, of the same shape on every rank.
        group: defaults to all processes.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if x.ndim == 0:
        raise ValueError("x must have shape [rows, ...], got []")
    group = _joined(group)
    _check_alike(group, x=x)
    # Unlike a reduce-scatter, this adds half-precision gradients in fp32 and in a fixed order.
    return _AllToAll.apply(x.expand(group.size(), *x.shape), group).flatten(0, 1)


def _joined(group: Any) -> Any:
    if group is None:
        if not dist.is_initialized():
            raise ValueError("group=None needs torch.distributed.init_process_group to have been called")
        return dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that holds this rank, got {type(group).__name__}")
    return group


def _check_alike(group: Any, **tensors: Tensor) -> None:
    """Unequal shards would hang or garble a collective. As for offsets, a GPU call checks only on request."""
    first = next(iter(tensors.values()))
    if is_compiling() or not (first.is_cpu or checks_requested(first)):
        return
    shapes: list[Any] = [None] * group.size()
    dist.all_gather_object(shapes, {name: list(x.shape) for name, x in tensors.items()}, group)
    for rank, theirs in enumerate(shapes):
        for name, shape in shapes[0].items():
            if theirs[name] != shape:
                raise ValueError(
                    f"{name} must have the same shape on every rank, got {shape} on rank 0 and "
                    f"{theirs[name]} on rank {rank}; pad the tokens to a multiple of {len(shapes)}"
                )


def _trade(x: Tensor, split: int, join: int, group: Any) -> Tensor:
    """Deal dimension `split` out to the ranks, and join what they send along dimension `join`."""
    ranks = group.size()
    parts = x.unflatten(split, (ranks, x.shape[split] // ranks)).movedim(split, 0)
    return _AllToAll.apply(parts, group).movedim(0, join).flatten(join, join + 1)


def _exchange(parts: Tensor, group: Any) -> Tensor:
    sent = parts.contiguous()
    if sent.dtype == torch.float8_e4m3fn:  # which not every backend knows
        sent = sent.view(torch.uint8)
    if is_compiling():  # torch 2.11 compiles the other form to a gradient of zero
        received = all_to_all_single(sent, None, None, group)
    else:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
    return received if received.dtype == parts.dtype else received.view(parts.dtype)


class _AllToAll(torch.autograd.Function):
    """Rank `r` receives `parts[r]` of every rank. This is its own transpose."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _exchange(parts, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        # Through autograd, or a second derivative would end here in silence.
        return _AllToAll.apply(gradient, ctx.group), None
