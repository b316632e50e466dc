"""What follows from the distance between a query and a key, and so is the same along each diagonal.

A warp's 16 rows by 128 columns have 143 diagonals, and each thread's scores lie on 34 of them. So the lanes
share out the diagonals, and pass values and gradients to each other by shuffles.
"""

import functools

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.expressions import Expression
from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates, Evaluation, Program
from keen_attn.kernels.attention.scoring.learning import Learning
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling
from keen_attn.kernels.specs.scoring import by_distance

# A *window* has 32 diagonals, one in each lane. That covers 8 rows by this many columns.
_WINDOW_STEP = 24


@functools.cache
def shared_nodes(expression: Expression) -> tuple[int, ...]:
    """The fp32 nodes `by_distance` that the rest of a modified score takes, if they read a table by it.

    Mere arithmetic, such as ALiBi's, is cheaper than a shuffle.
    """
    nodes, own = expression.nodes, by_distance(expression)
    taken = {
        x for user in expression.sources(expression.find("modified")) - own for x in nodes[user].arguments
    }
    reads = own.intersection(expression.find("table"))
    return tuple(
        x for x in sorted(taken & own) if nodes[x].dtype == "float32" and reads & expression.sources([x])
    )


def _diagonal(cell: Cell, sweep: Tiling) -> int:
    """Its column less its row."""
    return cell.query - cell.key if sweep.by_keys else cell.key - cell.query


def _cell(diagonal: int, sweep: Tiling) -> Cell:
    return Cell(diagonal, 0) if sweep.by_keys else Cell(0, diagonal)


def _first_diagonal() -> Int32:
    """That of the thread's first score, less the warp's: from -7 to 6."""
    return (ptx.lane() & 3) * 2 - (ptx.lane() >> 2)


def _evaluation_on(diagonal: Int32, program: Program, origin: Coordinates, sweep: Tiling) -> Evaluation:
    """Its cells count from that diagonal of the warp's."""
    side = "query" if sweep.by_keys else "key"
    return Evaluation(
        program, origin._replace(**{side: getattr(origin, side) + diagonal - _first_diagonal()})
    )


class Windows:
    """The values of the `shared_nodes` in a warp's step. Each lane finds one of each window."""

    def __init__(self, program: Program, origin: Coordinates, sweep: Tiling) -> None:
        evaluation = _evaluation_on(ptx.lane() - 15, program, origin, sweep)
        cells = [_cell(x, sweep) for x in range(0, sweep.tile_columns + 1, _WINDOW_STEP)]
        self.sweep, self.nodes = sweep, shared_nodes(program.expression)
        self.values = {x: [evaluation.value(x, cell) for cell in cells] for x in self.nodes}
        self.fetched: dict[tuple[int, int], Float32] = {}

    def at(self, node: int, cell: Cell) -> Float32:
        if (key := (node, _diagonal(cell, self.sweep))) not in self.fetched:
            window, place = divmod(key[1] + 8, _WINDOW_STEP)
            self.fetched[key] = cute.arch.shuffle_sync(
                self.values[node][window], _first_diagonal() + place + 7
            )
        return self.fetched[key]


class DiagonalLearning:
    """As `Learning`, for a node that reads a table `by_distance`. A warp adds once for each diagonal."""

    def __init__(
        self, evaluation: Evaluation, place: int, unit: Float32, counts: Boolean | None, sweep: Tiling
    ) -> None:
        self.evaluation, self.place, self.unit, self.counts, self.sweep = (
            evaluation,
            place,
            unit,
            counts,
            sweep,
        )
        self.sums: dict[int, Float32] = {}  # of the thread's own diagonals

    def add(self, gradient: Float32, i: int, cell: Cell) -> None:
        diagonal = _diagonal(cell, self.sweep)
        self.sums[diagonal] = self.sums[diagonal] + gradient if diagonal in self.sums else gradient

    def close(self) -> None:
        lane, first = ptx.lane(), _first_diagonal()
        # The odd columns of the next row lie on the diagonals of this row's even ones.
        pairs = zip(self._aligned(0), self._aligned(1), strict=True)
        sums = [even + cute.arch.shuffle_sync(odd, (lane + 4) & 31) for even, odd in pairs]
        # Four lanes now have the same diagonals. Each of two trades leaves a lane half of its own.
        sums = _trade(sums, lane & 1 != 0, (lane + 9 - (lane & 1) * 18) & 31)
        sums = _trade(sums, lane & 2 != 0, lane ^ 18)
        diagonal, whole = (lane & 3) * 8 - 16 + (first & 7), self.evaluation
        evaluation = _evaluation_on(diagonal, whole.program, whole.origin, self.sweep)
        learning = Learning(evaluation, self.place, self.unit, self.counts)
        for i, total in enumerate(sums):
            learning.add(total, i, _cell(i * 32, self.sweep))
        learning.close()

    def _aligned(self, odd: int) -> list[Float32]:
        """The sums of the even or the odd columns, one for each eight of the warp's diagonals from -16 on."""
        is_behind = _first_diagonal() + odd < 0
        return [
            ptx.select(is_behind, self.sums.get(x + 8, 0.0), self.sums.get(x, 0.0), Float32)
            for x in range(odd - 16, self.sweep.tile_columns, 8)
        ]


def _trade(sums: list[Float32], keeps_odd: Boolean, partner: Int32) -> list[Float32]:
    return [
        ptx.select(keeps_odd, odd, even, Float32)
        + cute.arch.shuffle_sync(ptx.select(keeps_odd, even, odd, Float32), partner)
        for even, odd in zip(sums[::2], [*sums[1::2], 0.0], strict=False)
    ]
