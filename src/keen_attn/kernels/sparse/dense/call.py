"""The compiled function of dense MLA, in either family: the planner, a sweep, and the merge of its pieces."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.attention.schedule.masks import Window
from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.problem import Ints, Lengths, Offsets, Problem
from keen_attn.kernels.attention.stages.audit import Audit
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import ELEMENT_TYPES, GlobalTensor, fake_tensor, integers
from keen_attn.kernels.sparse import merge
from keen_attn.kernels.sparse.dense.pieces import BlockTable, PiecePlan, Pieces
from keen_attn.kernels.sparse.dense.planner import Planner
from keen_attn.kernels.sparse.passes import Launch, Passes
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.sparse.softmax import Attending, SparseCall
from keen_attn.kernels.specs.dense_mla import MOST_IDS, DenseMlaAddresses, DenseMlaNumbers, DenseMlaSpec


def _audit(n: DenseMlaNumbers, at: DenseMlaAddresses, rows: Int32, heads: Int32) -> Audit:
    """It marks no results, since the merge does."""
    sizes = Int32(n.batch), rows, Int32(n.room), heads, heads, heads, Int32(n.shares)
    lengths = Ints(at.cu_seqlens_q, n.cu_q_step), Lengths(at.seqlens_k, n.seqlens_k_step)
    table = Ints(at.block_table, n.table_step), Int32(n.batch * n.width), Offsets(Int64(0), n.width)
    pages = Pages(*table, Int32(n.pages), Int32(n.page_size_log2), Int32(n.left))
    return Audit(Problem(*sizes, *lengths, None, paged=True, padded=False), pages, (), at.mailbox, False)


def _pieces(n: DenseMlaNumbers, at: DenseMlaAddresses, plan: PiecePlan, heads: Int32, rows: int) -> Pieces:
    """To a launch it looks like one unsplit query for each share."""
    layout = map(Int32, (n.width, n.page_size_log2, n.page_ids, n.key_ids))
    blocks, room = plan.shares * ptx.ceil_divide(heads, rows), Int32(n.room)
    whole = Selection(
        Int64(0), Int64(0), room, Int32(MOST_IDS), plan.shares, heads, Int32(1), room, blocks, rows
    )
    return Pieces(**vars(whole), table=BlockTable(Ints(at.block_table, n.table_step), *layout), plan=plan)


@cute.kernel
def _merge(pieces: Attending, plan: PiecePlan, whole: Attending, chains: Constexpr[bool]) -> None:
    ptx.await_predecessor(chains)
    index, head = merge.own_row(whole)
    first, end, is_bad, _ = ptx.load("global", plan.query_at(index), 4)
    merged = merge.gather(pieces, first, end, head)
    shift, total = (ptx.select(is_bad != 0, math.nan, x, Float32) for x in (merged.shift, merged.total))
    merge.write(dataclasses.replace(merged, shift=shift, total=total), whole, plan.first_query + index, head)


@dataclass(frozen=True)
class _Call:
    passes: Passes

    @cute.jit
    def run(
        self, q: Any, out: Any, parts: Any, factors: tuple, numbers: tuple, addresses: tuple, stream: Any
    ) -> None:
        """`parts` has a row for each piece."""
        n, at, spec = DenseMlaNumbers(*numbers), DenseMlaAddresses(*addresses), self.passes.spec
        plan, heads = (
            PiecePlan(at.plan, Int32(n.first_query), Int32(n.queries), Int32(n.shares)),
            Int32(q.shape[1]),
        )
        audit, window = _audit(n, at, Int32(q.shape[0]), heads), Window(Int32(n.left), Int32(n.right))
        Planner(plan, audit, window, Int32(n.most_steps), n.deterministic != 0, spec).launch(stream)

        selection = _pieces(n, at, plan, heads, spec.tiling.rows)
        keys = GlobalTensor(at.cache, n.id_bytes, Int64(0), Int32(spec.width), None, q.element_type)
        given = self.passes.attending(parts, factors, Int64(0), Int64(0), at.stats)
        self.passes.launch(
            SparseCall(selection, keys, (GlobalTensor.of(q),), given, None, spec, spec.chains), stream
        )

        whole = self.passes.attending(out, factors, at.lse, at.sinks, Int64(0))
        merge.launch(_merge(given, plan, whole, spec.chains), plan.queries * heads, stream, spec.chains)


def build(spec: DenseMlaSpec, launch: Launch) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    tensors = [fake_tensor(ELEMENT_TYPES[spec.dtype]) for _ in range(3)]
    numbers = (integers(len(each._fields)) for each in (DenseMlaNumbers, DenseMlaAddresses))
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return _Call(Passes(spec, launch)).run, (*tensors, (Float32(0), Float32(0)), *numbers, stream)
