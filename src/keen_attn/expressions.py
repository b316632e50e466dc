"""A traced `score_mod`, with any soft cap, bias and `mask_mod`, as a frozen list of operations.

Its text is an operator's argument and part of a kernel's spec, so it holds no tensor and no number. For
`score + slopes[h] * (kv_idx - q_idx)` it is:

    score float32; head int32; table0 float32 1; key int32; query int32; sub int32 3 4; cast float32 5;
    mul float32 2 6; add float32 0 7; modified float32 8

Each node has an operation, the dtype of its result, and the places of the earlier nodes that it takes.

| Operation | Gives |
| --- | --- |
| `score` | The scaled score. It is float32, or float64 for such operands |
| `batch`, `head`, `query`, `key` | Its place, as int32. The last two count from the sequence's start |
| `integerN`, `realN` | Number N of the call's integers or reals |
| `tableN` | An element of captured tensor N, in its dtype, by one int32 or int64 index for each dimension |
| `cast` | Its argument in another dtype |
| `bias` | Its argument: an element of a *dense* bias, a tensor that has every query and key of the call |
| `modified` | Its argument, which replaces the score. An expression has at most one |
| `seen` | Its boolean argument: whether a `BlockMask` shows the score. An expression has at most one |
| `trunc_divide` | `torch.div` with `rounding_mode="trunc"` |
| `soft_cap` | `b * tanh(a / b)` for a number `b` above 0, to within `2 ** -21 * b` |
| Any other | The pointwise operation of that name in `torch.ops.aten` |

A negative index counts from the end, and one that is then outside the tensor reads the last element. So a
dimension of size 1 broadcasts. Only `tableN` and `cast` give, and only `cast` takes, dtypes other than bool,
int32, int64, float32 and float64. An operation's arguments share one dtype, but for the condition of `where`.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

COORDINATES = "batch", "head", "query", "key"
MOST_TABLES = 8
DROPOUT_STEPS = 2**16  # a rate of dropout is a whole number of these

_NUMBERED = "integer", "real", "table"


class Node(NamedTuple):
    operation: str
    dtype: str
    arguments: tuple[int, ...]
    slot: int = 0  # the N of those that have one

    @property
    def is_real(self) -> bool:
        return "float" in self.dtype


@dataclass(frozen=True)
class Expression:
    nodes: tuple[Node, ...]

    def find(self, operation: str) -> list[int]:
        return [place for place, node in enumerate(self.nodes) if node.operation == operation]

    def count(self, operation: str) -> int:
        """How many integers, reals or tables a call gives it."""
        return max((self.nodes[place].slot + 1 for place in self.find(operation)), default=0)

    def sources(self, places: Iterable[int]) -> set[int]:
        """Those nodes, and all that they follow from."""
        found = set(places)
        for place in reversed(range(len(self.nodes))):
            if place in found:
                found.update(self.nodes[place].arguments)
        return found

    def inputs(self, place: int) -> set[str]:
        """Which of `score` and the coordinates a node follows from."""
        return {self.nodes[source].operation for source in self.sources([place])} & {"score", *COORDINATES}


@functools.cache
def parse(text: str) -> Expression:
    nodes = []
    for name, dtype, *arguments in (part.split() for part in text.split(";") if part):
        stem = name.rstrip("0123456789")
        operation, slot = (stem, int(name[len(stem) :])) if stem in _NUMBERED and stem != name else (name, 0)
        nodes.append(Node(operation, dtype, tuple(map(int, arguments)), slot))
    return Expression(tuple(nodes))
