"""Launching the DSA indexer on validated tensors: choose the spec, stage, allocate scratch, call."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.kernels.launch.arguments import check_rows, dtype_name, ints
from keen_attn.kernels.launch.families import family_of
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.staging import readable
from keen_attn.kernels.specs.indexer import (
    CANDIDATE_BYTES,
    HEAD_DIM,
    MAX_HEADS,
    MAX_SPLITS,
    MAX_TOPK,
    SPLIT_KEYS,
    WEIGHT_KINDS,
    AnyIndexerSpec,
)
from keen_attn.runtime import targets
from keen_attn.runtime.devices import Device


def unsupported(target: str, dtype: torch.dtype, head_dim: int, heads: int, topk: int) -> list[str]:
    """Every reason why no kernel serves such a call."""
    reasons = targets.unsupported(target)
    if dtype not in (torch.float16, torch.bfloat16, torch.float8_e4m3fn):
        reasons.append(f"the indexer's kernel needs float16, bfloat16 or float8_e4m3fn, not {dtype}")
    limits = ("a head size", head_dim, HEAD_DIM), ("index heads", heads, MAX_HEADS), ("topk", topk, MAX_TOPK)
    for name, value, limit in limits:
        if not 1 <= value <= limit:
            reasons.append(f"the indexer's kernel needs {name} from 1 to {limit}, not {value}")
    return reasons


@functools.cache
def make_spec(arch: str, dtype: torch.dtype, heads: int, scaled: bool = False) -> AnyIndexerSpec:
    return family_of(arch).indexer(dtype_name(dtype), heads, scaled)


def operand(x: Tensor) -> Tensor:
    """`x` with `HEAD_DIM` features, as 16-bit words whatever they hold."""
    x = x.detach().view(torch.uint8 if x.element_size() == 1 else torch.int16)
    if x.shape[-1] < HEAD_DIM:
        x = F.pad(x, (0, HEAD_DIM - x.shape[-1]))
    return readable(x).view(torch.bfloat16)


def _layout(x: Tensor) -> tuple[Any, ...]:
    """The address, and the first two strides in bytes."""
    return x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:2])


def tensor_numbers(
    starts: Tensor | int, ends: Tensor, q: Tensor, weights: Tensor, k_scale: Tensor | None, out: Tensor
) -> tuple[Any, ...]:
    """The `IndexerNumbers` from `starts` on."""
    return (
        *ints(starts),
        *ints(ends),
        *_layout(q),
        *_layout(weights),
        WEIGHT_KINDS.index(dtype_name(weights.dtype)),
        *((0, 0) if k_scale is None else _layout(k_scale)),
        *_layout(out),
    )


def select(
    device: Device,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    k_scale: Tensor | None,
    starts: Tensor,
    ends: Tensor,
    out: Tensor,
) -> None:
    (rows, topk), keys = out.shape, k.shape[0]
    if not rows * keys:
        out.fill_(-1)
        return
    check_rows(max(rows, keys))
    spec = make_spec(device.arch, q.dtype, q.shape[1], k_scale is not None)
    q, k = operand(q), operand(k)

    # The groups that would leave half the GPU idle in a last round split their keys instead.
    groups, slots = -(-rows // spec.group), device.sm_count * spec.residents
    split_groups = groups % slots
    splits = min(slots // max(split_groups, 1), keys // SPLIT_KEYS, MAX_SPLITS)
    if splits < 2:
        split_groups, splits = 0, 1
    most_blocks = min(groups + split_groups * (splits - 1), slots)  # which the scratch is sized for
    # Of the counts that give the longest split the same number of tiles, the least is the cheapest to merge.
    tiles = -(-keys // spec.key_tile)
    splits = -(-tiles // -(-tiles // splits))
    blocks = min(groups + split_groups * (splits - 1), slots)

    # Room for twice `topk` new candidates means that each narrowing lasts for 2.5 times as many keys.
    capacity = max(-(-3 * topk // 64) * 64, 2048)
    size = most_blocks * spec.group * (capacity * CANDIDATE_BYTES + 4)
    scratch = torch.empty(size, dtype=torch.uint8, device=q.device)
    numbers = (  # in the order of `IndexerNumbers`
        *(rows, keys, topk, blocks, split_groups, splits, capacity, scratch.data_ptr()),
        *tensor_numbers(starts, ends, q, weights, k_scale, out),
    )
    load(spec, device)(k.unsqueeze(1), numbers)
