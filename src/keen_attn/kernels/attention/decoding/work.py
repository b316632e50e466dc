"""A piece of decoding work: a few tokens, with up to 16 query heads of one key head.

Those are its *packed rows*, token by token, so that each key is read once for all of them.
"""

from dataclasses import dataclass

from cutlass import Boolean, Int32

from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.device import ptx


class Cleared:
    """All that a softmax forward asks of a `Place`, for rows that are cleared before their first step."""

    @property
    def first(self) -> Boolean:
        return Boolean(False)


@dataclass(frozen=True)
class Work:
    item: Item
    index: Int32  # among the plan's `heads`
    kv_head: Int32
    first_head: Int32
    heads: Int32
    rows: Int32

    @staticmethod
    def of(plan: Plan, item: Item, index: Int32) -> "Work":
        group, most = plan.problem.group, plan.sweep.packed_heads
        parts = ptx.ceil_divide(group, most)
        kv_head = ptx.divide(index, parts)
        first = (index - kv_head * parts) * most
        heads, tokens = (
            ptx.least(group - first, most),
            ptx.least(item.sequence.len_q - item.row, Int32(1) << tokens_log2(plan)),
        )
        return Work(item, index, kv_head, kv_head * group + first, heads, tokens * heads)

    def place(self, row: Int32) -> tuple[Int32, Int32, Boolean]:
        """A packed row's query within the sequence, its head, and whether it exists."""
        token = ptx.divide(row, self.heads)
        return self.item.row + token, self.first_head + row - token * self.heads, row < self.rows

    @property
    def bands_log2(self) -> Int32:
        """Its rows take 1, 2 or 4 bands. Crews that have the same band take turns at the tiles of keys."""
        return bands_log2(self.rows)


def tokens_log2(plan: Plan) -> Int32:
    """Of a tile. It has as many tokens as fit in the crews' bands, so a prompt reads its keys less often."""
    doublings = (Int32(plan.problem.group <= plan.sweep.packed_heads >> i) for i in range(1, 5))
    return sum(doublings, Int32(plan.sweep.tile_rows.bit_length() - 1))


def bands_log2(rows: Int32) -> Int32:
    return Int32(rows > 16) + Int32(rows > 32)
