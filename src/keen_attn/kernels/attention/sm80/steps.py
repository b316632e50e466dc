"""The steps of an item. No registers are left for a scheduler warp, so every warp finds them for itself.

What lasts for a whole item is read from shared memory at each use. The compiler would otherwise keep it in
registers, with every address that follows from it.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32

from keen_attn.kernels.attention.schedule.plan import Item
from keen_attn.kernels.attention.schedule.stream import DONE, FIRST, FLAG_BITS
from keen_attn.kernels.attention.schedule.walk import Walk
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80.tiles import await_copies
from keen_attn.kernels.specs.attention import ITEM_BYTES

# After the item: its first query head, its key head, the end of its tiles, and the next piece of work.
_HEADS, _END, _WORK = ITEM_BYTES, ITEM_BYTES + 8, ITEM_BYTES + 12


@dataclass(frozen=True)
class Cursor:
    base: Int32  # the first of the 32 tiles in view
    needed: Int32  # a bit for the present one, and for each that is still to come
    whole: Int32
    member: Int32  # by keys, the query heads of a group take turns at each tile


@dataclass(frozen=True)
class Step:
    word: Int32  # the flags of `schedule/stream.py`, and above them `valid`
    column: Int32
    member: Int32

    @property
    def valid(self) -> Int32:
        """How many columns exist."""
        return self.word >> FLAG_BITS

    def has(self, flag: int) -> Boolean:
        return self.word & flag != 0


@dataclass(frozen=True)
class Steps(Walk):
    address: Int32

    def item(self, place: Int32 | None = None) -> Item:
        return Item.load("shared", self.address)

    def heads(self, step: Step | None = None) -> tuple[Int32, Int32]:
        """Of the queries, and of the keys."""
        head, kv_head = ptx.load("shared", self.address + _HEADS, 2)
        return head if step is None or not self.plan.sweep.by_keys else head + step.member, kv_head

    @property
    def members(self) -> Int32:
        return self.plan.problem.group if self.plan.sweep.by_keys else Int32(1)

    def open(self, work: Int32) -> tuple[Cursor, Step]:
        """For the whole block: begin an item, at its first step."""
        plan, index, leads = self.plan, ptx.divide(work, self.plan.heads), ptx.thread() == 0
        head, item = self.placed(Item.load("global", plan.item_address(index)), work - index * plan.heads)
        group = plan.problem.group
        heads = (head * group, head) if plan.sweep.by_keys else (head, ptx.divide(head, group))
        first, end = self.tile_range(item)
        item.store("shared", self.address, when=leads)
        ptx.store("shared", self.address + _HEADS, *heads, when=leads)
        ptx.store("shared", self.address + _END, end, when=leads)
        cute.arch.sync_threads()
        cursor = self._settle(Cursor(first - 32, Int32(0), Int32(0), Int32(0)))
        return cursor, self._step(cursor, Int32(FIRST))

    def advance(self, at: Cursor) -> Cursor:
        moves = at.member + 1 == self.members
        needed = ptx.select(moves, at.needed & (at.needed - 1), at.needed)
        return self._settle(Cursor(at.base, needed, at.whole, ptx.select(moves, 0, at.member + 1)))

    def step(self, at: Cursor) -> Step:
        """After the last step comes one without columns, which is `DONE`."""
        return self._step(at, ptx.select(at.needed == 0, DONE, 0))

    def claim(self) -> Int32:
        """Ask for more work. Thread 0 gets the answer, which takes a trip to L2."""
        return ptx.take_ticket(self.plan.counter, when=ptx.thread() == 0)

    def close(self, claim: Int32) -> Int32:
        """For the whole block: leave the item, and learn the next piece of work."""
        ptx.store("shared", self.address + _WORK, claim, when=ptx.thread() == 0)
        await_copies()  # the last step has copied zeros, for the one that is `DONE`
        return ptx.load("shared", self.address + _WORK)

    @cute.jit
    def _settle(self, at: Cursor) -> Cursor:
        base, needed, whole = at.base, at.needed, at.whole
        if needed == 0:
            head, end = self.heads()[0], ptx.load("shared", self.address + _END)
            base, needed, whole = self.search(
                self.address, (head, head + self.members), base, end, needed, whole
            )
        return Cursor(base, needed, whole, at.member)

    def _step(self, at: Cursor, flags: Int32) -> Step:
        column, valid, partial = self.first_needed(self.address, at.base, at.needed, at.whole)
        return Step(flags | partial | valid << FLAG_BITS, column, at.member)
