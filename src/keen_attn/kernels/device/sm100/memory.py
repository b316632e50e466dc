"""Tensor memory, 128 lanes by 512 columns of words, and the products that read and write it.

A warp reaches the quarter of the lanes that its place in the warpgroup names, as two *bands* of 16. It moves
a band in the order of `device/fragments.py`, so masks and weightings see what they see on other GPUs.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90.tiles import Tile
from keen_attn.kernels.specs.sm100 import TENSOR_COLUMNS

BAND = 16 << 16  # an address has its lane in the upper half

# A whole warp reaches each product and commit, and always the same lane issues it.
_ELECT = ".reg .pred one; elect.sync _|one, 0xffffffff;"


def allocate(slot: Int32, columns: int = TENSOR_COLUMNS) -> None:
    """For one warp: take a power of two of columns, and leave their address in shared memory."""
    ptx.asm(f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], {columns};", slot)
    ptx.asm("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")


def free(address: Int32, columns: int = TENSOR_COLUMNS) -> None:
    ptx.asm(f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, {columns};", address)


def before_barrier() -> None:
    """A barrier alone does not order operations on tensor memory. Both of its sides need a fence."""
    ptx.asm("tcgen05.fence::before_thread_sync;")


def after_barrier() -> None:
    ptx.asm("tcgen05.fence::after_thread_sync;")


def sync_block() -> None:
    before_barrier()
    cute.arch.sync_threads()
    after_barrier()


def _transfer(direction: str, bits: int, words: int) -> str:
    """Each thread has `words`, and each repeat moves `bits` of every lane."""
    repeats = words * 64 // bits
    assert repeats & (repeats - 1) == 0 and words <= 128, "no instruction has this width"
    return f"tcgen05.{direction}.sync.aligned.16x{bits}b.x{repeats}.b32"


def load(addresses: list[Int32], columns: int) -> list[cute.Tensor]:
    """A band of fp32 values from each address."""
    count = columns // 2
    code = f"{_transfer('ld', 256, count)} {ptx.registers(0, count)}, [%{count}];"
    loaded = [ptx.asm(code, address, returns=[Float32] * count) for address in addresses]
    ptx.asm("tcgen05.wait::ld.sync.aligned;")
    accs = [cute.make_rmem_tensor(count, Float32) for _ in addresses]
    for acc, values in zip(accs, loaded, strict=True):
        for i, value in enumerate(values):
            acc[i] = value
    return accs


def store(address: Int32, acc: cute.Tensor) -> None:
    count = cute.size(acc)
    words = (acc[i].bitcast(Int32) for i in range(count))
    ptx.asm(f"{_transfer('st', 256, count)} [%0], {ptx.registers(1, count)};", address, *words)


def store_operand(address: Int32, words: list[Int32]) -> None:
    """A band of a 16-bit left operand, which has two values in each column."""
    ptx.asm(f"{_transfer('st', 128, len(words))} [%0], {ptx.registers(1, len(words))};", address, *words)


def copy_operand(address: Int32, band: Tile) -> None:
    """The same, from 16 rows of shared memory."""
    for first in range(0, band.width // 16, 4):
        words = [word for step in range(first, first + 4) for word in band.load_step(step, ptx.lane())]
        store_operand(address + first * 8, words)


def await_stores() -> None:
    ptx.asm("tcgen05.wait::st.sync.aligned;")


def commit(barrier: Int32, when: Boolean | bool = True) -> None:
    """Arrive there once all the products that this warp has started are done."""
    ptx.asm(
        f"{{ {_ELECT} setp.ne.and.b32 one, %1, 0, one;"
        " @one tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0]; }",
        *(barrier, Int32(when)),
    )


def _descriptor(name: str, word: str, offset: int) -> str:
    """Groups of eight rows lie 1,024 bytes apart, with a swizzle of 128."""
    return f"add.s32 low, {word}, {offset >> 4}; mov.b64 {name}, {{ low, {1024 >> 4 | 1 << 14 | 2 << 29} }};"


def _low_word(tile: Tile) -> Int32:
    assert tile.pitch == 128
    return (tile.address >> 4) & 0x3FFF | tile.panel_bytes >> 4 << 16


def _multiply(acc: Int32, a: Int32, b: Tile, adds: Any, shape: int, steps: list[tuple[str, str]]) -> None:
    """Each step has the code that sets up its operands, and the name of the left one."""
    kinds = 1 << 4 | (1 << 7 | 1 << 10) * (b.dtype is cutlass.BFloat16)
    code = "".join(
        f"{setup} @one tcgen05.mma.cta_group::1.kind::f16 [%0], {left}, b, shape, {'yes' if i else 'go'};"
        for i, (setup, left) in enumerate(steps)
    )
    ptx.asm(
        f"{{ {_ELECT} .reg .pred go, yes; .reg .b32 low, at, shape; .reg .b64 a, b; setp.ne.b32 go, %3, 0;"
        f" setp.eq.b32 yes, 0, 0; mov.b32 shape, {kinds | shape}; {code} }}",
        *(acc, a, _low_word(b), Int32(adds)),
    )


def _shape(rows: int, columns: int) -> int:
    assert rows in (64, 128) and columns % 16 == 0 and columns <= 256
    return rows >> 4 << 24 | columns >> 3 << 17


def dot_rows(acc: Int32, a: Tile, b: Tile, held: int = 0, copy: Int32 | None = None) -> None:
    """Start `acc = a @ b.T`. With 64 rows, that fills one band of each quarter.

    The first `held` features of `a` come from their `copy` in tensor memory, in the lanes of `acc`.
    """

    def describe(name: str, word: str, tile: Tile, feature: int) -> str:
        return _descriptor(name, word, feature // 64 * tile.panel_bytes + feature % 64 * 2)

    shape = _shape(a.rows, b.rows)
    if held:
        steps = [f"add.s32 at, %1, {i // 2};" + describe("b", "%2", b, i) for i in range(0, held, 16)]
        _multiply(acc, copy, b, 0, shape, [(step, "[at]") for step in steps])
    if held < a.width:
        steps = [describe("a", "%1", a, i) + describe("b", "%2", b, i) for i in range(held, a.width, 16)]
        _multiply(acc, _low_word(a), b, held > 0, shape, [(step, "a") for step in steps])


def add_product(acc: Int32, a: Int32, rows: int, b: Tile, adds: Boolean) -> None:
    """Start `acc += a @ b`, or `acc = a @ b`. The left operand is in tensor memory, in the lanes of `acc`."""
    steps = [
        f"add.s32 at, %1, {row // 2};" + _descriptor("b", "%2", row * 128) for row in range(0, b.rows, 16)
    ]
    _multiply(acc, a, b, adds, _shape(rows, b.width) | 1 << 16, [(step, "[at]") for step in steps])
