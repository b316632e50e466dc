"""The operations of an expression on single values, and their derivatives.

Both passes must find the same bits, so reals use instructions that the assembler may not fuse. Special
functions are approximate, to about 2 ** -22, unless they are `exact`: a bucket's number, for one, would
otherwise differ from PyTorch's at its edges.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Float64, Int32, Int64

from keen_attn.kernels.device import ptx

_LOG2_E = math.log2(math.e)
_HALVES = {"float16": cutlass.Float16, "bfloat16": cutlass.BFloat16}
_NARROW = {"uint8": "u8", "int8": "s8", "int16": "s16"}
_SUFFIXES = {Int32: "s32", Int64: "s64", Float32: "f32", Float64: "f64"}


def held_as(dtype: str) -> Any:
    """The type of the register that has such a value."""
    wide = {"bool": Boolean, "int64": Int64, "float64": Float64}
    return wide.get(dtype, Float32 if "float" in dtype else Int32)


def _is_real(x: Any) -> bool:
    return isinstance(x, (Float32, Float64))


def _do(instruction: str, first: Any, *others: Any) -> Any:
    kind = type(first)
    operands = ", ".join(f"%{i}" for i in range(len(others) + 2))
    return ptx.asm(f"{instruction}.{_SUFFIXES[kind]} {operands};", first, *map(kind, others), returns=[kind])


def _whole(rounding: str, x: Any) -> Any:
    return _do(f"cvt.{rounding}.{_SUFFIXES[type(x)]}", x) if _is_real(x) else x


def _pick(condition: Boolean, yes: Any, no: Any, like: Any) -> Any:
    return ptx.select(condition, yes, no, type(like))


def load(address: Int64, dtype: str) -> Any:
    kind = held_as(dtype)
    if dtype in _HALVES:
        return ptx.unpack(_HALVES[dtype], ptx.asm("ld.global.nc.u16 %0, [%1];", address, returns=[Int32]))[0]
    if dtype == "bool":
        return load(address, "uint8") != 0
    return ptx.asm(f"ld.global.nc.{_NARROW.get(dtype) or _SUFFIXES[kind]} %0, [%1];", address, returns=[kind])


def halves(word: Int32, dtype: str) -> tuple[Float32, Float32]:
    return ptx.unpack(_HALVES[dtype], word)


def load_pair(address: Int64, dtype: str) -> tuple[Float32, Float32]:
    return halves(load(address, "int32"), dtype)


def cast(x: Any, dtype: str) -> Any:
    kind = held_as(dtype)
    if kind is Boolean:
        return x if isinstance(x, Boolean) else ~(x == 0)
    if isinstance(x, Boolean):
        return ptx.select(x, 1, 0, kind)
    if _is_real(x) and kind in (Int32, Int64):  # it saturates, where the compiler's own would be undefined
        x = ptx.asm(f"cvt.rzi.{_SUFFIXES[kind]}.{_SUFFIXES[type(x)]} %0, %1;", x, returns=[kind])
    x = kind(x)
    if dtype in _HALVES:
        return ptx.unpack(_HALVES[dtype], ptx.pack(_HALVES[dtype], x, x))[0]
    return ptx.asm(f"cvt.s32.{_NARROW[dtype]} %0, %1;", x, returns=[Int32]) if dtype in _NARROW else x


def fma(a: Any, b: Any, c: Any) -> Any:
    return _do("fma.rn", a, b, c)


def _arithmetic(name: str, of_booleans: Any = None) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, Boolean):
            return of_booleans(a, b)
        return _do(f"{name}.rn", a, b) if _is_real(a) else getattr(operator, name)(a, b)

    return apply


def _extreme(name: str, of_booleans: Any) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, Boolean):
            return of_booleans(a, b)
        if isinstance(a, Float64):  # which has no instruction that keeps a NaN
            return _pick((a == a) & (Float64(b) == b), _do(name, a, b), math.nan, a)
        return _do(name + ".NaN" * _is_real(a), a, b)

    return apply


def _comparison(compare: Any) -> Callable[[Any, Any], Boolean]:
    return lambda a, b: compare(*(cast(x, "int32") if isinstance(x, Boolean) else x for x in (a, b)))


def _floor_divide(a: Any, b: Any) -> Any:
    if _is_real(a):
        return _whole("rmi", _do("div.rm", a, b))
    quotient = _do("div", a, b)
    return quotient - _pick((quotient * b != a) & ((a ^ b) < 0), 1, 0, a)


def _fmod(a: Any, b: Any) -> Any:
    """The compiler's own is exact for reals, also where their quotient has more digits than they have."""
    return a % b if _is_real(a) else a - _do("div", a, b) * b


