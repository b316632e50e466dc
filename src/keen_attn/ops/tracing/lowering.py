"""PyTorch's many spellings of pointwise operations, as the few nodes that an expression has.

Each rule takes the graph, and then the arguments of the PyTorch function, under their names there.
Python's operators would replace the message of a `TypeError`, so their rules raise `ValueError`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keen_attn.ops.tracing import pointwise
from keen_attn.ops.tracing.graph import Graph, Term, is_integer, is_real, name_of

_MOST_FACTORS = 4  # a constant integer power up to this becomes products

_ON_BOOLS = {"add": "bitwise_or", "maximum": "bitwise_or", "mul": "bitwise_and", "minimum": "bitwise_and"}
_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}
_ALIASES = {
    "absolute": "abs", "and": "bitwise_and", "clip": "clamp", "divide": "div", "expit": "sigmoid",
    "fix": "trunc", "floordiv": "floor_divide", "greater": "gt", "greater_equal": "ge",
    "invert": "bitwise_not", "less": "lt", "less_equal": "le", "lshift": "bitwise_left_shift",
    "mod": "remainder", "multiply": "mul", "negative": "neg", "not_equal": "ne", "or": "bitwise_or",
    "pos": "clone", "positive": "clone", "contiguous": "clone", "rshift": "bitwise_right_shift",
    "sgn": "sign", "subtract": "sub", "true_divide": "div", "truediv": "div", "type": "to", "type_as": "to",
    "xor": "bitwise_xor",
}  # fmt: skip
_CASTS = {
    "bool": "bool", "byte": "uint8", "char": "int8", "short": "int16", "int": "int32", "long": "int64",
    "half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64",
}  # fmt: skip
# PyTorch's result may be the operand itself, or share its memory.
VIEWS = "to", "type", "type_as", "contiguous", "pos", "positive", "detach", *_CASTS


def lower(graph: Graph, name: str, args: Any, kwargs: dict[str, Any]) -> Term:
    name = name.removeprefix("special_") if name.removeprefix("special_") in _SPECIAL else name
    name = _ALIASES.get(name, name)
    if "out" in kwargs:
        raise TypeError(f"a score_mod or mask_mod cannot give {name} an out=")
    if name in _RULES:
        return _RULES[name](graph, *args, **kwargs)
    return pointwise.record(graph, name, args, kwargs)


def _apply(name: str, least: str, graph: Graph, *operands: Any) -> Term:
    terms = graph.promote(operands, least)
    kind = terms[0].kind
    if name.startswith("bitwise") and is_real(kind):
        raise ValueError(f"{name} in a score_mod or mask_mod needs integers or bools, got torch.{kind}")
    if kind == "bool" and name not in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"):
        if name not in _ON_BOOLS:
            raise ValueError(f"{name} in a score_mod or mask_mod needs numbers, got torch.bool")
        name = _ON_BOOLS[name]
    return graph.node(name, kind, terms)


def _unary(name: str, least: str, graph: Graph, input: Any) -> Term:
    return _apply(name, least, graph, input)


def _binary(name: str, graph: Graph, input: Any, other: Any) -> Term:
    return _apply(name, "bool", graph, input, other)


def _sum(name: str, graph: Graph, input: Any, other: Any, *, alpha: Any = None) -> Term:
    if alpha is not None:
        input, other, alpha = graph.promote([input, other, alpha])
        other = _binary("mul", graph, other, alpha)
    return _binary(name, graph, input, other)


def _div(graph: Graph, input: Any, other: Any, *, rounding_mode: str | None = None) -> Term:
    if rounding_mode not in _DIVISIONS:
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    return _apply(_DIVISIONS[rounding_mode], "bool" if rounding_mode else "float32", graph, input, other)


def _pow(graph: Graph, input: Any, exponent: Any) -> Term:
    if type(exponent) is int and 0 < abs(exponent) <= _MOST_FACTORS:
        base = product = graph.promote([input, exponent])[0]
        if exponent < 0 and not is_real(base.kind):
            raise ValueError(f"an integer in a score_mod or mask_mod has no negative power, got {exponent}")
        for _ in range(abs(exponent) - 1):
            product = _binary("mul", graph, product, base)
        return product if exponent > 0 else _div(graph, 1.0, product)
    return _binary("pow", graph, input, exponent)


def _compare(name: str, graph: Graph, input: Any, other: Any) -> Term:
    return graph.node(name, "bool", graph.promote([input, other], "int32"))


def _logical(name: str, graph: Graph, *operands: Any) -> Term:
    return graph.node(name, "bool", [graph.cast(x, "bool") for x in operands])


def _whole(name: str, graph: Graph, input: Any, *, decimals: int = 0) -> Term:
    x = graph.term(input)
    if decimals != 0:
        return _div(graph, _whole(name, graph, _binary("mul", graph, x, 10.0**decimals)), 10.0**decimals)
    return graph.node(name, x.kind, [x]) if is_real(x.kind) else x


def _extreme(name: str, graph: Graph, input: Any, other: Any = None, **keywords: Any) -> Term:
    if keywords or not isinstance(other, (Term, Tensor)):
        raise pointwise.refusal(name[:3] + " along a dimension")
    return _binary(name, graph, input, other)


def _clamp(graph: Graph, input: Any, min: Any = None, max: Any = None) -> Term:
    if min is None and max is None:
        raise ValueError("clamp in a score_mod or mask_mod needs min or max")
    x, *bounds = graph.promote([input, *[bound for bound in (min, max) if bound is not None]])
    x = x if min is None else _binary("clamp_min", graph, x, bounds[0])
    return x if max is None else _binary("clamp_max", graph, x, bounds[-1])


def _where(graph: Graph, condition: Any, input: Any, other: Any) -> Term:
    condition = graph.term(condition)
    if condition.kind != "bool":
        raise TypeError(f"where and masked_fill need a bool condition, got torch.{condition.kind}")
    terms = graph.promote([input, other])
    return graph.node("where", terms[0].kind, [condition, *terms])


def _masked_fill(graph: Graph, input: Any, mask: Any, value: Any) -> Term:
    x = graph.term(input)
    return _where(graph, mask, graph.cast(value, x.kind), x)


def _to(graph: Graph, input: Any, *targets: Any, **keywords: Any) -> Term:
    """All values are on the operands' device, so only a dtype matters."""
    for target in (*targets, *keywords.values()):
        if isinstance(target, Term):
            return graph.cast(input, target.kind)
        if isinstance(target, (torch.dtype, Tensor)):
            return graph.cast(input, name_of(target.dtype if isinstance(target, Tensor) else target))
    return graph.term(input)


