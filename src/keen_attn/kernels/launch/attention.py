"""What the launchers of HSTU and softmax attention share: their limits, scratch and `Numbers`.

A launcher looks at the layouts of a call's tensors, and gives a `Launch` that serves all tensors like them.
It writes every element of each output, on the current stream of the tensors' device.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keen_attn.kernels.launch import scoring
from keen_attn.kernels.launch.arguments import Launch, check_rows, ints
from keen_attn.kernels.launch.families import family_of
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.mailbox import mailbox
from keen_attn.kernels.launch.staging import staged
from keen_attn.kernels.specs import decoding
from keen_attn.kernels.specs.attention import (
    ITEM_BYTES,
    MAX_RESIDENTS,
    MAX_ROWS,
    REACH_BYTES,
    SPLIT_STATS_BYTES,
    TABLE_ROW_BYTES,
    Addresses,
    AttentionSpec,
    Numbers,
    Tiling,
)
from keen_attn.kernels.specs.scoring import Changes, address_names
from keen_attn.kernels.specs.variant import MaskKind, Variant
from keen_attn.masks import FlatMask
from keen_attn.options import Scoring, Tensors, pick
from keen_attn.runtime import targets
from keen_attn.runtime.devices import Device

# From this many columns for each row, a spec's sweeps for long sequences are the faster ones.
_LONG_COLUMNS = 512
# A forward pass may split its keys when it has this many, twice as many as queries, and too few queries
# to fill the GPU. That costs scratch and a launch, but no compilation.
_SPLIT_KEYS = 1024

_PLACES = {name: place for place, name in enumerate(Addresses._fields)}
_ZEROS = (0,) * (len(_PLACES) - _PLACES["stats"])

tallies: list[Tensor] = []  # see `softmax.tally_verdicts`


def unsupported(
    target: str,
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    changes: Changes | None = None,
    repeats: bool = False,
    limit: int = 256,
) -> list[str]:
    """Every reason why no kernel serves such a call. See `scoring.unsupported` for `repeats`."""
    reasons = targets.unsupported(target) + scoring.unsupported(changes, repeats)
    if dtype not in (torch.float16, torch.bfloat16):
        reasons.append(f"the kernels need float16 or bfloat16, not {dtype}")
    if max(head_dim, value_dim) > limit:
        reasons.append(f"the kernels need head sizes up to {limit}, not {max(head_dim, value_dim)}")
    return reasons


@functools.cache
def make_spec(variant: Variant, arch: str = targets.HOPPER) -> AttentionSpec:
    tune = decoding.attention if variant.decodes else family_of(arch).attention[variant.weighting]
    return tune(variant, targets.LIMITS[arch])


def mask_kind(mask: FlatMask) -> MaskKind:
    return "targets" if mask.targets else "band" if mask.bounds is None else "intervals"


class Extent(NamedTuple):
    """How much a call has of everything. Rows count those of all its sequences."""

    batch: int
    rows_q: int
    rows_k: int
    heads: int
    key_heads: int
    lengths: tuple[int, int]  # the most queries and keys that one sequence can have

    @staticmethod
    def of(tensors: Tensors) -> "Extent":
        q, cu_q = tensors["q"].shape, tensors.get("cu_seqlens_q")
        batch, rows, heads = (q[0], q[2], q[1]) if cu_q is None else (cu_q.numel() - 1, q[0], q[1])
        if "seqlens_k" in tensors:
            _, page_size, key_heads, _ = tensors["k"].shape
            keys = min(_table_width(tensors) * page_size, MAX_ROWS - 1)
        elif (cache := tensors.get("kv_cache")) is None:
            k = tensors["k"].shape
            keys, key_heads = k[2 if cu_q is None else 0], k[1]
        else:
            keys = _id_count(tensors) * cache.shape[2] + rows * ("k" in tensors)
            keys, key_heads = min(keys, MAX_ROWS - 1), cache.shape[3]
        sequences = batch if cu_q is None else 1
        return Extent(batch, sequences * rows, sequences * keys, heads, key_heads, (rows, keys))

    def is_long(self, columns: int, mask: FlatMask) -> bool:
        """Judged by the mean length and the mask's reach, which the host knows without reading an offset."""
        return (
            columns >= _LONG_COLUMNS * self.batch
            and (mask.left < 0 or mask.right < 0 or mask.left + mask.right >= _LONG_COLUMNS)
            and not 0 < mask.max_attn_len < _LONG_COLUMNS
        )

    def takes_long(self, spec: AttentionSpec, mask: FlatMask) -> bool:
        """The warp-level forward's long tiles are twice as tall, which few queries would not fill."""
        columns = min(self.rows_q, self.rows_k) if spec.sweeps[0].family == "sm80" else self.rows_k
        return bool(spec.long) and self.is_long(columns, mask)

    def split_bytes(self, spec: AttentionSpec, long: bool, device: Device) -> int:
        """Of `SplitSums`, or 0 if a forward should not split its keys."""
        if not spec.may_split or self.rows_k < max(_SPLIT_KEYS, 2 * self.rows_q * (not spec.decodes)):
            return 0
        sweep = (spec.long if long else spec.sweeps)[0]
        rows = device.sm_count * sweep.residents * sweep.split_rows
        row_bytes = spec.value_dim * 4 + SPLIT_STATS_BYTES * spec.softmax
        return (
            rows * sweep.splits_per_block * row_bytes
            if spec.decodes or self.rows_q * self.heads <= rows
            else 0
        )


