"""The table that leads from a sequence's keys to their pages. It may hold anything."""

from dataclasses import dataclass

from cutlass import Int32

from keen_attn.kernels.attention.schedule.problem import Ints, Sequence
from keen_attn.kernels.device import ptx


@dataclass(frozen=True)
class Pages:
    ids: Ints  # with an entry even if there are none
    id_count: Int32
    first_ids: Ints
    count: Int32
    size_log2: Int32

    def of(self, sequence: Sequence, key: Int32) -> Int32:
        first_id = ptx.clamp(self.first_ids.at(sequence.index), 0, self.id_count)
        index = ptx.least(first_id + (key >> self.size_log2), ptx.most(self.id_count, 1) - 1)
        return ptx.clamp(self.ids.at(index), 0, self.count - 1)
