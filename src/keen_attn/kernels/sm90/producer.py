"""The producer warp: it takes items from the plan, finds the tiles that they need, and has TMA copy them."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.mask_table import MaskTable
from keen_attn.kernels.common.masks import Span
from keen_attn.kernels.common.plan import Item, Plan
from keen_attn.kernels.common.problem import Ints, Sequence
from keen_attn.kernels.sm90.shared import DONE, FIRST, LAST, PARTIAL, Shared, Step
from keen_attn.kernels.sm90.tiles import Source
from keen_attn.kernels.specs import ITEM_BYTES

Operand = tuple[TensorMap, Source]


@dataclass(frozen=True)
class Pages:
    ids: Ints
    id_count: Int32
    first_ids: Ints
    count: Int32
    size_log2: Int32

    def of(self, first_id: Int32, key: Int32) -> Int32:
        index = ptx.least(first_id + (key >> self.size_log2), self.id_count - 1)
        return ptx.clamp(self.ids.at(index), 0, self.count - 1)


@dataclass(frozen=True)
class Producer:
    plan: Plan
    shared: Shared
    table: MaskTable | None
    rows: tuple[Operand, ...]
    columns: tuple[Operand, ...]
    pages: Pages | None  # if so, `columns` is the cache
    beside: tuple[Operand, ...]  # the targets' keys and values, if they are not in the cache

    def column_count(self, sequence: Sequence) -> Int32:
        return sequence.len_q if self.plan.sweep.by_keys else sequence.len_k

    def first_beside(self, sequence: Sequence) -> Int32:
        return sequence.len_k - ptx.least(sequence.num_targets, sequence.len_q)

    def tile_span(self, sequence: Sequence, tile: Int32) -> Span:
        """Keys beside the cache start a new tile, so that each tile has one source."""
        width, limit = self.plan.sweep.tile_columns, self.column_count(sequence)
        start = tile * width
        if self.beside:
            seam = self.first_beside(sequence)
            limit = ptx.select(start < seam, seam, limit)
            start = ptx.select(start < seam, start, start - ptx.ceil_divide(seam, width) * width + seam)
        return start, ptx.least(start + width, limit)

    def tile_of(self, sequence: Sequence, column: Int32) -> Int32:
        width = self.plan.sweep.tile_columns
        if self.beside:
            seam = self.first_beside(sequence)
            column = ptx.select(column < seam, column, column - seam + ptx.ceil_divide(seam, width) * width)
        return ptx.divide(column, width)

    def tile_range(self, item: Item) -> Span:
        start, end = self.plan.column_span(item.sequence, item.row)
        first = self.tile_of(item.sequence, start)
        count = ptx.select(start < end, self.tile_of(item.sequence, end - 1) + 1 - first, 0)
        if self.plan.sweep.outputs != ("out",):
            return first, first + count
        return first + ptx.divide(count * item.part, item.parts), first + ptx.divide(count * (item.part + 1), item.parts)

    def classify(self, item: Item, base: Int32, end: Int32) -> tuple[Int32, Int32]:
        """Of the 32 tiles from `base`, as bit sets: those that are needed, and those that are shown whole."""
        sequence, tile = item.sequence, base + ptx.lane()
        rows, columns = self.plan.row_span(sequence, item.row), self.tile_span(sequence, ptx.least(tile, end - 1))
        queries, keys = (columns, rows) if self.plan.sweep.by_keys else (rows, columns)
        needed, whole = self.plan.mask.classify(sequence, queries, keys)
        if self.table is not None:
            touched, covered = self.table.classify(sequence, queries[0], keys[0])
            needed, whole = needed & touched, whole & covered
        return cute.arch.vote_ballot_sync(needed & (tile < end)), cute.arch.vote_ballot_sync(whole)

    @cute.jit
    def search(self, items: Int32, base: Int32, end: Int32, needed: Int32, whole: Int32) -> tuple[Int32, ...]:
        """Move on until a needed tile is in view, or none is left."""
        while (needed == 0) & (base + 32 < end):
            base += 32
            needed, whole = self.classify(self.shared.item(items), base, end)
        return base, needed, whole

    @cute.jit
    def run(self) -> None:
        plan, shared, sweep = self.plan, self.shared, self.plan.sweep
        cute.arch.griddepcontrol_wait()
        total = plan.totals()[0] * plan.heads
        work, items, steps = ptx.block(), Int32(0), Int32(0)
        while work < total:
            # Asked for now and used after this item, which hides the atomic's latency.
            following = ptx.fetch_add("global", plan.counter, 1, when=ptx.lane() == 0)
            index = ptx.divide(work, plan.heads)
            head = work - index * plan.heads
            if ptx.lane() < ITEM_BYTES // 4:
                word = ptx.load("global", plan.item_address(index) + ptx.lane() * 4)
                ptx.store("shared", shared.item_address(items) + ptx.lane() * 4, word)
            cute.arch.sync_warp()

            first, end = self.tile_range(shared.item(items))
            base, needed, whole = self.search(items, first - 32, end, Int32(0), Int32(0))
            flags = Int32(FIRST)
            while (flags & LAST) == 0:
                # Rows that need nothing get one step of zeros, so that consumers have no special case.
                empty = needed == 0
                bit = ptx.lowest_bit(needed) & 31
                tile = base + bit
                partial = ptx.select(empty | ((whole >> bit) & 1 != 0), 0, PARTIAL)
                base, needed, whole = self.search(items, base, end, needed & (needed - 1), whole)
                # The query heads of a group all add to the same keys.
                group = plan.problem.group if cutlass.const_expr(sweep.by_keys) else Int32(1)
                for member in cutlass.range(group, unroll=1):
                    flags |= partial | ptx.select((needed == 0) & (member == group - 1), LAST, 0)
                    self.send(steps, Step(flags, tile, head * group + member, items), head, empty)
                    flags &= LAST
                    steps += 1
            items += 1
            work = cute.arch.shuffle_sync(following, 0)

        shared.columns[0].acquire(steps)
        with cute.arch.elect_one():
            shared.write_step(steps, Step(Int32(DONE), Int32(0), Int32(0), items))
            shared.columns[0].expect(steps, 0)

    @cute.jit
    def send(self, count: Int32, step: Step, row_head: Int32, empty: Boolean) -> None:
        """Copy one step's operands, in the order in which their buffers come free. `step.column` is a tile."""
        item = self.shared.item(step.item)
        start, end = self.tile_span(item.sequence, step.column)
        start = ptx.select(empty, self.column_count(item.sequence), start)
        valid = ptx.select(empty, 0, end - start)
        note = Step(step.flags, start, step.head, step.item)
        page = self.look_up_pages(item.sequence, start)
        self.send_columns(0, count, note, item.sequence, valid, page)
        if cutlass.const_expr(self.plan.sweep.differentiates):
            self.send_columns(1, count, note, item.sequence, valid, page)
        if step.has(FIRST):
            for operand in cutlass.range_constexpr(len(self.rows) - 1, -1, -1):
                self.send_rows(operand, step.item, item, row_head, empty)
        if cutlass.const_expr(not self.plan.sweep.differentiates):
            self.send_columns(1, count, note, item.sequence, valid, page)

    def look_up_pages(self, sequence: Sequence, start: Int32) -> Any:
        """Lane `i` gets the page of the tile's box `i`."""
        if self.pages is None:
            return None
        first_id = ptx.clamp(self.pages.first_ids.at(sequence.index), 0, self.pages.id_count)
        return self.pages.of(first_id, start + ptx.lane() * self.columns[0][1].box_rows)

    @cute.jit
    def send_rows(self, operand: cutlass.Constexpr[int], count: Int32, item: Item, head: Int32, empty: Boolean) -> None:
        channel, (tensor_map, source) = self.shared.rows[operand], self.rows[operand]
        start, length = self.plan.rows(item.sequence)
        valid = ptx.select(empty, 0, length - item.row)
        channel.acquire(count)
        with cute.arch.elect_one():
            channel.expect(count, channel.stage_bytes)
            tile = self.shared.row_tile(operand, count)
            source.load(tensor_map, tile, channel.full_barrier(count), start + item.row, valid, head)

    @cute.jit
    def send_columns(
        self, operand: cutlass.Constexpr[int], count: Int32, step: Step, sequence: Sequence, valid: Int32, page: Any
    ) -> None:
        channel, (tensor_map, source) = self.shared.columns[operand], self.columns[operand]
        tile, barrier = self.shared.column_tile(operand, count), channel.full_barrier(count)
        by_keys = self.plan.sweep.by_keys
        head = step.head if cutlass.const_expr(by_keys) else ptx.divide(step.head, self.plan.problem.group)
        channel.acquire(count)
        with cute.arch.elect_one():
            if cutlass.const_expr(operand == 0):
                self.shared.write_step(count, step)
            channel.expect(count, channel.stage_bytes)
            if cutlass.const_expr(self.pages is None):
                start = sequence.q_start if cutlass.const_expr(by_keys) else sequence.k_start
                source.load(tensor_map, tile, barrier, start + step.column, valid, head)
        if cutlass.const_expr(self.pages is not None):
            boxes = Int32(tile.rows // source.box_rows)
            if cutlass.const_expr(len(self.beside) > 0):
                beside_map, beside = self.beside[operand]
                if step.column >= self.first_beside(sequence):
                    boxes = Int32(0)
                    with cute.arch.elect_one():
                        row = sequence.q_start + sequence.len_q - sequence.len_k + step.column
                        beside.load(beside_map, tile, barrier, row, valid, head)
            for box in cutlass.range(boxes, unroll=1):
                first = box * source.box_rows
                row = (step.column + first) & ((Int32(1) << self.pages.size_log2) - 1)
                box_page = cute.arch.shuffle_sync(page, box)
                with cute.arch.elect_one():
                    box_tile = tile.take_rows(first, source.box_rows)
                    source.load(tensor_map, box_tile, barrier, row, valid - first, head, box_page)
