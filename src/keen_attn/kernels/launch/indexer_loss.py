"""Launching the indexer's loss on validated tensors. It writes every element of its contiguous outputs."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.kernels.launch import sparse
from keen_attn.kernels.launch.arguments import address_of, dtype_name
from keen_attn.kernels.launch.families import family_of
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.sparse import plain_ids, selection, with_positive_scale
from keen_attn.kernels.launch.staging import readable, write_back
from keen_attn.kernels.launch.sums import KeySumsBuffer
from keen_attn.kernels.specs.wide import (
    INDEX_DIM,
    ROWS,
    VALUE_DIM,
    DivergenceSpec,
    HeadSumsSpec,
    IndexGradientsSpec,
)
from keen_attn.options import LossOptions, Tensors, pick
from keen_attn.runtime.devices import Device
from keen_attn.runtime.targets import HOPPER, LIMITS

LOG2_E = math.log2(math.e)
_DIVERGENCE = DivergenceSpec()


def unsupported_indexer(index_dim: int) -> list[str]:
    if 1 <= index_dim <= INDEX_DIM:
        return []
    return [f"the loss's kernels need an index head size from 1 to {INDEX_DIM}, not {index_dim}"]


def unsupported(target: str, dtype: torch.dtype, index_dim: int, head_dim: int) -> list[str]:
    """Every reason why no kernel serves such a call."""
    return sparse.unsupported(target, dtype, head_dim, VALUE_DIM) + unsupported_indexer(index_dim)


@functools.cache
def head_sums_spec(dtype: torch.dtype, width: int, *, arch: str = HOPPER) -> HeadSumsSpec:
    """Of the indexer's scores if `width` is the indexer's, and otherwise of attention's weights."""
    tuning = family_of(arch).sparse
    return HeadSumsSpec(dtype_name(dtype), width, width != INDEX_DIM, tuning.NAME, tuning.head_sums(width))


@functools.cache
def gradients_spec(dtype: torch.dtype, exact: bool, *, arch: str = HOPPER) -> IndexGradientsSpec:
    tuning, vector_adds = family_of(arch).sparse, LIMITS[arch].vector_adds and not exact
    return IndexGradientsSpec(dtype_name(dtype), exact, vector_adds, tuning.NAME, tuning.INDEX_GRADIENTS)


def _widened(x: Tensor) -> Tensor:
    return readable(x if x.shape[-1] == INDEX_DIM else F.pad(x.detach(), (0, INDEX_DIM - x.shape[-1])))


def floats(x: Tensor) -> Tensor:
    return x.detach().float().contiguous()


def share_out(norms: Tensor, scale: float, extra_lse: Tensor) -> None:
    """Make each head's weights sum to its part in the target. Logs keep it at any `extra_lse`."""
    row_maxes, log_totals = norms.unbind(1)
    lead = row_maxes * scale - floats(extra_lse) + log_totals / LOG2_E
    log_totals.sub_(F.logsigmoid(lead).log_softmax(1), alpha=LOG2_E)


def _head_sums(
    device: Device,
    q: Tensor,
    keys: Tensor,
    ids: Tensor,
    out: Tensor,
    scale: float = 0.0,
    extra_lse: Tensor | None = None,
    weights: Tensor | None = None,
) -> None:
    """With `weights`, of the indexer's scores, and otherwise of attention's weights, whose mean sum is 1."""
    heads, norms = q.shape[1], None
    sums = out if heads <= ROWS else out.new_empty(len(ids), -(-heads // ROWS), ids.shape[1])
    kernel = load(head_sums_spec(q.dtype, q.shape[2], arch=device.arch), device)
    arguments = q, keys.unsqueeze(1), scale * LOG2_E, selection(device, ids, len(keys), heads)
    if extra_lse is not None:
        norms = out.new_empty(len(ids), 2, heads)
        kernel(*arguments, (0, 0, norms.data_ptr()))
        share_out(norms, scale, extra_lse)
        norms[:, 1] -= math.log2(heads)
    kernel(*arguments, tuple(map(address_of, (weights, sums, norms))))
    if sums is not out:
        torch.sum(sums, 1, out=out)


def forward(device: Device, tensors: Tensors, options: LossOptions) -> None:
    index_q, index_k, weights, q, kv, ids = pick(tensors, "index_q index_k weights q kv ids")
    (loss, slopes), index_scale, attn_scale = (
        pick(tensors, "losses slopes"),
        options.index_scale,
        options.attn_scale,
    )
    if not ids.numel() * kv.numel():
        loss.detach().zero_()
        if slopes is not None:
            slopes.zero_()
        return
    ids, targets = plain_ids(ids, len(kv)), q.new_empty(ids.shape, dtype=torch.float32)
    scores = torch.empty_like(targets) if slopes is None else slopes
    q, attn_scale = with_positive_scale(q, attn_scale)
    _head_sums(device, q, readable(kv), ids, targets, attn_scale, tensors.get("extra_lse"))
    _head_sums(device, _widened(index_q), _widened(index_k), ids, scores, weights=floats(weights))
    numbers, addresses = selection(device, ids, len(kv), q.shape[1]), (targets.data_ptr(), scores.data_ptr())
    load(_DIVERGENCE, device)(loss, index_scale * LOG2_E, numbers, addresses)


def backward(device: Device, tensors: Tensors, index_scale: float, deterministic: bool) -> None:
    dloss, index_q, index_k, weights, ids, slopes = pick(tensors, "dloss index_q index_k weights ids slopes")
    dindex_q, dindex_k, dweights = pick(tensors, "dq dk dweights")
    if not ids.numel() * index_k.numel():
        for gradient in (dindex_q, dindex_k, dweights):
            gradient.detach().zero_()
        return
    spec = gradients_spec(index_q.dtype, deterministic, arch=device.arch)
    kernel = load(spec, device)
    q, keys, ids = _widened(index_q), _widened(index_k), plain_ids(ids, len(index_k))
    dloss, slopes, weights = floats(dloss), floats(slopes), floats(weights)
    whole = index_q.shape[-1] == INDEX_DIM
    dq, dk = (dindex_q, dindex_k) if whole else (q.new_empty(q.shape), keys.new_empty(keys.shape))
    weight_sums = torch.empty_like(weights)

    bounds = None
    if deterministic:  # a query without keys may hold anything, and has slopes of 0
        lengths = torch.linalg.vector_norm(q.detach(), dim=2, dtype=torch.float32)
        pulls = torch.linalg.vector_norm(slopes, 1, dim=1) * dloss * index_scale
        bounds = (pulls[:, None] * lengths * weights).abs()
    sums = KeySumsBuffer.like(keys, INDEX_DIM, bounds)
    addresses = *sums.addresses, *(x.data_ptr() for x in (dloss, slopes, weights, weight_sums))
    kernel(q, keys.unsqueeze(1), dq, index_scale, selection(device, ids, len(keys), q.shape[1]), addresses)
    sums.round(dk, 1.0, spec.family, spec.vector_adds)
    for gradient, result in ((dindex_q, dq), (dindex_k, dk), (dweights, weight_sums)):
        write_back(gradient, result)
