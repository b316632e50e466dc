"""An expression's values and slopes at a thread's scores.

Nothing is emitted twice for the same operands. A thread's coordinates are its first score's plus constants,
so what follows from the head, a row, a column or the distance between them is found once for each.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from keen_attn.expressions import COORDINATES, Expression, Node
from keen_attn.kernels.attention.scoring import operations
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.scoring import variation

_STEPS = frozenset("sign floor ceil trunc round floor_divide trunc_divide remainder fmod".split())
_POLES = frozenset("div pow log log2 sqrt rsqrt".split())  # their slopes are infinite somewhere


class Coordinates(NamedTuple):
    """Of one score. Queries and keys count from their sequence's start, and pass its end in a ragged tile."""

    batch: Int32
    head: Int32  # of the queries
    query: Int32
    key: Int32


@dataclass(frozen=True)
class Strided:
    address: Int64
    strides: tuple[Int64, ...]  # in bytes


@dataclass(frozen=True)
class Table:
    """A captured tensor. If it learns, block `b` adds its gradient to copy `b % copies` of fp32 `sums`."""

    values: Strided
    sizes: tuple[Int32, ...]
    sums: Strided | None
    copies: Int32 | None
    pitch: Int64 | None
    gradient: Int64 | None = None  # of a dense bias, whose `sums` are `BiasSums`


@dataclass(frozen=True)
class Program:
    """An expression with what it captures."""

    tables: tuple[Table, ...]
    integers: tuple[Int64, ...]
    reals: tuple[Any, ...]
    expression: Constexpr[Expression]


class Cell(NamedTuple):
    """A score, by its distance from the thread's first."""

    query: int
    key: int
    product: Any = None  # the score before its scale. With None, an expression gives what it adds to that


@dataclass(frozen=True, eq=False)
class _Term:
    """A value that is emitted only when it is needed. Terms are equal only if they are the same object."""

    find: Callable[[], Any]
    base: "_Term | None" = None  # an integer may be another plus an offset, and a real another times a factor
    offset: int = 0
    factor: "_Term | None" = None  # the same for all scores

    @functools.cached_property
    def value(self) -> Any:
        return self.find()


@functools.cache
def _exact_nodes(expression: Expression) -> set[int]:
    """Those that reach a step function."""
    nodes = expression.nodes
    steps = (node for node in nodes if node.operation in _STEPS or not node.is_real)
    return expression.sources(place for node in steps for place in node.arguments)


