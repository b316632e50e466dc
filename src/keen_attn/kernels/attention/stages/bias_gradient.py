"""The first and last kernels of a backward in which a dense bias learns.

One clears those of the `BiasSums` that the mask's rule may show, and the other reorders and rounds them.
"""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Float64, Int32, Int64

from keen_attn.kernels.attention.schedule.masks import Span, hull
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.scoring.bias_sums import PATCH_BYTES, BiasSums
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import ELEMENT_TYPES
from keen_attn.kernels.specs.attention import MAX_ROWS
from keen_attn.kernels.specs.scoring import BIAS_KEYS, BIAS_QUERIES

_THREADS = 256
_QUERIES, _KEYS = 32, 256  # of a block. A thread has two queries of one patch
_CLEARED = 1024  # queries of one row of patches, for each block
_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def _tiles(sums: BiasSums, queries: int, keys: int) -> tuple[Int32, Int32]:
    return ptx.ceil_divide(sums.table.sizes[-2], queries), ptx.ceil_divide(sums.table.sizes[-1], keys)


def _launch(kernel: Any, sums: BiasSums, queries: int, keys: int, stream: Any) -> None:
    blocks = math.prod((*sums.table.sizes[:-2], *_tiles(sums, queries, keys)))
    kernel.launch(grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream)


def _start(sums: BiasSums, plane: Int32) -> Int64:
    assert sums.table.sums is not None
    return sums.table.sums.address + (ptx.wide(plane, sums.table.sums.strides[-3]) if sums.axes else 0)


def clear(sums: BiasSums, plan: Plan, stream: Any) -> None:
    _launch(_clear(sums, plan), sums, _CLEARED, BIAS_KEYS, stream)


@cute.kernel
def _clear(sums: BiasSums, plan: Plan) -> None:
    (parts, rows), thread = _tiles(sums, _CLEARED, BIAS_KEYS), ptx.thread()
    row = ptx.divide(ptx.block(), parts)
    plane, first = ptx.divide(row, rows), (ptx.block() - row * parts) * _CLEARED
    start, key = _start(sums, plane), (row - plane * rows) * BIAS_KEYS
    low, high = _viewers(plan, _sequences(sums, plane, plan.problem.batch), key)
    low, high = low & -8, ptx.least(high, sums.table.sizes[-2])
    ptx.store("global", sums.span(start, key), low, high, when=(first == 0) & (thread == 0))
    marks = thread < _CLEARED // BIAS_QUERIES
    ptx.store("global", sums.mark(start, first + thread * BIAS_QUERIES, key), 0, when=marks)
    own, end = ptx.most(low, first) + (thread >> 5) * 8, ptx.least(high, first + _CLEARED)
    for query in cutlass.range(own, end, _THREADS // 4, unroll=1):
        ptx.store("global", sums.patch(start, query, key) + ptx.lane() * (PATCH_BYTES // 32), 0, 0, 0, 0)


def _sequences(sums: BiasSums, plane: Int32, batch: Int32) -> Span:
    """Those that add to a plane."""
    if "batch" not in sums.axes:
        return Int32(0), batch
    index = ptx.divide(plane, sums.table.sizes[1])
    return index, ptx.select(index == sums.table.sizes[0] - 1, batch, index + 1)


@cute.jit
def _viewers(plan: Plan, sequences: Span, key: Int32) -> Span:
    """For a warp: queries that cover all that see one of a patch's keys, in any of those sequences."""
    low, high = Int32(MAX_ROWS), Int32(0)
    for index in cutlass.range(sequences[0] + ptx.lane(), sequences[1], 32, unroll=1):
        sequence = plan.problem.sequence(index)
        if key < sequence.len_k:
            own = plan.mask.queries_of(sequence, (key, ptx.least(key + BIAS_KEYS, sequence.len_k)))
            low, high = hull([(low, high), *own])
    return cute.arch.warp_redux_sync(low, "min"), cute.arch.warp_redux_sync(high, "max")


def finish(sums: BiasSums, stream: Any) -> None:
    _launch(_finish(sums), sums, _QUERIES, _KEYS, stream)


@cute.kernel
def _finish(sums: BiasSums) -> None:
    _finish_block(sums)


def _finish_block(sums: BiasSums) -> None:
    table, (down, across), size = sums.table, _tiles(sums, _QUERIES, _KEYS), _SIZES[sums.dtype]
    assert table.gradient is not None
    queries, keys = table.sizes[-2:]
    band = ptx.divide(ptx.block(), across)
    plane, thread = ptx.divide(band, down), ptx.thread()
    query = (band - plane * down) * _QUERIES + (thread >> 6) * 8 + (thread & 3) * 2
    key = (ptx.block() - band * across) * _KEYS + (thread >> 2 & 15) * BIAS_KEYS
    start = _start(sums, plane)
    patch = sums.patch(start, query, key) + sums.offset(thread & 3, 0)
    low, high = ptx.load("global", sums.span(start, key), 2)
    reached = (ptx.load("global", sums.mark(start, query, key)) != 0) & (low <= query) & (query < high)
    lanes = [_load_four(sums, patch + sums.offset(4 * row, 0), reached) for row in range(8)]

    def write(whole: bool) -> None:
        for i in range(2):
            values = [lanes[j % 8][j // 8 * 2 + i] for j in range(BIAS_KEYS)]
            address = table.gradient + ((ptx.wide(plane, queries) + query + i) * keys + key) * size
            room = ptx.select(query + i < queries, keys - key, 0)
            (_write_vectors if whole else _write_elements)(address, room, values, sums.dtype)

    if size == 8:
        return write(False)
    aligned = (Int32(table.gradient) | keys * size) & 15 == 0
    ptx.choose(aligned, lambda: write(True), lambda: write(False))


def _load_four(sums: BiasSums, address: Int64, when: Boolean) -> list[Float32]:
    """Or else zeros."""
    if sums.in_fours:
        code = f"ld.global.v4.f32 {ptx.registers(0, 4)}, [%4];"
        return list(ptx.asm(code, address, returns=[Float32] * 4, when=when))
    code = "ld.global.f32 %0, [%1];"
    return [ptx.asm(code, address + sums.offset(0, i), returns=[Float32], when=when) for i in range(4)]


def _write_vectors(address: Int64, room: Int32, values: list[Any], dtype: str) -> None:
    size = _SIZES[dtype]
    if size == 2:
        values = [ptx.pack(ELEMENT_TYPES[dtype], *values[i : i + 2]) for i in range(0, len(values), 2)]
    for i in range(0, len(values), 4):
        ptx.store("global", address + i * 4, *values[i : i + 4], when=i * 4 // size < room)


def _write_elements(address: Int64, room: Int32, values: list[Float32], dtype: str) -> None:
    size = _SIZES[dtype]
    for i, value in enumerate(values):
        bits = ptx.pack(ELEMENT_TYPES[dtype], value, value) if size == 2 else value
        bits = Float64(value) if size == 8 else bits
        ptx.asm(f"st.global.b{size * 8} [%0], %1;", address + i * size, bits, when=i < room)
