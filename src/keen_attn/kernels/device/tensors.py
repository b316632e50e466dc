"""Tensors in global memory: what compiled functions accept, and how kernels address them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_tensor

from keen_attn.kernels.device import ptx

ELEMENT_TYPES = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
}


def fake_tensor(dtype: Any, rank: int = 3) -> cute.Tensor:
    """What a compiled function accepts: any shape, a unit last stride, and an aligned start."""
    shape = tuple(cute.sym_int() for _ in range(rank))
    return make_fake_tensor(dtype, shape, (*(cute.sym_int64() for _ in range(rank - 1)), 1), assumed_align=16)


def integers(count: int) -> tuple[Int64, ...]:
    """Stand-ins for the numbers that a compiled function takes."""
    return tuple(Int64(0) for _ in range(count))


@dataclass(frozen=True)
class GlobalTensor:
    """A 16-bit `[rows, heads, width]` tensor. Its width is a multiple of 8, and its rows are aligned."""

    address: Int64
    row_bytes: Int64
    head_bytes: Int64
    width: Int32
    skew: Int64 | None  # see `Problem.padded`
    dtype: Constexpr[Any]

    @staticmethod
    def of(tensor: cute.Tensor) -> "GlobalTensor":
        *skew, row_bytes, head_bytes = (Int64(stride) * 2 for stride in tensor.stride[:-1])
        address, width = Int64(tensor.iterator.toint()), Int32(tensor.shape[-1])
        return GlobalTensor(
            address, row_bytes, head_bytes, width, skew[0] if skew else None, tensor.element_type
        )

    def from_feature(self, first: Any) -> "GlobalTensor":
        return dataclasses.replace(self, address=self.address + first * 2, width=self.width - first)

    def at(self, row: Int32, head: Int32, feature: Any, sequence: Int32 | None = None) -> Int64:
        address = self.address + ptx.wide(row, self.row_bytes) + ptx.wide(head, self.head_bytes) + feature * 2
        return address if self.skew is None else address + ptx.wide(sequence, self.skew)

    def load(
        self, row: Int32, head: Int32, feature: Int32, when: Boolean, sequence: Int32 | None = None
    ) -> list[Float32]:
        """Eight features, or zeros."""
        return self.unpack(self.load_words(row, head, feature, when, sequence))

    def load_words(
        self, row: Int32, head: Int32, feature: Int32, when: Boolean, sequence: Int32 | None = None
    ) -> list[Int32]:
        code, address = "ld.global.v4.b32 { %0, %1, %2, %3 }, [%4];", self.at(row, head, feature, sequence)
        return ptx.asm(code, address, returns=[Int32] * 4, when=when & (feature < self.width))

    def unpack(self, words: list[Int32]) -> list[Float32]:
        return [value for word in words for value in ptx.unpack(self.dtype, word)]

    def store(
        self,
        row: Int32,
        head: Int32,
        feature: Int32,
        values: list[Float32],
        when: Boolean,
        sequence: Int32 | None = None,
    ) -> None:
        words = [ptx.pack(self.dtype, *values[i : i + 2]) for i in range(0, 8, 2)]
        ptx.store("global", self.at(row, head, feature, sequence), *words, when=when & (feature < self.width))
