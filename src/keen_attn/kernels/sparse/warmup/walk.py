"""What the warm-up's kernels share: a block that walks through products of 128 rows and a tile of columns.

A `Walk` says which rows and columns each step has, and what becomes of their scores. Its family's `Feed`
loads and multiplies them. In both families the first eight warps have 16 rows each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.weights.row_registers import half_of
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.sparse.warmup.slab import Slab
from keen_attn.kernels.specs.warmup import WarmupSpec

THREADS = 256

# From a step and its scores to left operands, as words.
Weigh = Callable[[Int32, cute.Tensor], list[list[Int32]]]


class Box(NamedTuple):
    """A tile of one head. Rows past the `valid` ones are not read, and become zeros."""

    row: Int32
    valid: Int32
    head: Int32


@dataclass(frozen=True)
class Call:
    slab: Slab
    rows: GlobalTensor
    columns: GlobalTensor
    heads: Int32  # of the queries
    group: Int32  # how many of them share a head of the keys
    backward: Int32
    factor: Float32  # from attention's score to an exponent of 2; above 0
    index_factor: Float32  # the same of the indexer's, with any sign
    weights: Int64  # fp32: a factor for each query and head of the indexer
    out: Int64
    spec: Constexpr[WarmupSpec]


class Feed(Protocol):
    """A walk calls either `scores` for each step in turn, or `sum_products` once."""

    def scores(self, step: Int32) -> cute.Tensor:
        """`rows @ columns.T`."""

    def sum_products(self, held: list[Int32], weigh: Weigh) -> cute.Tensor:
        """With the rows `held`: the sum of `operand @ columns` over all steps and their operands."""


class Walk(Protocol):
    steps: Int32  # a block with none does nothing

    def __init__(self, call: Call) -> None: ...

    @staticmethod
    def blocks(call: Call) -> Int32: ...

    def boxes(self, step: Int32) -> tuple[Box | None, Box]:
        """The rows, unless they are held, and the columns."""

    def run(self, feed: Feed) -> None: ...


def own_rows() -> list[Int32]:
    return [(ptx.thread() >> 5) * 16 + (ptx.lane() >> 2) + 8 * half for half in range(2)]


def own_column() -> Int32:
    """The thread's first. Element `i` of an accumulator is `further(i)` columns on."""
    return (ptx.lane() & 3) * 2


def further(i: int) -> int:
    return i // 4 * 8 + i % 2


def hide(values: cute.Tensor, key: Int32, ranges: list[tuple[Int32, Int32]], filling: float) -> None:
    """Fill what lies outside the ranges of the thread's rows, in a tile that starts at `key`."""
    own = [[bound - key - own_column() for bound in bounds] for bounds in ranges]
    for i in range(cute.size(values)):
        start, end = own[half_of(i)]
        values[i] = ptx.select((start <= further(i)) & (end > further(i)), values[i], filling, Float32)


@cute.jit
def repeat(count: Int32, visit: Constexpr[Callable[[Int32], None]]) -> None:
    for step in cutlass.range(count, unroll=1):
        visit(step)
