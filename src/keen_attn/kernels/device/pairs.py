"""Two fp32 values on which Blackwell does arithmetic with one instruction.

A weighting takes a `Pair` of neighbouring scores wherever it takes one score.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32

from keen_attn.kernels.device import ptx


@dataclass(frozen=True)
class Pair:
    """In an expression it stands on the left. The assembler fuses a product with the sum that follows."""

    low: Float32
    high: Float32

    def __add__(self, other: Any) -> "Pair":
        return _packed("add", self, other)

    def __sub__(self, other: Any) -> "Pair":
        return _packed("sub", self, other)

    def __rsub__(self, other: float) -> "Pair":
        return _packed("sub", other, self)

    def __mul__(self, other: Any) -> "Pair":
        return _packed("mul", self, other)

    def __neg__(self) -> "Pair":
        return Pair(-self.low, -self.high)


def _halves(x: Any) -> tuple[Float32, Float32]:
    return (x.low, x.high) if isinstance(x, Pair) else (Float32(x), Float32(x))


def _packed(operation: str, *inputs: Any) -> Pair:
    names = ", ".join("abc"[: len(inputs)])
    joins = "".join(f"mov.b64 {'abc'[i]}, {ptx.registers(2 + 2 * i, 2)}; " for i in range(len(inputs)))
    code = f"{{ .reg .b64 {names}, d; {joins}{operation}.f32x2 d, {names}; mov.b64 {{ %0, %1 }}, d; }}"
    return Pair(*ptx.asm(code, *(half for x in inputs for half in _halves(x)), returns=[Float32] * 2))


def add(a: Any, b: Any) -> Any:
    return b + a if isinstance(b, Pair) else a + b


def fma(a: Any, b: Any, c: Any) -> Any:
    return _packed("fma.rn", a, b, c) if isinstance(a, Pair) else ptx.real("fma.rn", a, b, c)


def special(function: str, x: Any) -> Any:
    """Such as "tanh.approx", which has no packed form."""
    return (
        Pair(*(ptx.real(function, y) for y in _halves(x))) if isinstance(x, Pair) else ptx.real(function, x)
    )


def total(x: Any) -> Float32:
    return x.low + x.high if isinstance(x, Pair) else x
