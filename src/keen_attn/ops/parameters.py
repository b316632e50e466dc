"""A function's parameters as those of a PyTorch operator, which takes no named tuples."""

import inspect
import typing
from collections.abc import Callable, Iterator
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


class Parameters:
    """The positional parameters of a function, some of which may be records of `options.py`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = typing.get_type_hints(function, include_extras=True)
        names = inspect.getfullargspec(function).args
        hints = {name: hints[name] for name in names}
        self.fields = tuple(_fields(hints))
        self.names = [field.name for field in self.fields]
        self.schema = ", ".join(f"{field.schema} {field.name}" for field in self.fields)
        self.tensor_count = sum(field.schema.startswith("Tensor") for field in self.fields)
        assert all(field.schema.startswith("Tensor") for field in self.fields[: self.tensor_count])
        self.learned = tuple(i for i, x in enumerate(self.fields) if x.operand and x.operand.learns)

        self.operand_count = len([name for name in names if name in self.names[: self.tensor_count]])

        # Every call takes the methods below, so they work by places that are found here once.
        self._records: list[tuple[Any, int, int]] = []  # each with its first place and its count of fields
        start = 0
        for hint in hints.values():
            count = len(_declared(hint)) if _is_record(hint) else 1
            self._records += [(hint, start, count)] * _is_record(hint)
            start += count
        self._mask = self.names.index("bounds") if "bounds" in self.names else None
        self.tensor_fields = self.names[: self.tensor_count]
        self.tensor_names = [  # as users know them
            (field.operand and field.operand.name) or "mask." * (field.name in MASK_AXES) + field.name
            for field in self.fields[: self.tensor_count]
        ]

    def named(self, flat: tuple[Any, ...]) -> dict[str, Tensor]:
        return {name: x for name, x in zip(self.tensor_fields, flat, strict=False) if x is not None}

    def flatten(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The function's arguments as the operator's."""
        flat, mask = arguments, self._mask
        for _, start, count in self._records:
            flat = (*flat[:start], *flat[start][:count], *flat[start + 1 :])
        return flat if mask is None else flat[:mask] + split_mask(flat[mask]) + flat[mask + 1 :]

    def nest(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inverse."""
        if (mask := self._mask) is not None:
            after = mask + len(MASK_SCHEMA)
            flat = (*flat[:mask], join_mask(*flat[mask:after]), *flat[after:])
        for record, start, count in reversed(self._records):
            flat = (*flat[:start], record(*flat[start : start + count]), *flat[start + count :])
        return flat


def _is_record(hint: Any) -> bool:
    return isinstance(hint, type) and hasattr(hint, "_fields")


def _declared(record: Any) -> dict[str, Any]:
    return {name: hint for name, hint in record.__annotations__.items() if name != "scoring"}


def _fields(hints: dict[str, Any]) -> Iterator[Field]:
    for name, hint in hints.items():
        if hint is FlatMask:
            for own, schema in MASK_SCHEMA.items():
                yield Field(own, schema, Operand(MASK_AXES[own]) if own in MASK_AXES else None)
        elif _is_record(hint):
            yield from _fields(_declared(hint))
        else:
            kind, note = typing.get_args(hint) if hasattr(hint, "__metadata__") else (hint, None)
            if isinstance(note, str):
                yield Field(name, note, None)
            else:
                kind, *optional = typing.get_args(kind) or (kind,)
                yield Field(name, _TYPES[kind] + "?" * len(optional), note)
