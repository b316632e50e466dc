"""The sums in global memory that gathered keys add their gradients to. `launch/sums.py` has the rest."""

import math
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Float64, Int32, Int64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.wide import FamilyName


@dataclass(frozen=True)
class KeySums:
    """`[keys, width]` in fp32, or else in fp64 and counted in whole units, which add up exactly.

    Eight lanes add to a key together, each with four of every 32 features. Their additions lie side by side,
    so that an instruction fills whole sectors.
    """

    address: Int64
    per_unit: Int64  # the address of the fp32 number of units in 1
    width: Constexpr[int]
    exact: Constexpr[bool]
    vector_adds: Constexpr[bool]
    family: Constexpr[FamilyName]

    @property
    def size(self) -> int:
        """Of one sum, in bytes."""
        return 8 if self.exact else 4

    @property
    def lane_bytes(self) -> int:
        """What one lane adds to at once."""
        return 16 if self.vector_adds and not self.exact else self.size

    def in_units(self, factor: Float32 | None) -> Float32 | None:
        """The factor for terms, given any of their own."""
        if not self.exact:
            return factor
        per_unit = ptx.load("global", self.per_unit, 1, Float32)
        return per_unit if factor is None else factor * per_unit

    def row(self, key: Int32) -> Int64:
        return self.address + ptx.wide(key, self.width * self.size)

    @cute.jit
    def add_if(self, condition: Boolean, address: Int64, values: list[Float32]) -> None:
        """One branch for all. A predicate on each addition would become a branch around each."""
        if condition:
            self.add_values(address, values)

    def add_values(self, address: Int64, values: list[Float32]) -> None:
        for i in range(0, len(values), self.lane_bytes // self.size):
            place = address + i * 8 * self.size
            if self.exact:
                widen = Float64 if self.family == "sm90" else _widen_by_bits
                ptx.asm("red.global.add.f64 [%0], %1;", place, widen(ptx.real("cvt.rni.f32", values[i])))
            elif self.vector_adds:
                ptx.asm(f"red.global.add.v4.f32 [%0], {ptx.registers(1, 4)};", place, *values[i : i + 4])
            else:
                ptx.asm("red.global.add.f32 [%0], %1;", place, values[i])


def _widen_by_bits(whole: Float32) -> Float64:
    """RTX cards convert on their few fp64 units, which would take about as long as a step's products."""
    bits, finite = whole.bitcast(Int32), ptx.real("abs", whole) < math.inf
    bias = ptx.select(whole == 0, 0, ptx.select(finite, (1023 - 127) << 20, (2047 - 255) << 20))
    high = ((bits >> 3) & ~0x70000000) + bias
    return ptx.asm("mov.b64 %0, { %1, %2 };", bits << 29, high, returns=[Float64])
