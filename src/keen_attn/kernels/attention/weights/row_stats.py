"""The numbers that softmax keeps for each query, and the arithmetic that all its sweeps do with them."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64

from keen_attn.kernels.device import pairs, ptx
from keen_attn.kernels.specs.attention import ROW_STATS_BYTES

NO_MAX = -3.4028234663852886e38  # of a row that has seen no key; finite, so that -inf less it is not NaN


@dataclass(frozen=True)
class RowStats:
    """fp32 `[heads, rows, 2]`: two numbers for each query."""

    address: Int64
    rows: Int32

    def at(self, head: Int32, row: Int32) -> Int64:
        return self.address + (ptx.wide(head, self.rows) + row) * ROW_STATS_BYTES


def row_stat_place(column: Int32) -> Int32:
    """A tile's first statistics precede its second ones, ordered so that one load gives a consumer four."""
    return (column & -15) | (column & 6) << 1 | (column & 8) >> 2


def row_stat_of(i: int) -> int:
    """Which of the four statistics that one load gives belongs to score `i`."""
    return i // 4 % 2 * 2 + i % 2


def exp2(x: Float32) -> Float32:
    return pairs.special("ex2.approx.ftz", x)


def gained(x: Float32, gain: Float32 | None) -> Float32:
    return x if gain is None else x * gain


def ungained(x: Float32, gain: Float32 | None) -> Float32:
    """The exact inverse, since a gain is a power of two."""
    return x if gain is None else x * (0x7F000000 - gain.bitcast(Int32)).bitcast(Float32)


def centred(weight_gradient: Any, gain: Float32 | None, delta: Float32) -> Any:
    return weight_gradient - delta if gain is None else pairs.fma(weight_gradient, gain, -delta)
