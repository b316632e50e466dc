"""A pass's further arguments, which `specs/scoring.py` lays out, as the objects that kernels take."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from cutlass import Int32, Int64

from keen_attn.expressions import parse
from keen_attn.kernels.attention.scoring.dropout import Dropout
from keen_attn.kernels.attention.scoring.evaluation import Program, Strided, Table
from keen_attn.kernels.specs.scoring import Changes, Settings, address_names, numbered


class Arguments:
    def __init__(self, changes: Changes, reals: tuple, numbers: tuple, addresses: tuple) -> None:
        expression, rest = parse(changes.expression), iter(numbers)
        self.at: dict[str, Int64] = dict(zip(address_names(changes), addresses, strict=True))
        self.settings = Settings(*(Int32(next(rest, 0)) for _ in Settings._fields))
        integers = _take(rest, expression.count("integer"))
        tables = tuple(self._table(x.slot, len(x.arguments), rest) for x in numbered(expression, "table"))
        self.program = Program(tables, integers, reals, expression)

    @property
    def dropout(self) -> Dropout | None:
        return Dropout(self.at["seed"], self.settings.dropout) if "seed" in self.at else None

    def _table(self, slot: int, rank: int, numbers: Iterator[Int64]) -> Table:
        sizes = tuple(map(Int32, _take(numbers, rank)))
        values = Strided(self.at[f"table{slot}"], _take(numbers, rank))
        if f"sums{slot}" not in self.at:
            return Table(values, sizes, None, None, None)
        sums = Strided(self.at[f"sums{slot}"], _take(numbers, rank))
        return Table(values, sizes, sums, Int32(next(numbers)), next(numbers), self.at.get(f"dtable{slot}"))


def _take(numbers: Iterator[Any], count: int) -> tuple[Any, ...]:
    return tuple(islice(numbers, count))
