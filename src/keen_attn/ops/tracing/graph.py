"""An expression while it grows: its nodes, their dtypes, and the tensors and numbers that they read."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keen_attn.expressions import MOST_TABLES
from keen_attn.ops.modes import is_exporting

# The dtypes of arithmetic. PyTorch promotes any two of them to the later one.
_RANKS = {"bool": 0, "int32": 1, "int64": 2, "float32": 3, "float64": 4}
_WIDENED = dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32") | {"uint32": "int64"}


class Term:
    """A value in a graph."""

    __slots__ = "place", "kind"

    def __init__(self, place: int, kind: str) -> None:
        self.place, self.kind = place, kind  # `kind` names its dtype


class Traced(NamedTuple):
    expression: str
    tables: list[Tensor]
    integers: list[int]
    reals: list[float]
    coordinates: list[str]  # those that it reads


def name_of(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


def is_real(kind: str) -> bool:
    return "float" in kind


def is_integer(x: object) -> bool:
    return isinstance(x, (int, torch.SymInt, Integral))


def is_number(x: object) -> bool:
    return isinstance(x, (float, int, torch.SymInt, torch.SymFloat, Real))


def too_few_indices(table: Tensor) -> ValueError:
    return ValueError(
        "a score_mod or mask_mod works on one score at a time, so it must index a captured tensor down to "
        f"one element, got too few indices for shape {list(table.shape)}"
    )


def _is_exported_length(x: int) -> bool:
    """A strict export shows a symbolic int as a plain one, and forbids asking whether it fits in int32."""
    if not is_exporting():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(x)


def _widened(kind: str) -> str:
    if kind in _RANKS:
        return kind
    if not is_real(kind) and kind not in _WIDENED:
        raise TypeError(f"a score_mod or mask_mod cannot compute in torch.{kind}")
    return _WIDENED.get(kind, "float32")


class Graph:
    """An *operand* is a `Term`, a Python number, or a tensor of one element."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._nodes: list[tuple[str, str, tuple[int, ...], Any]] = []
        self._places: dict[Any, int] = {}
        self._tables: list[Tensor] = []

    def node(self, operation: str, kind: str, arguments: Sequence[Term] = (), table: int = -1) -> Term:
        key = operation, kind, tuple([x.place for x in arguments]), table
        if key not in self._places:
            self._places[key] = len(self._nodes)
            self._nodes.append(key)
        return Term(self._places[key], kind)

    def _number(self, operation: str, kind: str, value: Any) -> Term:
        """Equal numbers stay apart, or the text would depend on their values."""
        self._nodes.append((operation, kind, (), value))
        return Term(len(self._nodes) - 1, kind)

    def load(self, table: Tensor, indices: Sequence[Any]) -> Term:
        terms = [self.term(x) for x in indices]
        for x in terms:
            if x.kind != "int32" and x.kind != "int64":
                raise TypeError(f"a captured tensor's indices must be integers, got torch.{x.kind}")
        slot = 0
        while slot < len(self._tables) and self._tables[slot] is not table:
            slot += 1
        if slot == len(self._tables):
            self._tables.append(table)
        kind = name_of(table.dtype)
        return self.cast(self.node("table", kind, terms, slot), _widened(kind))

    def cast(self, x: Any, kind: str) -> Term:
        """An operand in a dtype. One that is too narrow for arithmetic only rounds it."""
        if is_real(kind) and kind in _RANKS and is_number(x) and not is_integer(x):
            return self._number("real", kind, x if isinstance(x, (float, torch.SymFloat)) else float(x))
        x = self.term(x)
        if x.kind == kind:
            return x
        return self.cast(self.node("cast", kind, [x]), _widened(kind))

    def term(self, x: Any) -> Term:
        if isinstance(x, Term):
            return x
        if isinstance(x, Tensor):
            if x.numel() != 1:
                raise too_few_indices(x)
            return self.load(x, [0] * x.ndim)
        if isinstance(x, bool):
            return self.cast(int(x), "bool")
        if isinstance(x, torch.SymInt) or (isinstance(x, int) and _is_exported_length(x)):
            return self._number("integer", "int32", x)
        if is_integer(x):
            x = x if isinstance(x, int) else int(x)
            if not -(2**63) <= x < 2**63:
                raise ValueError(f"an integer in a score_mod or mask_mod must fit in int64, got {x}")
            return self._number("integer", "int32" if -(2**31) <= x < 2**31 else "int64", x)
        if is_number(x):
            return self.cast(x, "float32")
        raise TypeError(f"a score_mod or mask_mod computes with tensors and numbers, got {type(x).__name__}")

    def promote(self, operands: Sequence[Any], least: str = "bool") -> list[Term]:
        """The operands in the dtype that PyTorch would compute in, or in `least` if that is later."""
        kind, has_integer, ready = least, False, []
        for x in operands:
            if is_number(x) and not is_integer(x):
                own = "float32"  # but it keeps all its digits for a float64 operation
            else:
                has_integer = has_integer or (is_integer(x) and not isinstance(x, bool))
                x = self.term(x)
                own = x.kind
            kind = own if _RANKS[own] > _RANKS[kind] else kind
            ready.append(x)
        if has_integer and kind == "int32" and least == "bool":  # without an int32 tensor, ints are int64
            tensors = [ready[i].kind for i, x in enumerate(operands) if not is_number(x)]
            kind = kind if "int32" in tensors else "int64"
        return [self.cast(x, kind) for x in ready]

    def finish(self, results: Sequence[Term]) -> Traced:
        """All that those terms follow from."""
        live = {x.place for x in results}
        for place in range(len(self._nodes) - 1, -1, -1):
            if place in live:
                live.update(self._nodes[place][2])
        numbers: dict[str, list[Any]] = {"integer": [], "real": []}
        places: dict[int, str] = {}
        slots: dict[int, int] = {}
        parts: list[str] = []
        coordinates = []
        for place, (operation, kind, arguments, value) in enumerate(self._nodes):
            if place not in live:
                continue
            if operation == "table":
                operation += str(slots.setdefault(value, len(slots)))
            elif operation in numbers:
                numbers[operation].append(value)
                operation += str(len(numbers[operation]) - 1)
            elif not arguments and operation != "score":
                coordinates.append(operation)
            places[place] = str(len(parts))
            parts.append(" ".join([operation, kind, *[places[x] for x in arguments]]))
        if len(slots) > MOST_TABLES:
            raise ValueError(
                f"bias, score_mod and mask_mod may read {MOST_TABLES} tensors in all, got {len(slots)}"
            )
        tables = [self._tables[slot] for slot in slots]
        return Traced("; ".join(parts), tables, numbers["integer"], numbers["real"], coordinates)