def _remainder(a: Any, b: Any) -> Any:
    if not _is_real(a):
        return a - _floor_divide(a, b) * b
    rest = _fmod(a, b)
    return _pick(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), _do("add.rn", rest, b), rest, a)


def _whole_quotient(a: Any, b: Any, rounding: str) -> Any:
    return _whole("rzi", _do(f"div.{rounding}", a, b)) if _is_real(a) else _do("div", a, b)


def _shift(name: str) -> Callable[[Any, Any], Any]:
    """As in PyTorch, a distance outside the word shifts every bit out."""

    def apply(a: Any, b: Any) -> Any:
        code = f"{name}{type(a).width} %0, %1, %2;"
        return ptx.asm(code, a, ptx.saturate(Int64(b)), returns=[type(a)])

    return apply


def inverse(x: Float32) -> Float32:
    return _do("rcp.approx.ftz", x)


def _sigmoid(x: Float32, factor: float = 1.0) -> Float32:
    return inverse(_do("add.rn", ptx.exp2(_do("mul.rn", x, -factor * _LOG2_E)), 1.0))


def _tail(x: Float32, factor: float) -> Float32:
    """How far the sigmoid of `factor * x` is from the nearer of 0 and 1. It is precise however small."""
    return _sigmoid(_do("abs", x), -factor)


def _tanh(x: Float32) -> Float32:
    """The GPU's own errs by 2 ** -11, which a soft cap would multiply into every logit."""
    square = _do("mul.rn", x, x)
    series = _do("mul.rn", x, fma(square, -1 / 3, 1.0))
    return _pick(square < 2.0**-8, series, _do("copysign", x, fma(_tail(x, 2.0), -2.0, 1.0)), x)


def cap_rate(cap: Float32) -> Float32:
    return _do("mul.rn", inverse(cap), 2 * _LOG2_E)


def cap_terms(x: Float32, rate: Float32) -> tuple[Float32, Float32]:
    """With `t` for the tanh of a score over its cap: `(1 + t) / 2` and `2 (1 - t)`, both precise when small.

    The first saturates, which turns the product of an infinite exponential and 0 into 0.
    """
    quarter = ptx.exp2(fma(x, rate, -2.0))
    below = inverse(_do("add.rn", quarter, 0.25))
    return _do("mul.rn.sat", quarter, below), below


def capped(terms: tuple[Float32, Float32], cap: Float32) -> Float32:
    """Its error is absolute, which is all that a logit needs. That takes half the work of `_tanh`."""
    return fma(terms[1], _do("mul.rn", cap, -0.5), cap)


_maximum, _minimum = _extreme("max", operator.or_), _extreme("min", operator.and_)

