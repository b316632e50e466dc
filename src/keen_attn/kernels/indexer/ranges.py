"""The causal range of keys of each packed query. Among bad offsets it is empty, which gives ids of -1."""

from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from keen_attn.kernels.attention.schedule.problem import Damage, Ints, Problem
from keen_attn.kernels.attention.stages.audit import THREADS, Audit
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import integers


@cute.jit
def _range(offsets: Ints, batch: Int32, damage: Damage, position: Int32) -> tuple[Int32, Int32]:
    """Its document has the last offset at or before the position, which skips empty ones."""
    damaged_row, low, high = damage.rows(offsets, Int32(0), batch)[0], Int32(0), batch
    while low < high:
        middle = high - ((high - low) >> 1)
        before = ptx.select(damage.covers(middle), damaged_row, offsets.at(middle)) <= position
        low, high = ptx.select(before, middle, low), ptx.select(before, high, middle - 1)
    start = ptx.select(damage.covers(low), damaged_row, offsets.at(low))
    return start, ptx.select(damage.covers(low) | (low == batch), start, ptx.most(position + 1, start))


@cute.kernel
def _find(audit: Audit, starts: Int64, ends: Int64, count: Int32, offset: Int32) -> None:
    faulty, damage = audit.survey()
    if faulty & (ptx.block() == 0):
        audit.mark(damage)
    for tile in cutlass.range(ptx.block(), _tiles(count), cute.arch.grid_dim()[0], unroll=1):
        first = tile * THREADS
        if ptx.thread() < count - first:
            query = first + ptx.thread()
            start, end = _range(audit.problem.cu_q, audit.problem.batch, damage, offset + query)
            ptx.store("global", starts + ptx.wide(query, 4), start)
            ptx.store("global", ends + ptx.wide(query, 4), end)


def _tiles(count: Int32) -> Int32:
    return ptx.divide(count - 1, THREADS) + 1


@cute.jit
def _run(starts: cute.Tensor, ends: cute.Tensor, numbers: tuple, stream: Any) -> None:
    """A shard holds only some of the queries, so no offset can be said to pass the end."""
    address, step, batch, offset, sm_count, mailbox = numbers
    offsets, rows, one, count = Ints(address, step), Int32(2**31 - 1), Int32(1), Int32(starts.shape[0])
    problem = Problem(Int32(batch), rows, rows, one, one, one, one, offsets, offsets, None, False, False)
    results = Int64(starts.iterator.toint()), Int64(ends.iterator.toint())
    _find(Audit(problem, None, (), mailbox, False), *results, count, Int32(offset)).launch(
        grid=[ptx.least(_tiles(count), sm_count), 1, 1], block=[THREADS, 1, 1], smem=128, stream=stream
    )


def build() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    results = (make_fake_tensor(Int32, (cute.sym_int(),), (1,), assumed_align=4) for _ in range(2))
    return _run, (*results, integers(6), make_fake_stream(use_tvm_ffi_env_stream=True))
