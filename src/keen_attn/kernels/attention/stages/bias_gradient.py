"""The last kernel of a backward in which a dense bias learns: it reorders and rounds the `BiasSums`."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Float64, Int32, Int64

from keen_attn.kernels.attention.scoring.bias_sums import BiasSums
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import ELEMENT_TYPES
from keen_attn.kernels.specs.scoring import BIAS_KEYS

_THREADS = 256
_QUERIES, _KEYS = 32, 256  # of a block. A thread has two queries of one patch
_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def _tiles(sums: BiasSums) -> tuple[Int32, Int32]:
    return ptx.ceil_divide(sums.table.sizes[-2], _QUERIES), ptx.ceil_divide(sums.table.sizes[-1], _KEYS)


def finish(sums: BiasSums, stream: Any) -> None:
    blocks = Int32(1)
    for count in (*sums.table.sizes[:-2], *_tiles(sums)):
        blocks *= count
    _finish(sums).launch(grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream)


@cute.kernel
def _finish(sums: BiasSums) -> None:
    _finish_block(sums)


def _finish_block(sums: BiasSums) -> None:
    table, (down, across), size = sums.table, _tiles(sums), _SIZES[sums.dtype]
    assert table.sums is not None and table.gradient is not None
    queries, keys = table.sizes[-2:]
    band = ptx.divide(ptx.block(), across)
    plane, thread = ptx.divide(band, down), ptx.thread()
    query = (band - plane * down) * _QUERIES + (thread >> 6) * 8 + (thread & 3) * 2
    key = (ptx.block() - band * across) * _KEYS + (thread >> 2 & 15) * BIAS_KEYS
    start = table.sums.address + (ptx.wide(plane, table.sums.strides[-3]) if sums.axes else 0)
    patch = sums.patch(start, query, key) + sums.offset(thread & 3, 0)
    reached = ptx.load("global", sums.mark(start, query, key)) != 0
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
