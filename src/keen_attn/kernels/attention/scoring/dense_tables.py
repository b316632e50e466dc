"""Reading a *dense* table, such as a bias: one with an axis for the queries and another for the keys.

It seldom fits in L2, and each warp's load of it touches up to eight lines, which take a cycle each.
"""

import cutlass.cute as cute
from cutlass import Boolean, Int32

from keen_attn.expressions import COORDINATES, Expression
from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates, Evaluation, Program
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling


def _axes(expression: Expression, read: int) -> list[str]:
    return [expression.nodes[x].operation for x in expression.nodes[read].arguments]


def _reads(expression: Expression) -> list[int]:
    reads = (x for x in expression.find("table") if "score" not in expression.inputs(x))
    return [x for x in reads if {"query", "key"} <= {*_axes(expression, x)}]


def prefetch(program: Program, origin: Coordinates, sweep: Tiling) -> None:
    """For a warpgroup: ask L2 for what the next tile of columns would read, a line for each thread."""
    lane, columns = ptx.lane(), sweep.tile_columns
    further = columns - (lane & 3) * 2
    if sweep.by_keys:
        origin = origin._replace(query=origin.query + further + (ptx.thread() & (columns - 1)))
    else:
        key = origin.key + further + (lane & 2) * (columns // 4)
        origin = origin._replace(query=origin.query + (lane & 1) * 8, key=key)
    for read in _reads(program.expression):
        table = program.tables[program.expression.nodes[read].slot].values
        ptx.asm(
            "prefetch.global.L2 [%0];", Evaluation(program, origin).element(read, Cell(0, 0), table).value
        )


def pairable(expression: Expression) -> list[int]:
    """The nodes that read 16-bit values by coordinates alone, with the keys on the last axis."""
    reads = (x for x in _reads(expression) if expression.nodes[x].dtype in ("float16", "bfloat16"))
    others = {*COORDINATES} - {"key"}
    return [x for x in reads if {*_axes(expression, x)[:-1]} <= others]


def in_pairs(program: Program, origin: Coordinates, sweep: Tiling) -> Boolean:
    """For a warp whose rows are queries: whether each two of its keys are a word of every such table."""
    wrong, end = origin.key & 1, origin.key - (ptx.lane() & 3) * 2 + sweep.tile_columns
    for read in pairable(program.expression):
        table = program.tables[program.expression.nodes[read].slot]
        *strides, last = table.values.strides
        for step in (table.values.address, *strides):
            wrong |= Int32(step) & 3
        wrong |= Int32((last != 2) | (end > table.sizes[-1]))
    return cute.arch.vote_all_sync(wrong == 0)
