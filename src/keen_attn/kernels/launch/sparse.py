"""Launching sparse MLA on validated tensors: choose the spec, stage, allocate scratch, call.

Outputs are contiguous, and every element of each is written.
"""

import functools
import math

import torch
from torch import Tensor

from keen_attn.kernels.launch.arguments import address_of, check_rows, dtype_name, sign_of
from keen_attn.kernels.launch.families import family_of
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.staging import readable
from keen_attn.kernels.launch.sums import KeySumsBuffer, reach
from keen_attn.kernels.specs.wide import MOST_LIFT, ROWS, VALUE_DIM, SparseSpec, SparseTiling, WarpSparseSpec
from keen_attn.options import SparseOptions, Tensors, pick
from keen_attn.runtime import targets
from keen_attn.runtime.devices import Device

HEAD_SIZES = (512, 576)
_SPLIT_IDS = 96  # a split with fewer costs more to merge than it saves
_MOST_SPLIT_IDS = 8192  # the tensor cores' cuts in a longer sum would show in the deltas
# The backward sums all of a query's ids at once, which with these many takes half of the error limit.
_MOST_IDS = {torch.bfloat16: 2**20, torch.float16: 2**17}
SAVED_WORDS = 4 + VALUE_DIM // 4  # by a forward for its backward, for each query and head


def has_too_many_ids(dtype: torch.dtype, count: int) -> bool:
    """For a call with gradients."""
    return count > _MOST_IDS.get(dtype, count)


def unsupported(
    target: str, dtype: torch.dtype, head_dim: int, value_dim: int, too_many_ids: bool = False
) -> list[str]:
    """Every reason why no kernel serves such a call."""
    reasons = targets.unsupported(target)
    if too_many_ids:
        reasons.append(f"the sparse backward takes up to {_MOST_IDS[dtype]} ids for a query in {dtype}")
    if dtype not in (torch.float16, torch.bfloat16):
        reasons.append(f"the kernels need float16 or bfloat16, not {dtype}")
    if head_dim not in HEAD_SIZES:
        reasons.append(f"the sparse kernels need a head size of 512 or 576, not {head_dim}")
    if value_dim != VALUE_DIM:
        reasons.append(f"the sparse kernels need a value_dim of {VALUE_DIM}, not {value_dim}")
    return reasons


@functools.cache
def make_spec(
    dtype: torch.dtype,
    head_dim: int,
    backward: bool = False,
    exact: bool = False,
    saves: bool = False,
    *,
    arch: str = targets.HOPPER,
) -> SparseSpec | WarpSparseSpec:
    return family_of(arch).sparse.sparse(
        dtype_name(dtype), head_dim, backward, exact, saves, targets.LIMITS[arch]
    )


def plain_ids(ids: Tensor, keys: int) -> Tensor:
    """As int32 with a unit last stride."""
    if ids.dtype != torch.int32:
        ids = ids.clamp(-1, keys).int()
    return ids if ids.stride(1) == 1 else ids.contiguous()


