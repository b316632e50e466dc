"""Running a validated call of `attention_paged` on a backend. The operators at the end do that."""

from typing import NamedTuple

import torch
from torch import Tensor

from keen_attn.eager import paged as eager
from keen_attn.kernels.launch import paged as kernels
from keen_attn.kernels.launch.arguments import Launch
from keen_attn.ops.backends import choose
from keen_attn.ops.metadata import check_requests, checks_requested
from keen_attn.ops.registrar import Operator
from keen_attn.options import PagedOptions, Scoring, Tables, Tensors, pick


class Operands(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    cu_seqlens_q: Tensor
    seqlens_k: Tensor
    block_table: Tensor | None
    k_scales: Tensor | None
    v_scales: Tensor | None
    sink: Tensor | None


def _run(tensors: Tensors, _: Operands, __: Tables, options: PagedOptions, scoring: Scoring) -> Launch | None:
    q, k_cache, v_cache = pick(tensors, "q k_cache v_cache")
    if scoring.expression or "sink" in tensors or "lse" in tensors:
        options = options._replace(scoring=scoring)
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    facts = q.dtype, k_cache.dtype, q.shape[2], v_cache.shape[3], scoring.expression
    device = choose(options.backend, q, kernels.unsupported, *facts)
    if device is None or checks_requested(q):
        cu_q, seqlens_k, block_table = pick(tensors, "cu_seqlens_q seqlens_k block_table")
        check_requests(cu_q, seqlens_k, block_table, options.left, len(q), k_cache)
    if device is not None:
        return kernels.prepare(device, tensors, options)
    eager.forward(tensors, options)
    return None


def _out(operands: Operands, tables: Tables, options: PagedOptions, scoring: Scoring) -> Tensor:
    rows, heads, _ = operands.q.shape
    return operands.q.new_empty(rows, heads, operands.v_cache.shape[3])


def _out_and_lse(
    operands: Operands, tables: Tables, options: PagedOptions, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    out = _out(operands, tables, options, scoring)
    return out, out.new_empty(out.shape[:2], dtype=torch.float32)


attention = Operator("softmax_paged_v1", _run, _out, out=None)
attention_with_lse = Operator("softmax_paged_lse_v1", _run, _out_and_lse, out=None, lse=None)
