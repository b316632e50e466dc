"""Swizzled tiles in shared memory: how TMA fills them, and how the tensor cores multiply them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.experimental.cuda import (
    TensorMap,
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

from keen_attn.kernels.device import ptx


def panel_width(width: int) -> int:
    """A swizzle spans at most 128 bytes, so a wider tile is stored as panels of 64 features."""
    return min(width, 64)


def stored_width(width: int) -> int:
    """Whole panels. Products stop at the true width, which is a multiple of 16."""
    return width + -width % panel_width(width)


@dataclass(frozen=True)
class Tile:
    """`rows` by `width` 16-bit words in shared memory. A word holds two values of an 8-bit `dtype`."""

    address: Int32
    rows: int
    width: int
    dtype: Any
    panel_bytes: int

    @staticmethod
    def at(address: Int32, rows: int, width: int, dtype: Any) -> "Tile":
        return Tile(address, rows, width, dtype, rows * panel_width(width) * 2)

    @property
    def pitch(self) -> int:
        return panel_width(self.width) * 2

    def take_rows(self, first: Any, count: int) -> "Tile":
        """`first` is a multiple of 8, the period of the swizzle."""
        return dataclasses.replace(self, address=self.address + first * self.pitch, rows=count)

    def take_panel(self, index: Any) -> "Tile":
        return dataclasses.replace(
            self, address=self.address + index * self.panel_bytes, width=self.pitch // 2
        )

    def take_features(self, first: int, count: int) -> "Tile":
        """`first` is a multiple of 64."""
        return dataclasses.replace(self, address=self.address + first // 64 * self.panel_bytes, width=count)

    def matrix_address(self, step: int, thread: Int32 | None = None) -> Int32:
        """This lane's address for ldmatrix or stmatrix, of features `[16 step, 16 step + 16)` of 64 rows."""
        thread = ptx.thread() if thread is None else thread
        offset = (((thread >> 5) & 3) * 16 + (thread & 15)) * self.pitch + (thread & 16)
        offset ^= (offset >> 3) & (self.pitch - 16)
        panel, inside = divmod(step * 32, self.pitch)
        return self.address + (offset ^ inside) + panel * self.panel_bytes

    def load_step(self, step: int, thread: Int32 | None = None) -> list[Int32]:
        """Those features, as four words of a left operand."""
        return ptx.load_matrices(self.matrix_address(step, thread))

    def view(self, transposed: bool) -> cute.Tensor:
        size = self.dtype.width // 8
        panel = self.pitch // size
        swizzle = cute.make_swizzle(3 if self.pitch == 128 else 2, 4, 3)
        pointer = cute.make_ptr(self.dtype, self.address, AddressSpace.smem, assumed_align=128)
        shape = (8, self.rows // 8), (panel, stored_width(self.width) * 2 // self.pitch)
        stride = (panel, 8 * panel), (1, self.panel_bytes // size)
        order = slice(None, None, -1 if transposed else 1)
        layout = cute.make_layout(shape[order], stride=stride[order])
        return cute.make_tensor(cute.recast_ptr(pointer, swizzle), layout)


@dataclass(frozen=True)
class Source:
    """The strides of a `[..., rows, heads, width]` input, which go with its tensor map.

    A box must end where its sequence or page does, since what follows may be NaN. So the map describes no
    tensor, but one box, `[width, box rows]`, and two more dimensions whose coordinates spell out any 64-bit
    offset. To load only `valid` rows, start that many before the box's end and move the offset back by as
    much: TMA fills the rest with zeros, like the features past the true head size.
    """

    page_bytes: Int64
    row_bytes: Int64
    head_bytes: Int64
    box_rows: Constexpr[int]

    @staticmethod
    def of(tensor: cute.Tensor, box_rows: int, width: int) -> tuple[TensorMap, "Source"]:
        *page, row, head, _ = (Int64(stride) * 2 for stride in tensor.stride)
        tensor_map = create_tensor_map_tiled(
            tensor.iterator.toint(),
            tensor.element_type,
            global_dims=[Int64(tensor.shape[-1]), box_rows, 2**30, 2**30],
            global_strides=[row // 16, 1, 2**30],
            box_dims=[panel_width(width), box_rows, 1, 1],
            swizzle=TensorMapSwizzle.s128b if width >= 64 else TensorMapSwizzle.s64b,
            l2_promotion=TensorMapL2Promotion.l2_128b,
        )
        return tensor_map, Source(page[0] if page else Int64(0), row, head, box_rows)

    def _coordinates(self, row: Int32, valid: Int32, head: Int32, page: Any = 0) -> tuple[Int32, ...]:
        skipped = self.box_rows - ptx.clamp(valid, 0, self.box_rows)
        offset = ptx.wide(row - skipped, self.row_bytes) + ptx.wide(head, self.head_bytes)
        offset += ptx.wide(page, self.page_bytes)
        return skipped, *(Int32(offset >> shift) & (2**30 - 1) for shift in (4, 34))

    def load(self, tensor_map: TensorMap, tile: Tile, barrier: Int32, *box: Int32, feature: int = 0) -> None:
        """For one thread. `box` is the first row, how many rows at most are read, the head, and any page."""
        coordinates = self._coordinates(*box)
        for panel in range(stored_width(tile.width) * 2 // tile.pitch):
            ptx.asm(
                "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, { %2, %3, %4, %5 }], [%6];",
                *(
                    tile.take_panel(panel).address,
                    tensor_map.get_ptr(),
                    Int32(feature + panel * 64),
                    *coordinates,
                    barrier,
                ),
            )

    def prefetch(self, tensor_map: TensorMap, width: int, *box: Int32) -> None:
        """Bring a box into L2."""
        coordinates = self._coordinates(*box)
        for feature in range(0, width, 64):
            code = "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, { %1, %2, %3, %4 }];"
            ptx.asm(code, tensor_map.get_ptr(), Int32(feature), *coordinates)


def accumulator(width: int) -> cute.Tensor:
    """64 by `width` fp32 values, in the order of `device/fragments.py`."""
    return cute.make_rmem_tensor(((2, 2, width // 8), 1, 1), Float32)


def take_columns(acc: cute.Tensor, first: int, width: int) -> cute.Tensor:
    """A view of an accumulator, from a multiple of 8."""
    return cute.make_tensor(acc.iterator + first // 2, ((2, 2, width // 8), 1, 1))


def operand(width: int, dtype: Any) -> cute.Tensor:
    """64 by `width` 16-bit values in registers, in the same order as an accumulator."""
    return cute.make_rmem_tensor(((2, 2, 2), 1, width // 16), dtype)


def take_operand(registers: cute.Tensor, first: int, count: int) -> cute.Tensor:
    """Those features of an operand."""
    return cute.make_tensor(registers.iterator + first // 2, cute.make_layout(((2, 2, 2), 1, count // 16)))


def set_operand(registers: cute.Tensor, words: list[Int32]) -> cute.Tensor:
    """Each word holds two elements. Returns the registers."""
    view = cute.recast_tensor(registers, Int32)
    for i, word in enumerate(words):
        view[i] = word
    return registers


def operand_of(words: list[Int32], dtype: Any) -> cute.Tensor:
    return set_operand(operand(4 * len(words), dtype), words)


def load_operand(registers: cute.Tensor, tile: Tile) -> None:
    words = cute.recast_tensor(registers, Int32)
    for step in range(cute.size(words) // 4):
        for i, word in enumerate(tile.load_step(step)):
            words[4 * step + i] = word


def store_operand(tile: Tile, registers: cute.Tensor, thread: Int32 | None = None) -> None:
    words = cute.recast_tensor(registers, Int32)
    for step in range(cute.size(words) // 4):
        code = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], { %1, %2, %3, %4 };"
        ptx.asm(code, tile.matrix_address(step, thread), *(words[4 * step + i] for i in range(4)))


def _steps(
    x: Tile | cute.Tensor, b: Tile, n: int, transposed: tuple[bool, bool]
) -> list[tuple[Any, Any, Any]]:
    """For each 32 bytes of the summed dimension: the instruction and its operands. A short `b` repeats."""
    majors = [OperandMajorMode.MN if flag else OperandMajorMode.K for flag in transposed]
    source = warpgroup.OperandSource.SMEM if isinstance(x, Tile) else warpgroup.OperandSource.RMEM

    def instruction(n: int) -> Any:
        if b.dtype.width == 8:
            return warpgroup.MmaF8Op(b.dtype, b.dtype, Float32, (64, n, 32), source, *majors)
        return warpgroup.MmaF16BF16Op(b.dtype, Float32, (64, n, 16), source, *majors)

    # A layout divides only into whole panels, and a narrower product has the same descriptors.
    mma = cute.make_tiled_mma(instruction(stored_width(n) if transposed[1] else n)).get_slice(0)
    left = mma.make_fragment_A(mma.partition_A(x.view(transposed[0]))) if isinstance(x, Tile) else x
    right = mma.make_fragment_B(mma.partition_B(b.view(transposed[1])))
    count, period = (cute.size(side, mode=[2]) for side in (left, right))
    return [(instruction(n), left[None, None, k], right[None, None, k % period]) for k in range(count)]


def _issue(acc: cute.Tensor, steps: list[tuple[Any, Any, Any]], accumulate: Boolean | bool) -> None:
    warpgroup.fence()
    for op, left, right in steps:
        atom = cute.make_mma_atom(op)
        atom.set(warpgroup.Field.ACCUMULATE, accumulate)
        cute.gemm(atom, acc, left, right, acc)
        accumulate = True
    warpgroup.commit_group()


def multiply(
    acc: cute.Tensor,
    pairs: list[tuple[Tile | cute.Tensor, Tile]],
    transposed: tuple[bool, bool],
    accumulate: Boolean | bool,
) -> None:
    """Start a sum of products, as one group. Untransposed, both sides are summed over their features.

    The right side says how far each sum goes.
    """
    n = cute.size(acc) * 2
    steps = (_steps(a, b, n, transposed)[: (b.rows if transposed[1] else b.width) // 16] for a, b in pairs)
    _issue(acc, [step for product in steps for step in product], accumulate)


def dot_rows(acc: cute.Tensor, a: Tile, held: cute.Tensor | None, b: Tile) -> None:
    """Start `acc = a @ b.T`, as one group. `held` has the leading features of `a` in registers."""
    steps = [] if held is None else _steps(held, b, b.rows, (False, False))
    _issue(acc, steps + _steps(a, b, b.rows, (False, False))[len(steps) : a.width // 16], False)


def add_product(acc: cute.Tensor, a: cute.Tensor, b: Tile, accumulate: Boolean | bool) -> None:
    """Start `acc += a @ b`, or `acc = a @ b`, as one group."""
    _issue(acc, _steps(a, b, b.width, (False, True)), accumulate)


def dot_columns(acc: cute.Tensor, a: Tile, b: Tile, ones: Int32 | None = None) -> None:
    """Start `acc = a.T @ b`, as one group. `b` is at most a panel, and any `ones` add eight columns to it.

    No layout puts the same `ones` beside every 16 rows of `b`, so the descriptors are spelt out.
    """

    def descriptor(name: str, tile: Tile, word: str, step: int, next_panel_step: int) -> str:
        swizzle = 1 if tile.pitch == 128 else 2
        low = step * tile.pitch * (1 + (next_panel_step << 16))
        return f"add.s32 low, {word}, {low}; mov.b64 {name}, {{ low, {tile.pitch // 2 | swizzle << 30} }};"

    count, kind = cute.size(acc), "bf16" if b.dtype is cutlass.BFloat16 else "f16"
    product = f"wgmma.mma_async.sync.aligned.m64n{count * 2}k16.f32.{kind}.{kind} {ptx.registers(0, count)}"
    code = "".join(
        descriptor("a", a, f"%{count}", step, 0)
        + descriptor("b", b, f"%{count + 1}", step, 0 if ones is None else -1)
        + f"{product}, a, b, {int(step > 0)}, 1, 1, 1, 1;"
        for step in range(a.rows // 16)
    )
    words = (
        (a.address >> 4) & 0x3FFF,
        (b.address >> 4) & 0x3FFF | (0 if ones is None else (ones - b.address) << 12),
    )
    warpgroup.fence()
    sums = ptx.asm(f"{{ .reg .b32 low; .reg .b64 a, b; {code} }}", *words, returns=[Float32] * count)
    warpgroup.commit_group()
    for i, value in enumerate(sums):
        acc[i] = value
