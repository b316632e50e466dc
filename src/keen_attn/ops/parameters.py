"""A function's parameters as those of a PyTorch operator, which takes no named tuples."""

import inspect
import operator
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from keen_attn.masks import FlatMask
from keen_attn.ops.flat_mask import MASK_AXES, MASK_SCHEMA, join_mask, split_mask
from keen_attn.options import Operand

_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}


class Field(NamedTuple):
    """One of the operator's parameters."""

    name: str
    schema: str
    operand: Operand | None


def flatten(values: Sequence[Any]) -> list[Any]:
    """A function's arguments as its operator's."""
    flat: list[Any] = []
    for value in values:
        if isinstance(value, FlatMask):
            flat.extend(split_mask(value))
        elif isinstance(value, tuple):
            flat.extend(flatten(value))
        else:
            flat.append(value)
    return flat


def with_tensors(values: Sequence[Any], tensors: list[Any]) -> list[Any]:
    """A function's arguments with other `tensors`, which this uses up, in the order that `flatten` gives."""
    replaced: list[Any] = []
    for value in values:
        if isinstance(value, FlatMask):
            value = join_mask(tensors.pop(0), tensors.pop(0), tensors.pop(0), split_mask(value)[-1])
        elif isinstance(value, tuple):
            value = type(value)(*with_tensors(value, tensors))
        elif tensors:
            value = tensors.pop(0)
        replaced.append(value)
    return replaced


class Parameters:
    """The positional parameters of a function, one of which may be a record of `options.py`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = typing.get_type_hints(function, include_extras=True)
        names = inspect.getfullargspec(function).args
        self._hints = {name: hints[name] for name in names}
        self.fields = tuple(_fields(self._hints))
        self.names = [field.name for field in self.fields]
        self.schema = ", ".join(f"{field.schema} {field.name}" for field in self.fields)
        self.tensor_count = sum(field.schema.startswith("Tensor") for field in self.fields)
        assert all(field.schema.startswith("Tensor") for field in self.fields[: self.tensor_count])
        self.learned = tuple(i for i, x in enumerate(self.fields) if x.operand and x.operand.learns)

        # The tensors are the leading arguments, and then some attributes of the record that follows them.
        self._leading = next((i for i, x in enumerate(self._hints.values()) if _is_record(x)), len(names))
        self._leading = min(self._leading, self.tensor_count)
        inner = self.names[self._leading : self.tensor_count]
        self.tensor_names = [f"mask.{x}" if x in MASK_AXES else x for x in self.names[: self.tensor_count]]
        self._inner = operator.attrgetter(*self.tensor_names[self._leading :]) if inner else None

    def tensors(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Those among a call's arguments, without the time of `flatten`. A mask's count may be an int."""
        leading = arguments[: self._leading]
        return leading if self._inner is None else leading + self._inner(arguments[self._leading])

    def nest(self, flat: Sequence[Any]) -> list[Any]:
        """The inverse of `flatten`."""
        return _nest(self._hints, iter(flat))


def _is_record(hint: Any) -> bool:
    return isinstance(hint, type) and hasattr(hint, "_fields")


def _fields(hints: dict[str, Any]) -> Iterator[Field]:
    for name, hint in hints.items():
        if hint is FlatMask:
            for own, schema in MASK_SCHEMA.items():
                yield Field(own, schema, Operand(MASK_AXES[own]) if own in MASK_AXES else None)
        elif _is_record(hint):
            yield from _fields(hint.__annotations__)
        else:
            kind, note = typing.get_args(hint) if hasattr(hint, "__metadata__") else (hint, None)
            if isinstance(note, str):
                yield Field(name, note, None)
            else:
                kind, *optional = typing.get_args(kind) or (kind,)
                yield Field(name, _TYPES[kind] + "?" * len(optional), note)


def _nest(hints: dict[str, Any], flat: Iterator[Any]) -> list[Any]:
    values: list[Any] = []
    for hint in hints.values():
        if hint is FlatMask:
            values.append(join_mask(*[next(flat) for _ in MASK_SCHEMA]))
        elif _is_record(hint):
            values.append(hint(*_nest(hint.__annotations__, flat)))
        else:
            values.append(next(flat))
    return values