def selection(
    device: Device, ids: Tensor, keys: int, heads: int, split_ids: int = 0, rows: int = ROWS, more: int = 0
) -> tuple[int, ...]:
    """The `SelectionNumbers` of `plain_ids`, and of that many `more` in a second list."""
    queries, count = len(ids), ids.shape[1] + more
    split_ids = split_ids or count
    splits = -(-count // split_ids)
    items = queries * splits * -(-heads // rows)
    check_rows(max(items, keys, count))
    blocks = min(items, device.sm_count)
    return ids.data_ptr(), ids.stride(0) * 4, count, keys, queries, heads, splits, split_ids, blocks


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    sign = sign_of(scale)
    return readable(q if sign > 0 else q.detach() * sign), abs(scale) if sign else 1.0


def forward(device: Device, tensors: Tensors, options: SparseOptions) -> None:
    (q, kv, ids, sink, out, lse, saved), scale = pick(tensors, "q kv ids sink out lse saved"), options.scale
    if not q.numel() * kv.numel() * ids.numel():
        out.detach().zero_()
        lse.fill_(-math.inf)
        if saved is not None:
            saved.zero_()
        return
    spec = make_spec(q.dtype, q.shape[-1], saves=saved is not None, arch=device.arch)
    tiling, (q, scale), ids = spec.tiling(q.shape[1]), with_positive_scale(q, scale), plain_ids(ids, len(kv))
    split_ids, splits, split_saved = split(device, tiling, ids.shape[1], out, saved, options.deterministic)
    numbers, sink = selection(device, ids, len(kv), q.shape[1], split_ids, tiling.rows), plain_floats(sink)
    addresses = tuple(map(address_of, (lse, sink, saved, split_saved)))
    load(spec, device)(
        q, readable(kv).unsqueeze(1), out, splits, (scale * math.log2(math.e), scale), numbers, addresses
    )


def plain_floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.detach().float().contiguous()


def split(
    device: Device, tiling: SparseTiling, count: int, out: Tensor, saved: Tensor | None, deterministic: bool
) -> tuple[int, Tensor, Tensor | None]:
    """How many of a query's `count` ids a split has, and what the splits write for `out` and `saved`.

    Queries that would leave half of the GPU idle split their ids, which changes their last bits.
    """
    (queries, heads, _), tiles = out.shape, -(-count // tiling.columns)
    most_splits = max(device.sm_count * tiling.residents // (queries * -(-heads // tiling.rows)), 1)
    most_splits = 1 if deterministic else most_splits
    split_tiles = max(-(-tiles // most_splits), _SPLIT_IDS // tiling.columns)
    split_tiles = min(split_tiles, _MOST_SPLIT_IDS // tiling.columns)
    splits, split_saved = out, saved
    if (rows := queries * -(-tiles // split_tiles)) > queries:
        splits = out.new_empty(rows, heads, VALUE_DIM)
        split_saved = out.new_empty(rows, heads, 2 if saved is None else SAVED_WORDS, dtype=torch.float32)
    return split_tiles * tiling.columns, splits, split_saved


def _bounds(dout: Tensor, dlse: Tensor | None, q: Tensor, kv: Tensor, ids: Tensor, scale: float) -> Tensor:
    """For each row, what it adds at most to any one feature of `dkv`, summed over all its keys.

    Its weights sum to at most 1, and the gradient of a weight, like their mean, is at most `|dout| |value|`.
    """
    gradients, queries = (torch.linalg.vector_norm(x.detach(), dim=2, dtype=torch.float32) for x in (dout, q))
    bounds = gradients * (1 + 2 * scale * reach(kv.detach(), ids)[:, None] * queries)
    if dlse is not None:
        bounds.addcmul_(dlse.detach().abs(), queries, value=scale)
    return bounds.masked_fill_(
        ((ids < 0) | (ids >= len(kv))).all(1, keepdim=True), 0
    )  # a row without keys may hold anything


def backward(device: Device, tensors: Tensors, options: SparseOptions) -> None:
    dout, dlse, q, kv, ids, sink, out, saved = pick(tensors, "dout dlse q kv ids sink out saved")
    (dq, dkv, dsink), scale, deterministic = (
        pick(tensors, "dq dkv dsink"),
        options.scale,
        options.deterministic,
    )
    if not q.numel() * kv.numel() * ids.numel():
        for gradient in (dq, dkv, dsink):
            if gradient is not None:
                gradient.detach().zero_()
        return
    spec = make_spec(q.dtype, q.shape[-1], True, deterministic, arch=device.arch)
    sign, (q, scale), ids = sign_of(scale), with_positive_scale(q, scale), plain_ids(ids, len(kv))
    sink, dlse = plain_floats(sink), plain_floats(dlse)
    deltas = saved.new_empty(*q.shape[:2], 2)
    pulls = None if dsink is None else saved.new_empty(q.shape[:2])

    lift_log2 = min(max(-math.frexp(scale)[1], 0), MOST_LIFT)
    lift = 2.0**lift_log2
    gains = lengths = None
    if q.dtype == torch.float16:
        gains = saved.new_empty(len(q) * (1 + q.shape[1]))
        lengths = torch.linalg.vector_norm(kv.detach(), dim=1, dtype=torch.float32)
    bounds = _bounds(dout, dlse, q, kv, ids, scale) * lift if deterministic else None
    sums = KeySumsBuffer.like(kv, kv.shape[1], bounds)
    load(spec, device)(
        *(q, readable(kv).unsqueeze(1), readable(dout), readable(out), dq),
        (scale * math.log2(math.e), scale, float(lift_log2)),
        selection(device, ids, len(kv), q.shape[1], rows=spec.tiling(q.shape[1]).rows),
        (*map(address_of, (saved, deltas, dlse, sink, pulls, gains, lengths)), *sums.addresses),
    )
    sums.round(dkv, 1 / lift, spec.family, spec.vector_adds)
    if sign < 1:
        dq.mul_(sign)
    if pulls is not None:
        dsink.copy_(pulls.sum(0))
