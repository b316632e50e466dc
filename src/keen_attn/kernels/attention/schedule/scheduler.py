"""The scheduler warp: it takes items from the plan, and turns each into the steps that its mask needs."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from keen_attn.kernels.attention.schedule.plan import ROW_OFFSET, Item
from keen_attn.kernels.attention.schedule.stream import DONE, FIRST, LAST, LOADS, STORES, Step, Stream
from keen_attn.kernels.attention.schedule.walk import Walk
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import ITEM_BYTES

# Taking work costs two trips to L2, which an item of this many columns is too short to hide. After such
# items work is taken early, and otherwise as late as possible, which balances the blocks best.
_SHORT = 384


@dataclass(frozen=True)
class Scheduler(Walk):
    stream: Stream

    def item(self, place: Int32) -> Item:
        return self.stream.item(place)

    @cute.jit
    def run(self) -> None:
        work, claim, claimed = ptx.block(), Int32(0), Boolean(False)
        items, steps = Int32(0), Int32(0)
        # A plan has room for an item for each block, so the first copy need not wait for the total.
        head = self.fetch(items, work, work + 1)
        total = self.plan.totals()[0] * self.plan.heads
        while work < total:
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_warp()
            head = self.reorder(items, head)
            wanted = self.wants(items, head)
            short = (self.stream.item(items).cost <= _SHORT) & wanted
            following, later = head, items + Int32(wanted)
            if short:
                work, claim = self.take(claim, claimed, True)
                following = self.fetch(later, work, total)
            if wanted:
                steps = self.walk(items, head, steps)
            if not short:
                work, claim = self.take(claim, claimed, False)
                following = self.fetch(later, work, total)
            head, claimed, items = following, short, later

        cute.arch.cp_async_wait_group(0)
        done = Step(Int32(DONE), items, *[Int32(0)] * 4)
        with cute.arch.elect_one():
            self.stream.write(steps + 1, done)
        self.publish(steps, done)

    def wants(self, items: Int32, head: Int32) -> Boolean:
        """Work that is not wanted gets no steps, and the next takes its place in the stream."""
        plan = self.plan
        if plan.redo is None:
            return Boolean(True)
        sequence = self.stream.item(items).sequence.index
        cute.arch.sync_warp()
        return plan.redo.wants(sequence, head * plan.problem.members if plan.sweep.by_keys else head)

    @cute.jit
    def take(self, claim: Int32, claimed: Boolean, again: cutlass.Constexpr[bool]) -> tuple[Int32, Int32]:
        """The next piece of work, and if asked `again`, lane 0's pending claim to the one after."""
        if not claimed:
            claim = ptx.take_ticket(self.plan.counter, when=ptx.lane() == 0)
        work = cute.arch.shuffle_sync(claim, 0)
        if cutlass.const_expr(again):
            claim = ptx.take_ticket(self.plan.counter, when=ptx.lane() == 0)
        return work, claim

    def fetch(self, items: Int32, work: Int32, total: Int32) -> Int32:
        """Start copying the work's item into the stream, and return its head."""
        index, offset = ptx.divide(work, self.plan.heads), ptx.lane() * 16
        head = work - index * self.plan.heads
        if self.plan.sweep.head_by_head:
            count, turns = self.plan.totals()[0], self.goes_head_by_head()
            lap = ptx.divide(work, ptx.most(count, 1))
            index, head = ptx.select(turns, work - lap * count, index), ptx.select(turns, lap, head)
        ptx.asm(
            "cp.async.cg.shared.global [%0], [%1], 16;",
            self.stream.item_address(items) + offset,
            self.plan.item_address(index) + offset,
            when=(offset < ITEM_BYTES) & (work < total),
        )
        cute.arch.cp_async_commit_group()
        return head

    def goes_head_by_head(self) -> Boolean:
        """Only if one head's items nearly fill the grid, or else the last head would leave it idle."""
        problem = self.plan.problem
        return (problem.batch > 1) & (self.plan.totals()[0] * 2 >= problem.blocks)

    @cute.jit
    def reorder(self, items: Int32, head: Int32) -> Int32:
        item = self.stream.item(items)
        has_run = (item.splits == 1) & (item.slot > 1)
        if cutlass.const_expr(self.plan.sweep.head_by_head):
            has_run &= ~self.goes_head_by_head()
        if has_run:
            head, row = self.in_run(item, head)
            cute.arch.sync_warp()
            ptx.store("shared", self.stream.item_address(items) + ROW_OFFSET, row, when=ptx.lane() == 0)
            cute.arch.sync_warp()
        return head

    @cute.jit
    def publish(self, count: Int32, step: Step) -> None:
        """Every lane arrives, since several have copied the item."""
        self.stream.channel.acquire(count)
        with cute.arch.elect_one():
            self.stream.write(count, step)
        self.stream.channel.expect(count, 0)

    @cute.jit
    def walk(self, items: Int32, head: Int32, steps: Int32) -> Int32:
        """Publish one item's steps, and return the new count."""
        problem = self.plan.problem
        # By keys, the query heads of a group take turns, since they all add to the same rows.
        members = problem.members if cutlass.const_expr(self.plan.sweep.by_keys) else Int32(1)
        kv_head = ptx.divide(head * members, problem.group)
        first, end = self.tile_range(self.stream.item(items))
        heads = head * members, (head + 1) * members
        base, needed, whole = self.search(items, heads, first - 32, end, Int32(0), Int32(0))
        flags, before = Int32(FIRST), steps
        while (flags & LAST) == 0:
            start, valid, partial = self.first_needed(items, base, needed, whole)
            base, needed, whole = self.search(items, heads, base, end, needed & (needed - 1), whole)
            for member in cutlass.range(members, unroll=1):
                flags |= partial | ptx.select((needed == 0) & (member == members - 1), LAST, 0)
                flags |= self.carry_flags(steps - before, flags & LAST != 0)
                self.publish(steps, Step(flags, items, start, head * members + member, kv_head, valid))
                flags &= LAST
                steps += 1
        return steps

    def carry_flags(self, steps: Int32, last: Boolean) -> Int32:
        """For the step after so many. The last one adds to the whole sum, which costs it no precision."""
        ends_chunk = self.plan.carry.ends_chunk(steps)
        loads = (ends_chunk | last) & self.plan.carry.holds_sums(steps)
        return ptx.select(loads, LOADS, 0) | ptx.select(ends_chunk & ~last, STORES, 0)