EXACT: dict[str, Callable[..., Any]] = {
    "add": _arithmetic("add", operator.or_),
    "sub": _arithmetic("sub"),
    "mul": _arithmetic("mul", operator.and_),
    "div": lambda a, b: _do("div.rn", a, b),
    "neg": lambda x: _do("neg", x),
    "abs": lambda x: _do("abs", x),
    "sign": lambda x: _pick(x > 0, 1, _pick(x < 0, -1, 0, x), x),
    "minimum": _minimum,
    "maximum": _maximum,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "relu": lambda x: _maximum(x, 0),
    "floor_divide": _floor_divide,
    "trunc_divide": lambda a, b: _whole_quotient(a, b, "rn"),
    "remainder": _remainder,
    "fmod": _fmod,
    **{name: _comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq")},
    "ne": _comparison(lambda a, b: ~(a == b)),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": _shift("shl.b"),
    "bitwise_right_shift": _shift("shr.s"),
    "where": lambda condition, a, b: _pick(condition, a, b, a),
    **{name: getattr(cute.math, name) for name in ("tanh", "exp", "exp2", "log", "log2", "pow")},
    "soft_cap": lambda x, cap: _do("mul.rn", cute.math.tanh(_do("div.rn", x, cap)), cap),
    "sigmoid": lambda x: _do("rcp.rn", _do("add.rn", cute.math.exp(-x), 1.0)),
    "sqrt": lambda x: _do("sqrt.rn", x),
    "rsqrt": lambda x: _do("rcp.rn", _do("sqrt.rn", x)),
    "floor": lambda x: _whole("rmi", x),
    "ceil": lambda x: _whole("rpi", x),
    "trunc": lambda x: _whole("rzi", x),
    "round": lambda x: _whole("rni", x),
    "detach": lambda x: x,
}

# For fp32 values that reach no step function.
FAST: dict[str, Callable[..., Any]] = EXACT | {
    "div": lambda a, b: _do("mul.rn", a, inverse(b)),
    "tanh": _tanh,
    "exp": lambda x: ptx.exp2(_do("mul.rn", x, _LOG2_E)),
    "exp2": ptx.exp2,
    "log": lambda x: _do("mul.rn", _do("lg2.approx", x), 1 / _LOG2_E),
    "log2": lambda x: _do("lg2.approx", x),
    "sigmoid": _sigmoid,
    "sqrt": lambda x: _do("sqrt.approx", x),
    "rsqrt": lambda x: _do("rsqrt.approx", x),
}


def _step(condition: Boolean, otherwise: Any = 0.0) -> Float32:
    return ptx.select(condition, 1.0, otherwise, Float32)


def _ahead(a: Float32, b: Float32) -> Float32:
    """PyTorch shares a gradient between the two sides of a tie."""
    return _step(a > b, ptx.select(a == b, 0.5, 0.0, Float32))


def _sigmoid_slope(x: Float32, factor: float) -> Float32:
    tail = _tail(x, factor)
    return tail - tail * tail


# The partial derivative by each argument, given the result and the arguments in fp32.
# An operation that is missing here has none, as a comparison or `floor` has none.
PARTIALS: dict[str, tuple[Callable[..., Any], ...]] = {
    "add": (lambda *_: 1, lambda *_: 1),
    "sub": (lambda *_: 1, lambda *_: -1),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "div": (lambda y, a, b: inverse(b), lambda y, a, b: -y * inverse(b)),
    "neg": (lambda *_: -1,),
    "abs": (lambda y, x: EXACT["sign"](x),),
    "minimum": (lambda y, a, b: _ahead(b, a), lambda y, a, b: _ahead(a, b)),
    "maximum": (lambda y, a, b: _ahead(a, b), lambda y, a, b: _ahead(b, a)),
    "clamp_min": (lambda y, x, low: _step(x >= low), lambda y, x, low: _step(x < low)),
    "clamp_max": (lambda y, x, high: _step(x <= high), lambda y, x, high: _step(x > high)),
    "relu": (lambda y, x: _step(x > 0),),
    "remainder": (lambda *_: 1, lambda y, a, b: -_floor_divide(a, b)),
    "fmod": (lambda *_: 1, lambda y, a, b: -_whole_quotient(a, b, "rz")),
    "pow": (
        lambda y, a, b: _pick(b == 0, 0.0, b * cute.math.pow(a, b - 1.0), a),
        lambda y, a, b: _pick((a == 0) & (b >= 0), 0.0, y * FAST["log"](a), a),
    ),
    "tanh": (lambda y, x: _sigmoid_slope(x, 2.0) * 4.0,),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * (1 / _LOG2_E),),
    "log": (lambda y, x: inverse(x),),
    "log2": (lambda y, x: inverse(x) * _LOG2_E,),
    "sigmoid": (lambda y, x: _sigmoid_slope(x, 1.0),),
    "sqrt": (lambda y, x: inverse(y) * 0.5,),
    "rsqrt": (lambda y, x: y * y * y * -0.5,),
    "cast": (lambda *_: 1,),
    "bias": (lambda *_: 1,),
    "modified": (lambda *_: 1,),
}
