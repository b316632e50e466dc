"""The table that leads from a sequence's keys to their pages. It may hold anything."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from keen_attn.kernels.attention.schedule.problem import Ints, Sequence
from keen_attn.kernels.device import ptx


@dataclass(frozen=True)
class Pages:
    ids: Ints  # with an entry even if there are none
    id_count: Int32
    first_ids: Ints
    count: Int32
    size_log2: Int32
    left: Int32 | None  # a window's reach, if the pages that lie behind it may have been freed

    def first_in_use(self, len_q: Int32, len_k: Int32) -> Int32:
        """The place among a sequence's pages of the first that a query sees."""
        return Int32(0) if self.left is None else ptx.most(len_k - len_q - self.left, 0) >> self.size_log2

    def in_use(self, sequence: Sequence, key: Int32) -> Boolean:
        if self.left is None:
            return Boolean(True)
        return key >> self.size_log2 >= self.first_in_use(sequence.len_q, sequence.len_k)

    def row_of(self, sequence: Sequence) -> Int64:
        """The address of its first id, or 0 if there is no table."""
        address = self.ids.address + ptx.wide(self.first_ids.at(sequence.index), self.ids.step & -2)
        return ptx.select(self.ids.address == 0, 0, address, Int64)

    def of(self, sequence: Sequence, key: Int32) -> Int32:
        first_id = ptx.clamp(self.first_ids.at(sequence.index), 0, self.id_count)
        index = ptx.least(first_id + (key >> self.size_log2), ptx.most(self.id_count, 1) - 1)
        return ptx.clamp(self.ids.at(index), 0, self.count - 1)