class Choices(NamedTuple):
    """What a weighting's launcher decides."""

    factors: tuple[float, ...]
    long: bool
    chunks: tuple[int, int]  # for a `Carry`'s sums over keys, and over queries
    sums_bytes: int = 0
    gains_bytes: int = 0
    members: int = 0  # see `Problem`; by default a whole group
    most_decoded: int = 0


def zeros(variant: Variant) -> Launch:
    """For a call without sequences, queries or keys."""
    gradients = "dq", "dk", "dv", "dsink", *(f"dtable{slot}" for slot in variant.learned)
    outputs = gradients if variant.backward else ("out", "stats", "lse")

    def launch(tensors: Tensors) -> None:
        for name in tensors.keys() & outputs:
            tensors[name].detach().fill_(-math.inf if name == "lse" else 0)

    return launch


def prepare(
    spec: AttentionSpec,
    device: Device,
    tensors: Tensors,
    extent: Extent,
    mask: FlatMask,
    choices: Choices,
    changes: Scoring | None,
    allowed: Tensor | None = None,
) -> Launch:
    """`mask` and `allowed` have any dimensions that they share among sequences or heads expanded."""
    (batch, rows_q, rows_k, heads, key_heads, lengths), long = extent, choices.long
    longest = rows_q if spec.page_size or rows_q > rows_k else rows_k
    check_rows(longest)
    # Sums that cannot outlast a `Carry`'s first chunk need none, and so no scratch. Decoding has no `Carry`.
    key_chunk, query_chunk = choices.chunks
    key_chunk = key_chunk if spec.decodes or lengths[1] > 2 * key_chunk else MAX_ROWS
    query_chunk = (
        query_chunk if lengths[0] * (heads // key_heads) * spec.backward > 2 * query_chunk else MAX_ROWS
    )
    carry_bytes = spec.carry_bytes * device.sm_count if min(key_chunk, query_chunk) < MAX_ROWS else 0
    # A ragged tile for each sequence and the spare rows, the header, and two splits for each block, twice.
    tiles = (rows_q if spec.decodes else longest) // spec.least_tile
    plan_bytes = (tiles + batch + 3 + 4 * MAX_RESIDENTS * device.sm_count) * ITEM_BYTES
    reach_bytes = table_bytes = 0
    if mask.bounds is not None:
        table_bytes = (rows_q // spec.least_tile + batch) * TABLE_ROW_BYTES
        reach_bytes = (longest // spec.least_tile + batch) * REACH_BYTES
    if allowed is not None:
        sweeps = (spec.long if long else spec.sweeps) + spec.redo
        table_bytes = max(_boolean_bytes(sweep, allowed) for sweep in sweeps)
    sweep_bytes = carry_bytes + reach_bytes + table_bytes + plan_bytes
    carry = choices.sums_bytes + -(-choices.gains_bytes // 16) * 16
    table, scratch_size = carry + carry_bytes + reach_bytes, (carry + spec.most_sweeps * sweep_bytes) // 2
    packed = "cu_seqlens_q" in tensors
    numbers = Numbers(
        sums=0 if choices.sums_bytes else -1,
        gains=choices.sums_bytes,
        carry=carry,
        table=table,
        plan=table + table_bytes,
        sweep_bytes=sweep_bytes,
        long=int(long),
        sm_count=device.sm_count,
        batch=batch,
        rows_k=rows_k,
        cu_q_step=ints(tensors["cu_seqlens_q"])[1] if packed else lengths[0],
        cu_k_step=ints(tensors["cu_seqlens_k"])[1] if packed else lengths[1],
        key_chunk=key_chunk,
        query_chunk=query_chunk,
        most_decoded=choices.most_decoded,
        members=choices.members or heads // key_heads,
        left=mask.left if 0 <= mask.left < MAX_ROWS else MAX_ROWS,
        right=mask.right if 0 <= mask.right < MAX_ROWS else MAX_ROWS,
        **_more_numbers(tensors, mask, allowed),
    )
    kernel, factors = load(spec, device), choices.factors
    if changes is None or not any(spec.changes):
        launch = _launch(kernel, spec, tensors, scratch_size, factors, tuple(numbers))
    else:
        further = scoring.numbers(spec, changes, tensors, device.sm_count)
        like = dict.fromkeys(scoring.made(spec, tensors)) | tensors
        launch = _launch(kernel, spec, like, scratch_size, (*factors, *changes.reals), (*numbers, *further))
        launch = scoring.with_buffers(launch, spec, device.sm_count)
        launch = scoring.with_addressable_bias(launch, spec)
    copying = staged(launch, tensors, family_of(device.arch).read, spec.inputs, spec.outputs)
    lacks_pages = "kv_cache" in tensors and not numbers.id_count
    return (lambda own: copying(_with_a_page(own))) if lacks_pages else copying


def _launch(
    kernel: Callable[..., None], spec: AttentionSpec, like: dict[str, Any], size: int, *constants: Any
) -> Launch:
    """`size` is that of the scratch, in elements."""
    names, adds_batch = spec.operands, spec.padded and "cu_seqlens_q" in like
    places, zeros = _places(spec.changes) if spec.expression or spec.extras else (_PLACES, _ZEROS)
    addressed = [(places[name], name) for name in like if name in places]

    def launch(tensors: Tensors) -> None:
        scratch = tensors["q"].new_empty(size)  # naming no dtype and no device is a third faster
        operands: Any = map(tensors.get, names)
        if adds_batch:
            operands = [x if x is None or x.ndim != 3 else x[None] for x in operands]
        mailbox.check()
        tally = tallies[-1].data_ptr() if tallies else 0
        addresses = [scratch.data_ptr(), mailbox.address or mailbox.open(), tally, *zeros]
        for place, name in addressed:
            addresses[place] = tensors[name].data_ptr()
        kernel(*operands, *constants, addresses)

    return launch


@functools.cache
def _places(changes: Changes) -> tuple[dict[str, int], tuple[int, ...]]:
    """`_PLACES` and `_ZEROS`, with the further addresses."""
    names = address_names(changes)
    further = {name: place for place, name in enumerate(names, len(_PLACES))}
    return _PLACES | further | {"blocks": _PLACES["allowed"]}, _ZEROS + (0,) * len(names)


def _table_width(tensors: Tensors) -> int:
    return tensors["page_ids"].shape[1] if "page_ids" in tensors else 1


def _id_count(tensors: Tensors) -> int:
    return min(tensors["page_ids"].numel(), MAX_ROWS) if tensors["kv_cache"].shape[0] else 0


def _with_a_page(tensors: Tensors) -> Tensors:
    """The kernels clamp every id, so they need one of those and one page."""
    cache, ids = pick(tensors, "kv_cache page_ids")
    return tensors | {"kv_cache": cache.new_zeros(1, *cache.shape[1:]), "page_ids": ids.new_zeros(1)}


def _boolean_bytes(sweep: Tiling, allowed: Tensor) -> int:
    dimensions = zip(allowed.shape, allowed.stride(), (1, 1, *sweep.tile_shape), strict=True)
    tiles = math.prod(-(-size // tile) for size, stride, tile in dimensions if stride)
    return tiles * sweep.boolean_tile_bytes


def _more_numbers(tensors: Tensors, mask: FlatMask, allowed: Tensor | None) -> dict[str, int]:
    """Those of the kind of mask, and of any pages."""
    found = {}
    if mask.targets:
        for name in ("group_size", "max_attn_len", "min_full_attn_len"):
            found[name] = min(getattr(mask, name), MAX_ROWS)
        found.update(num_targets_step=ints(mask.num_targets)[1], num_contexts_step=ints(mask.num_contexts)[1])
    if (bounds := mask.bounds) is not None:
        *batch, row, interval, end = (stride * bounds.itemsize for stride in bounds.stride())
        found.update(bounds_step=row + (bounds.itemsize >> 3), interval_count=bounds.shape[-2], end_bytes=end)
        found.update(interval_bytes=interval, bounds_skew=batch[0] - bounds.shape[1] * row if batch else 0)
    if (flags := tensors.get("blocks", allowed)) is not None:
        names = "batch_stride", "head_stride", "query_stride", "key_stride"
        strides = zip(flags.shape, flags.stride(), strict=True)
        steps = flags.stride() if flags is allowed else (stride * (size > 1) for size, stride in strides)
        found.update(zip(names, steps, strict=True))
    if "seqlens_k" in tensors:
        width, table = _table_width(tensors), tensors.get("page_ids")
        check_rows(count := width * len(tensors["seqlens_k"]))
        size = MAX_ROWS if table is None else tensors["k"].shape[1]
        found.update(page_ids_step=1 if table is None else table.itemsize + (table.itemsize >> 3))
        found.update(page_indptr_step=width, id_count=count, page_size_log2=size.bit_length() - 1)
    if (cache := tensors.get("kv_cache")) is not None:
        found.update({f"{name}_step": ints(tensors[name])[1] for name in ("page_ids", "page_indptr")})
        found.update(id_count=_id_count(tensors), page_size_log2=cache.shape[2].bit_length() - 1)
    return found
