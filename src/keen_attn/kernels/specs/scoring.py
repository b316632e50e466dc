"""What kernels make of a call's `Scoring`: which expressions they serve, and their arguments."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from keen_attn.expressions import COORDINATES, Expression, Node, parse

OPERATIONS = frozenset(
    """add sub mul div neg abs sign minimum maximum clamp_min clamp_max relu floor_divide trunc_divide
    remainder fmod pow lt le gt ge eq ne bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift
    bitwise_right_shift where tanh exp exp2 log log2 sigmoid sqrt rsqrt floor ceil trunc round
    detach""".split()
)
_OTHERS = frozenset("score integer real table cast bias soft_cap modified seen".split()) | {*COORDINATES}
_DTYPES = frozenset("bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split())

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}  # of a linear operation's arguments
_INDICES = "int32", "int64"


class Changes(NamedTuple):
    """The fields of a `Variant` that follow from a `Scoring`."""

    expression: str = ""
    learned: tuple[int, ...] = ()
    extras: tuple[str, ...] = ()

    def of_pass(self, backward: bool) -> dict[str, Any]:
        """A forward is the same whichever tables learn."""
        return self._replace(learned=self.learned * backward)._asdict()


class Settings(NamedTuple):
    """The first of the numbers that a pass with any `Changes` takes after its `Numbers`.

    Then come the expression's integers, and for each table its sizes and its strides in bytes. A table that
    learns adds the strides of its gradient's fp32 sums, how many copies of those there are, and their pitch.
    """

    dropout: Any
    block_queries: Any
    block_keys: Any
    most_queries: Any
    most_keys: Any


@functools.cache
def lacking(text: str) -> tuple[str, ...]:
    """What an expression needs that the kernels do not have."""
    nodes = parse(text).nodes
    names = [node.operation for node in nodes if node.operation not in OPERATIONS | _OTHERS]
    names += ["pow of integers" for node in nodes if node.operation == "pow" and not node.is_real]
    return tuple(dict.fromkeys(names + [node.dtype for node in nodes if node.dtype not in _DTYPES]))


def numbered(expression: Expression, operation: str) -> list[Node]:
    """A node for each of its tables, integers or reals."""
    found = {node.slot: node for node in expression.nodes if node.operation == operation}
    return [found[slot] for slot in range(len(found))]


def variation(expression: Expression, place: int) -> int:
    """0 for a node that is the same in all the scores of a step, and more the more it follows from."""
    return len(expression.inputs(place) - {"batch", "head"})


@functools.cache
def narrow_axes(text: str) -> frozenset[tuple[int, int]]:
    """The tables and axes whose index varies within a step. Kernels take their strides as 32 bits."""
    expression = parse(text)
    reads = (expression.nodes[place] for place in expression.find("table"))
    return frozenset(
        (node.slot, axis)
        for node in reads
        for axis, x in enumerate(node.arguments)
        if variation(expression, x)
    )


@functools.cache
def bends(text: str) -> bool:
    """Whether an expression does more to a score than add to it, so that its slope may differ from 1."""
    expression = parse(text)

    def adds(place: int) -> bool:
        node = expression.nodes[place]
        paths = [x for x in node.arguments if "score" in expression.inputs(x)]
        if node.operation in ("modified", "add") or (
            node.operation == "sub" and paths[:1] == [*node.arguments[:1]]
        ):
            return len(paths) == 1 and adds(paths[0])
        return node.operation == "score"

    return not all(map(adds, expression.find("modified")))


@functools.cache
def is_cap(expression: Expression) -> bool:
    """Whether all that it does to a score is a modest soft cap."""
    nodes = expression.nodes
    return any(nodes[nodes[x].arguments[0]].operation == "soft_cap" for x in expression.find("modified"))


@functools.cache
def bias_read(expression: Expression) -> int | None:
    """The node that reads a dense bias, if the expression has one and does not also capture that tensor."""
    for place in expression.find("bias"):
        (read,) = (x for x in expression.sources([place]) if expression.nodes[x].operation == "table")
        slot = expression.nodes[read].slot
        readers = [x for x in expression.find("table") if expression.nodes[x].slot == slot]
        chain = {x for x in expression.sources([place]) if read <= x < place}
        users = [x for node in expression.nodes for x in node.arguments if x in chain]
        if readers == [read] and len(users) == len(chain):
            return read
    return None


def bias_slot(text: str) -> int | None:
    """Which table that is."""
    read = bias_read(expression := parse(text))
    return None if read is None else expression.nodes[read].slot


def is_linear(expression: Expression, places: Iterable[int]) -> bool:
    """Whether those nodes are sums and differences of coordinates and integers."""
    nodes = (expression.nodes[x] for x in expression.sources(places))
    return all(x.operation in (*COORDINATES, "integer", *_SIGNS) and x.dtype in _INDICES for x in nodes)


@functools.cache
def by_distance(expression: Expression) -> frozenset[int]:
    """The nodes that follow from the query and the key, but only through their difference."""
    rises: list[Any] = []  # of each node when the query and the key both rise by 1, or None if that varies
    for node in expression.nodes:
        name, own = node.operation, [rises[x] for x in node.arguments]
        if name == "score" or None in own:
            rises.append(None)
        elif name in _SIGNS and node.dtype in _INDICES:
            rises.append(sum(sign * x for sign, x in zip(_SIGNS[name], own, strict=True)))
        elif not any(own) or (name in ("lt", "le", "gt", "ge", "eq", "ne") and own[0] == own[1]):
            rises.append(int(name in ("query", "key")))
        else:
            rises.append(None)
    level = (place for place, rise in enumerate(rises) if rise == 0)
    return frozenset(place for place in level if {"query", "key"} <= expression.inputs(place))


@functools.cache
def distance_indices(text: str) -> dict[int, tuple[int, int]]:
    """The tables that are read once, by a sum of the distance and integers: its axis, and its node."""
    expression, found = parse(text), {}
    slots, level = [expression.nodes[x].slot for x in expression.find("table")], by_distance(expression)
    for node in (expression.nodes[x] for x in expression.find("table") if x in level):
        indices = enumerate(node.arguments)
        own = [(axis, x) for axis, x in indices if x in level and expression.inputs(x) == {"query", "key"}]
        if own and slots.count(node.slot) == 1 and is_linear(expression, node.arguments):
            found[node.slot] = own[0]
    return found


def index_at(expression: Expression, place: int, integers: Sequence[int], distance: int) -> int:
    """The value of such a node where the key less the query is `distance`."""
    values: dict[int, int] = {}
    for own in sorted(expression.sources([place])):
        name, _, arguments, slot = expression.nodes[own]
        if name in _SIGNS:
            values[own] = sum(sign * values[x] for sign, x in zip(_SIGNS[name], arguments, strict=True))
        else:
            values[own] = integers[slot] if name == "integer" else distance * (name == "key")
    return values[place]


def anchored_slots(text: str) -> set[int]:
    """The tables that the anchored backward can learn. In others, the error of a row's delta may add up."""
    dense = bias_slot(text)
    return set() if bends(text) else {*distance_indices(text), *([] if dense is None else [dense])}


@functools.cache
def address_names(changes: Changes) -> tuple[str, ...]:
    """Of what a pass takes after its `Addresses`. The launcher makes `sumsN` and `pulls`."""
    tables = range(parse(changes.expression).count("table"))
    names = [f"table{slot}" for slot in tables] + [f"sums{slot}" for slot in changes.learned]
    names += [f"dtable{slot}" for slot in changes.learned if slot == bias_slot(changes.expression)]
    of_extras = {
        "dropout": ("seed",),
        "sink": ("sink", "pulls"),
        "lse": ("lse", "dlse"),
        "scales": ("k_scales", "v_scales"),
    }
    return (*names, *(name for extra in changes.extras for name in of_extras[extra]))


def number_count(changes: Changes) -> int:
    if not any(changes):
        return 0
    expression = parse(changes.expression)
    ranks = [len(node.arguments) for node in numbered(expression, "table")]
    of_tables = 2 * sum(ranks) + sum(ranks[slot] + 2 for slot in changes.learned)
    return len(Settings._fields) + expression.count("integer") + of_tables


BIAS_KEYS, BIAS_QUERIES = 16, 128  # the sums of a dense bias's gradient are padded to multiples of these
SINK_PARTS = 32  # each head's gradient of its sink is summed by this many blocks
