"""The list of row tiles that a persistent grid works through. `planner` makes it on the device.

In memory: a header, a copy of each item that is one split of a tile's columns, and then the list.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Constexpr, Int32, Int64

from keen_attn.kernels.attention.schedule.carry import Carry
from keen_attn.kernels.attention.schedule.masks import Mask, Span, hull
from keen_attn.kernels.attention.schedule.problem import Damage, Problem, Sequence
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import ITEM_BYTES, Tiling

ROW_OFFSET = 28  # of an item's `row`, in bytes


@dataclass(frozen=True)
class Item:
    """A tile of rows. Every head works on it separately."""

    sequence: Sequence
    row: Int32
    split: Int32  # or if there is only one, the tile's place in its run
    splits: Int32
    slot: Int32  # where a split's sum goes, or if there is only one, the length of the run
    cost: Int32

    def store(self, space: ptx.Space, address: Any, when: Boolean | None = None) -> None:
        words = [getattr(self.sequence, field.name) for field in dataclasses.fields(Sequence)]
        words += [self.row, self.split, self.splits, self.slot, self.cost]
        for i in range(0, len(words), 4):
            ptx.store(space, address + i * 4, *words[i : i + 4], when=when)

    @staticmethod
    def load(space: ptx.Space, address: Any) -> "Item":
        words = [word for offset in range(0, ITEM_BYTES, 16) for word in ptx.load(space, address + offset, 4)]
        return Item(Sequence(*words[:7]), *words[7:])


@dataclass(frozen=True)
class Redo:
    """Limits a plan to the sequences and heads whose verdict is `least` or more. See `verdicts`."""

    address: Int64  # int32 `[batch, 1 + heads]`: a sequence's highest verdict, then each query head's
    heads: Int32
    least: Constexpr[int]

    def at(self, sequence: Int32, head: Any = -1) -> Int64:
        return self.address + (ptx.wide(sequence, self.heads + 1) + (head + 1)) * 4

    def wants(self, sequence: Int32, head: Any = -1) -> Boolean:
        """With no `head`, whether it wants any."""
        return ptx.load("global", self.at(sequence, head)) >= self.least


@dataclass(frozen=True)
class Plan:
    problem: Problem
    mask: Mask
    address: Int64
    may_split: Boolean | None
    carry: Carry
    redo: Redo | None
    most_decoded: (
        Int32 | None
    )  # if the decoding sweep takes the requests up to this length, and another the rest
    sweep: Constexpr[Tiling]

    @property
    def counter(self) -> Int64:
        """The next piece of work, `item * heads + head`, that no block has taken. Each slice has its own."""
        return self.address + (16 + ptx.slice_index() * 4) if self.sweep.slices > 1 else self.address

    @property
    def heads(self) -> Int32:
        """How many pieces of work each item is."""
        problem, packed = self.problem, self.sweep.packed_heads
        if packed > 1:
            return ptx.divide(problem.heads, problem.group) * ptx.ceil_divide(problem.group, packed)
        return ptx.divide(problem.heads, problem.members) if self.sweep.by_keys else problem.heads

    def totals(self) -> tuple[Int32, Int32]:
        """How many items there are, and how many of them are splits."""
        return ptx.load("global", self.address + 8, 2)

    @property
    def damage_address(self) -> Int64:
        return self.address + 32

    def damage(self) -> Damage:
        return Damage(*ptx.load("global", self.damage_address, 2))

    def split_address(self, slot: Int32) -> Int64:
        return self.address + ptx.wide(slot + 1, ITEM_BYTES)

    def item_address(self, index: Int32) -> Int64:
        """After the splits, of which there is at most one for each block."""
        return self.split_address(self.problem.blocks + index)

    def rows(self, sequence: Sequence) -> tuple[Int32, Int32]:
        """Where the sequence's rows start in their tensor, and how many there are."""
        return (
            (sequence.k_start, sequence.len_k) if self.sweep.by_keys else (sequence.q_start, sequence.len_q)
        )

    def row_span(self, sequence: Sequence, row: Int32) -> Span:
        return row, ptx.least(row + self.sweep.tile_rows, self.rows(sequence)[1])

    def column_spans(self, sequence: Sequence, row: Int32) -> list[Span]:
        """Columns that cover all that the tile at `row` needs."""
        find = self.mask.queries_of if self.sweep.by_keys else self.mask.keys_of
        return find(sequence, self.row_span(sequence, row))

    def column_span(self, sequence: Sequence, row: Int32) -> Span:
        return hull(self.column_spans(sequence, row))
