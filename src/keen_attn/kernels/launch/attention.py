"""What the launchers of HSTU and softmax attention share: their limits, scratch and `Numbers`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keen_attn.kernels.launch.arguments import check_rows, ints
from keen_attn.kernels.launch.mailbox import mailbox
from keen_attn.kernels.launch.staging import readable, readable_in_eights, readable_with_room
from keen_attn.kernels.specs.attention import (
    ITEM_BYTES,
    MAX_RESIDENTS,
    MAX_ROWS,
    REACH_BYTES,
    TABLE_ROW_BYTES,
    AttentionSpec,
    MaskKind,
)
from keen_attn.masks import FlatMask
from keen_attn.runtime import targets
from keen_attn.runtime.devices import Device

HEAD_SIZES = (32, 64, 128, 256)

# From this many columns for each row, a spec's sweeps for long sequences are the faster ones.
_LONG_COLUMNS = 512

# Takes the tensors, and the addresses of the offsets if they are other ones of the same layout.
Launch = Callable[..., None]

_NO_TARGETS: tuple[int, ...] = (0,) * 7
_NO_INTERVALS: tuple[int, ...] = (0,) * 5


def unsupported(
    target: str, dtype: torch.dtype, head_dim: int, value_dim: int, limit: int = HEAD_SIZES[-1]
) -> list[str]:
    """Every reason why no kernel serves such a call."""
    reasons = targets.unsupported(target)
    if dtype not in (torch.float16, torch.bfloat16):
        reasons.append(f"the kernels need float16 or bfloat16, not {dtype}")
    if max(head_dim, value_dim) > limit:
        reasons.append(f"the kernels need head sizes up to {limit}, not {max(head_dim, value_dim)}")
    return reasons


def padded_size(size: int) -> int:
    return min(padded for padded in HEAD_SIZES if padded >= size)


def reader(device: Device) -> Callable[[Tensor], Tensor]:
    if device.arch == targets.HOPPER:
        return readable
    return readable_with_room if device.arch in targets.BLACKWELL else readable_in_eights


def mask_kind(mask: FlatMask) -> MaskKind:
    return "targets" if mask.targets else "band" if mask.bounds is None else "intervals"


def is_long(columns: int, batch: int, mask: FlatMask) -> bool:
    """Judged by the mean length and the mask's reach, which the host knows without reading an offset."""
    return (
        columns >= _LONG_COLUMNS * batch
        and (mask.left < 0 or mask.right < 0 or mask.left + mask.right >= _LONG_COLUMNS)
        and not 0 < mask.max_attn_len < _LONG_COLUMNS
    )


def takes_long(spec: AttentionSpec, sizes: tuple[int, int, int], mask: FlatMask) -> bool:
    """The warp-level forward's long tiles are twice as tall, which few queries would not fill."""
    batch, rows_q, rows_k = sizes
    extent = min(rows_q, rows_k) if spec.sweeps[0].family == "sm80" else rows_k
    return bool(spec.long) and is_long(extent, batch, mask)


def chunk(length: int, most_terms: int) -> int:
    """The length of a `Carry`'s chunks. Sums that cannot outlast the first need none, and so no scratch."""
    return length if most_terms > 2 * length else MAX_ROWS


def prepare(
    kernel: Callable[..., None],
    spec: AttentionSpec,
    device: Device,
    sizes: tuple[int, int, int],
    cu_q: Tensor | int,
    cu_k: Tensor | int,
    mask: FlatMask,
    factor: float,
    scale: float,
    sums_bytes: int,
    long: bool,
    chunks: tuple[int, int],
    more: tuple[int, ...] = (),
    table_bytes: int = 0,
) -> Launch:
    """`sizes` count sequences, queries and keys. An int for offsets is the length of every sequence.

    `chunks` are for sums over keys and over queries: see `chunk`.
    """
    batch, rows_q, rows_k = sizes
    longest = rows_q if spec.page_rows or rows_q > rows_k else rows_k
    check_rows(longest)
    left, right, bounds = mask.left, mask.right, mask.bounds
    # A ragged tile for each sequence and the spare rows, the header, and a split for each block, twice.
    plan_bytes = (longest // spec.least_tile + batch + 3 + 2 * MAX_RESIDENTS * device.sm_count) * ITEM_BYTES
    reach_bytes = 0
    if bounds is not None:
        table_bytes = (rows_q // spec.least_tile + batch) * TABLE_ROW_BYTES
        reach_bytes = (longest // spec.least_tile + batch) * REACH_BYTES
    carry_bytes = spec.carry_bytes * device.sm_count if min(chunks) < MAX_ROWS else 0
    sweep_bytes = carry_bytes + reach_bytes + table_bytes + plan_bytes
    scratch_size = (sums_bytes + spec.most_sweeps * sweep_bytes) // 2

    counts, intervals = _NO_TARGETS, _NO_INTERVALS
    if mask.targets:
        widths = (min(x, MAX_ROWS) for x in (mask.group_size, mask.max_attn_len, mask.min_full_attn_len))
        counts = (*ints(mask.num_targets), *ints(mask.num_contexts), *widths)
    if bounds is not None:
        steps = (stride * bounds.itemsize for stride in bounds.stride()[1:])
        intervals = (*ints(bounds), bounds.shape[1], *steps)
    (own_q, step_q), (own_k, step_k) = ints(cu_q), ints(cu_k)
    left, right = (left if 0 <= left < MAX_ROWS else MAX_ROWS), (right if 0 <= right < MAX_ROWS else MAX_ROWS)
    masks, sm_count = (left, right, *counts, *intervals), device.sm_count

    def launch(tensors: tuple[Any, ...], address_q: int = own_q, address_k: int = own_k) -> None:
        scratch = tensors[0].new_empty(scratch_size)  # naming no dtype and no device is a third faster
        carry = scratch.data_ptr() + sums_bytes
        sums, table = carry - sums_bytes if sums_bytes else 0, carry + carry_bytes + reach_bytes
        mailbox.check()
        # In the order of `Numbers`, which takes a microsecond to build.
        first = table + table_bytes, sweep_bytes, sums, 1 if long else 0, sm_count, batch, rows_k
        last = table, carry, *chunks, mailbox.address or mailbox.open()
        kernel(*tensors, factor, scale, (*first, address_q, step_q, address_k, step_k, *masks, *last, *more))

    return launch
