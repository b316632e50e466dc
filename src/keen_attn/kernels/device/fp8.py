"""Widening e4m3 to fp16 or bf16, which both hold all its values."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Int32

from keen_attn.kernels.device import ptx

_CONVERT = "{ .reg .b16 a, b; mov.b32 { a, b }, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
# Shifted down by a bit, an e4m3 value reads as an fp16 that is 256 times smaller, subnormal or not. The
# exponent's top bit is then free. The carry out of seven ones sets it, so that NaN stays NaN.
_SHIFT = (
    "{ .reg .b32 size, carry, high, low, times; and.b32 size, %2, 0x7F7F7F7F;"
    " add.u32 carry, size, 0x01010101; lop3.b32 high, size, carry, 0x80808080, 0xF8;"
    " shr.u32 high, high, 1; lop3.b32 high, high, %2, 0x80808080, 0xD8;"
    " shl.b32 low, %2, 7; and.b32 low, low, 0x80808080; mov.b32 times, 0x5C005C00;"
    " prmt.b32 size, low, high, 0x5140; prmt.b32 carry, low, high, 0x7362;"
    " mul.rn.f16x2 %0, size, times; mul.rn.f16x2 %1, carry, times; }"
)


def widen(word: Int32, converts: bool = False) -> Sequence[Int32]:
    """Its first pair of values, and its second. A GPU that `converts` has an instruction for that."""
    return ptx.asm(_CONVERT if converts else _SHIFT, word, returns=[Int32] * 2)


def widen_to(dtype: Any, word: Int32, converts: bool) -> Sequence[Int32]:
    """As `widen`, to either 16-bit type."""
    pairs = widen(word, converts)
    if dtype is not cutlass.BFloat16:
        return pairs
    # The upper half of an fp32 holds a code exactly, and NaN too.
    values = ([x.bitcast(Int32) for x in ptx.unpack(cutlass.Float16, pair)] for pair in pairs)
    return [ptx.asm("prmt.b32 %0, %1, %2, 0x7632;", *both, returns=[Int32]) for both in values]