class Evaluation:
    """For one step. It holds traced values, so a branch that uses it must have its own."""

    def __init__(
        self, program: Program, origin: Coordinates, scale: Float32 | None = None, paired: Sequence[int] = ()
    ) -> None:
        """The `paired` nodes read their tables a word at a time: see `dense_tables`."""
        self._paired = paired
        self.program, self.nodes, self.origin = program, program.expression.nodes, origin
        self._exact, self._scale = _exact_nodes(program.expression), _Term(lambda: scale)
        self._terms: dict[Hashable, _Term] = {}
        self._cells: dict[tuple[int, int, int, int], _Term | None] = {}

    def assume(self, place: int, cell: Cell, find: Callable[[], Float32]) -> None:
        """Give a node another way to its value."""
        self._cells[place, cell.query, cell.key, id(cell.product)] = _Term(find)

    def value(self, place: int, cell: Cell) -> Any:
        """Of a node. It is None for a score that the cell leaves out."""
        return (term := self._term(place, cell)) and term.value

    def slope(self, place: int, by: int, cell: Cell) -> Any:
        """The derivative of one node by another. It is a Python integer where that is known."""

        @functools.cache
        def tangent(own: int) -> Any:
            node = self.nodes[own]
            if own <= by or not node.is_real:
                return int(own == by)
            inner = [tangent(x) for x in node.arguments]
            if all(map(_is_zero, inner)):
                return 0
            if node.operation == "where":  # the side that is not taken may be NaN
                return ptx.select(self.value(node.arguments[0], cell), inner[1], inner[2], Float32)
            if node.operation == "soft_cap":
                above, below = self._cap_terms(node, cell).value
                return _product(above * below, inner[0])
            values = [self.value(x, cell) for x in (own, *node.arguments)]
            values = [x if x is None else Float32(x) for x in values]
            pairs = zip(operations.PARTIALS.get(node.operation, ()), inner, strict=False)
            has_pole = node.operation in _POLES and not (node.operation == "div" and _is_zero(inner[1]))
            product = _held_product if has_pole else _product
            terms = [product(rule(*values), x) for rule, x in pairs if not _is_zero(x)]
            return sum(terms[1:], terms[0]) if terms else 0

        return tangent(place)

    def element(self, place: int, cell: Cell, of: Strided) -> Any:
        """The address that a table's node reads, in a tensor of its shape. Equal ones are the same term."""
        node, expression = self.nodes[place], self.program.expression
        sizes, address = self.program.tables[node.slot].sizes, self._once((id(of),), lambda: of.address)
        # What varies least comes first, so that most of the sum is shared.
        varies = [variation(expression, x) for x in node.arguments]
        for axis in sorted(range(len(sizes)), key=varies.__getitem__):
            wraps = self.nodes[node.arguments[axis]].operation not in COORDINATES
            index, clamp = self._term(node.arguments[axis], cell), partial(_inside, sizes[axis], wraps)
            inside = self._apply(("inside", node.slot, axis, wraps), clamp, index)
            stride = Uint32(of.strides[axis]) if varies[axis] else of.strides[axis]
            address = self._apply(("step", axis), partial(_step, stride), address, inside)
        return address

    def _once(self, key: Hashable, find: Callable[[], Any], *parts: Any) -> _Term:
        return self._terms.setdefault(key, _Term(find, *parts))

    def _apply(self, name: Hashable, function: Callable[..., Any], *terms: Any) -> _Term:
        return self._once((name, *terms), lambda: function(*(term.value for term in terms)))

    def _plus(self, term: _Term, offset: int) -> _Term:
        return (
            self._once(("plus", term, offset), lambda: term.value + offset, term, offset) if offset else term
        )

    def _times(self, term: _Term, factor: _Term) -> _Term:
        multiply, base = operations.FAST["mul"], term.base or term
        if term.factor is not None:
            factor = self._apply("factors", multiply, term.factor, factor)
        return self._once(
            ("times", base, factor), lambda: multiply(base.value, factor.value), base, 0, factor
        )

    def _term(self, place: int, cell: Cell) -> Any:
        if (key := (place, cell.query, cell.key, id(cell.product))) not in self._cells:
            self._cells[key] = self._derive(place, self.nodes[place], cell)
        return self._cells[key]

    def _derive(self, place: int, node: Node, cell: Cell) -> _Term | None:
        name, kind = node.operation, operations.held_as(node.dtype)
        if name == "score":
            product = self._once((name, id(cell.product)), lambda: cell.product)
            return None if cell.product is None else self._times(product, self._scale)
        if name in COORDINATES:
            return self._plus(self._once(name, lambda: getattr(self.origin, name)), getattr(cell, name, 0))
        if name in ("integer", "real"):
            number = (self.program.reals if name == "real" else self.program.integers)[node.slot]
            return self._once((name, node.slot, kind), lambda: operations.cast(number, node.dtype))
        if name == "table" and place in self._paired:
            first = self.element(place, cell._replace(key=0), self.program.tables[node.slot].values)
            address = self._plus(first, cell.key // 2 * 4)
            pair = self._apply("pair", partial(operations.load_pair, dtype=node.dtype), address)
            return self._apply(("half", cell.key % 2), lambda halves: halves[cell.key % 2], pair)
        if name == "table":
            address = self.element(place, cell, self.program.tables[node.slot].values)
            return self._apply(name, partial(operations.load, dtype=node.dtype), address)

        terms = [self._term(x, cell) for x in node.arguments]
        if name in ("modified", "seen", "bias"):
            return terms[0]
        if None in terms:  # a sum or a difference, of the score and something else
            other = terms[terms[0] is None]
            return (
                self._apply("neg", operations.EXACT["neg"], other)
                if name == "sub" and not terms[0]
                else other
            )
        if name == "cast":
            return self._apply((name, node.dtype), partial(operations.cast, dtype=node.dtype), *terms)
        if name in ("add", "sub") and kind is Int32:
            a, b = terms
            base = self._apply(name, operations.EXACT[name], a.base or a, b.base or b)
            return self._plus(base, a.offset + (b.offset if name == "add" else -b.offset))
        if kind is Float32 and place not in self._exact:
            return self._approximate(node, terms, cell)
        return self._apply(name, operations.EXACT[name], *terms)

    def tanh(self, place: int, cell: Cell) -> Float32:
        """The value of a soft cap's node, over the cap."""
        return operations.fma(self._cap_terms(self.nodes[place], cell).value[1], -0.5, 1.0)

    def _cap_terms(self, node: Node, cell: Cell) -> _Term:
        score, cap = (self._term(x, cell) for x in node.arguments)
        exponent = self._times(score, self._apply("rate", operations.cap_rate, cap))
        return self._apply("cap terms", operations.cap_terms, exponent.base, exponent.factor)

    def _approximate(self, node: Node, terms: list[_Term], cell: Cell) -> _Term:
        """Factors that all scores share are multiplied first, and products are fused with sums."""
        name, varies = node.operation, [variation(self.program.expression, x) for x in node.arguments]
        if name == "soft_cap":
            return self._apply("capped", operations.capped, self._cap_terms(node, cell), terms[1])
        if name == "div" and not varies[1]:
            return self._times(terms[0], self._apply("inverse", operations.inverse, terms[1]))
        if name == "mul" and not all(varies):
            return self._times(*(terms[::-1] if varies[1] else terms))
        for place, own, other in zip(node.arguments, terms, terms[::-1], strict=True):
            if name == "add" and (own.factor or self.nodes[place].operation == "mul"):
                factors = (
                    (own.base, own.factor)
                    if own.factor
                    else (self._term(x, cell) for x in self.nodes[place].arguments)
                )
                return self._apply("fma", operations.fma, *factors, other)
        return self._apply((name, "fast"), operations.FAST[name], *terms)


def _inside(size: Int32, wraps: bool, index: Any) -> Uint32:
    """A negative index counts from the end. What is then outside becomes the last."""
    own = Uint32(ptx.saturate(index) if isinstance(index, Int64) else index)
    return Uint32(cutlass.min(cutlass.min(own, own + Uint32(size)) if wraps else own, Uint32(size - 1)))


def _step(stride: Any, address: Int64, index: Uint32) -> Int64:
    if isinstance(stride, Uint32):
        return ptx.asm("mad.wide.u32 %0, %1, %2, %3;", index, stride, address, returns=[Int64])
    return address + ptx.wide(index, stride)


def _is_zero(x: Any) -> bool:
    return isinstance(x, int) and x == 0


def _product(a: Any, b: Any) -> Any:
    if isinstance(a, int) and a == 1:
        return b
    return a if isinstance(b, int) and b == 1 else a * b


def _held_product(slope: Any, tangent: Any) -> Any:
    """An argument that `relu`, `clamp` or `where` holds still passes nothing on, even at a pole."""
    product = _product(slope, tangent)
    return product if isinstance(tangent, int) else ptx.select(tangent == 0, 0.0, product, Float32)