def _full_like(graph: Graph, input: Any, fill_value: Any, *, dtype: Any = None, **_: Any) -> Term:
    return graph.cast(fill_value, graph.term(input).kind if dtype is None else name_of(dtype))


def _new_full(graph: Graph, input: Any, size: Any, fill_value: Any, **keywords: Any) -> Term:
    if (size if is_integer(size) else math.prod(size)) != 1:
        raise pointwise.refusal(f"making a tensor of shape {size}")
    return _full_like(graph, input, fill_value, **keywords)


def _named_cast(kind: str, graph: Graph, input: Any) -> Term:
    return graph.cast(input, kind)


def _detach(graph: Graph, input: Any) -> Term:
    x = graph.term(input)
    return graph.node("detach", x.kind, [x]) if is_real(x.kind) else x


def _add_scaled(name: str, graph: Graph, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Term:
    return _sum("add", graph, input, lower(graph, name, [tensor1, tensor2], {}), alpha=value)


def _gelu(graph: Graph, input: Any, approximate: str = "none") -> Term:
    if approximate == "none":
        return pointwise.record(graph, "gelu", [input], {})
    if approximate != "tanh":
        raise ValueError(f"gelu's approximate must be 'none' or 'tanh', got {approximate!r}")
    cubic = _sum("add", graph, input, _pow(graph, input, 3), alpha=0.044715)
    gate = _unary("sigmoid", "float32", graph, _binary("mul", graph, cubic, math.sqrt(8 / math.pi)))
    return _binary("mul", graph, input, gate)


def _softsign(graph: Graph, input: Any) -> Term:
    return _div(graph, input, _sum("add", graph, _unary("abs", "bool", graph, input), 1))


def _nan_to_num(graph: Graph, input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Term:
    x = graph.term(input)
    if not is_real(x.kind):
        return x
    most = torch.finfo(getattr(torch, x.kind)).max
    result = _where(graph, _compare("ne", graph, x, x), 0.0 if nan is None else nan, x)
    result = _where(graph, _compare("gt", graph, x, most), most if posinf is None else posinf, result)
    return _where(graph, _compare("lt", graph, x, -most), -most if neginf is None else neginf, result)


_REAL = "tanh", "exp", "exp2", "log", "log2", "sigmoid", "sqrt", "rsqrt"
_BINARY = "mul", "minimum", "maximum", "floor_divide", "remainder", "fmod"
_BITWISE = "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"
_SPECIAL = "exp2", "expit", "round", "erf", "erfc", "erfinv", "expm1", "log1p", "logit", "sinc", "xlogy"

_RULES: dict[str, Callable[..., Term]] = {
    **{name: partial(_unary, name, "float32") for name in _REAL},
    **{name: partial(_unary, name, "bool") for name in ("neg", "abs", "sign", "bitwise_not")},
    **{name: partial(_binary, name) for name in (*_BINARY, *_BITWISE)},
    **{name: partial(_sum, name) for name in ("add", "sub")},
    **{name: partial(_compare, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: partial(_whole, name) for name in ("floor", "ceil", "trunc", "round")},
    **{f"logical_{name}": partial(_logical, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{name: partial(_named_cast, kind) for name, kind in _CASTS.items()},
    "div": _div,
    "pow": _pow,
    "clamp": _clamp,
    "where": _where,
    "masked_fill": _masked_fill,
    "to": _to,
    "detach": _detach,
    "addcmul": partial(_add_scaled, "mul"),
    "addcdiv": partial(_add_scaled, "div"),
    "gelu": _gelu,
    "softsign": _softsign,
    "nan_to_num": _nan_to_num,
    "min": partial(_extreme, "minimum"),
    "max": partial(_extreme, "maximum"),
    "clamp_min": lambda graph, input, min: _clamp(graph, input, min),
    "clamp_max": lambda graph, input, max: _clamp(graph, input, None, max),
    "relu": lambda graph, input, inplace=False: _unary("relu", "bool", graph, input),
    "rsub": lambda graph, input, other, alpha=None: _sum("sub", graph, other, input, alpha=alpha),
    "square": lambda graph, input: _pow(graph, input, 2),
    "reciprocal": lambda graph, input: _div(graph, 1.0, input),
    "clone": lambda graph, input, **_: graph.term(input),
    "full_like": _full_like,
    "zeros_like": lambda graph, input, **keywords: _full_like(graph, input, 0, **keywords),
    "ones_like": lambda graph, input, **keywords: _full_like(graph, input, 1, **keywords),
    "new_tensor": lambda graph, input, data, **keywords: _full_like(graph, input, data, **keywords),
    "new_full": _new_full,
    "new_zeros": lambda graph, input, size, **keywords: _new_full(graph, input, size, 0, **keywords),
    "new_ones": lambda graph, input, size, **keywords: _new_full(graph, input, size, 1, **keywords),
}
