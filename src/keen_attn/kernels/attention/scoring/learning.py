"""Adding up the gradient of a captured tensor. Scores that read the same element share an atomic addition."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int64

from keen_attn.kernels.attention.scoring.evaluation import Cell, Evaluation, Strided
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.scoring import is_linear

_REACH = 6  # a thread's scores in one row, column or diagonal are at most this far apart in its order


class Learning:
    """For one node that reads a table, during one step.

    Scores that must read the same element are summed first. Where an index is more than a sum of coordinates,
    as a bucket's number is, runs of equal addresses are also summed, in the thread and then in the warp.
    """

    def __init__(self, evaluation: Evaluation, place: int, unit: Float32, counts: Boolean | None) -> None:
        """`unit` multiplies the gradients. Of several warps with the same scores, one `counts` them."""
        self.evaluation, self.place, self.unit, self.counts = evaluation, place, unit, counts
        expression, node = evaluation.program.expression, evaluation.nodes[place]
        table = evaluation.program.tables[node.slot]
        assert table.sums is not None
        copy = ptx.block() - ptx.divide(ptx.block(), table.copies) * table.copies
        self.sums = Strided(table.sums.address + ptx.wide(copy, table.pitch), table.sums.strides)
        self.has_runs = not (
            is_linear(expression, node.arguments) and expression.inputs(place) & {"query", "key"}
        )
        self.pending: dict[Any, tuple[Float32, int]] = {}  # for each address: a sum, and its latest score
        self.run: tuple[Int64, Float32] | None = None

    def add(self, gradient: Float32, i: int, cell: Cell) -> None:
        address = self.evaluation.element(self.place, cell, self.sums)
        self.pending[address] = (
            gradient + self.pending[address][0] if address in self.pending else gradient,
            i,
        )
        self._send([x for x, (_, latest) in self.pending.items() if latest <= i - _REACH])

    def close(self) -> None:
        self._send(list(self.pending))
        if self.run is not None:
            address, own = self.run
            shared = cute.arch.vote_all_sync(address == cute.arch.shuffle_sync(address, 0))
            total = ptx.sum_lanes(own)
            self._add(address, ptx.select(shared, total, own, Float32), ~shared | (ptx.lane() == 0))

    def _send(self, addresses: list[Any]) -> None:
        for term in addresses:
            address, total = term.value, self.pending.pop(term)[0]
            if not self.has_runs:
                self._add(address, total, None)
            elif self.run is not None:
                ends = self.run[0] != address
                self._add(*self.run, ends)
                total += ptx.select(ends, 0.0, self.run[1], Float32)
            self.run = (address, total) if self.has_runs else None

    def _add(self, address: Int64, total: Float32, when: Boolean | None) -> None:
        """Without a condition, hidden scores add their zeros. The assembler would make a branch of one."""
        if self.counts is not None:
            when = self.counts if when is None else when & self.counts
        ptx.asm("red.global.add.f32 [%0], %1;", address, total * self.unit, when=when)
