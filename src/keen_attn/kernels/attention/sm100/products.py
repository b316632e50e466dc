"""The warp that starts all products, which the tensor cores then run in that order.

When a job's weights are ready it adds them to the sums, and finds the scores of the job after the next in the
same buffer. The compute warps have read an item's sums before they give it the next item's first weights.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from keen_attn.kernels.attention.schedule.stream import DONE, FIRST, LAST, Cue
from keen_attn.kernels.attention.sm100.shared import Shared
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm100 import memory


@dataclass(frozen=True)
class Products:
    shared: Shared
    base: Int32  # of tensor memory

    @cute.jit
    def run(self) -> None:
        parts, count = self.shared.sweep.row_parts, Int32(0)
        for job in cutlass.range_constexpr(2):
            self.begin(Int32(job // parts), job % parts)
        step = self.shared.stream.cue(count)
        while not step.has(DONE):
            for part in cutlass.range_constexpr(parts):
                self.add(step, count, part)
                self.begin(count + 2 // parts, part)
            count += 1
            step = self.shared.stream.cue(count)

    @cute.jit
    def begin(self, count: Int32, part: Constexpr[int]) -> None:
        """The warp's own arrival passes on what it has seen arrive: the step, and its row statistics."""
        shared, job = self.shared, count * self.shared.sweep.row_parts + part
        if cutlass.const_expr(part == 0):
            shared.columns[0].wait(count)
        step = shared.stream.cue(count)
        if step.has(DONE):
            self.publish(job)
        else:
            self.score(step, count, part)
        self.publish(job)

    def publish(self, job: Int32) -> None:
        cute.arch.sync_warp()
        self.shared.scores.publish(job, when=ptx.lane() == 0)

    def score(self, step: Cue, count: Int32, part: int) -> None:
        shared, sweep = self.shared, self.shared.sweep
        job, use = count * sweep.row_parts + part, step.item * sweep.row_parts + part
        for i, rows in enumerate(shared.rows):
            self.open_rows(step, i, use)
            if i == 1:
                shared.columns[1].wait(count)
                if sweep.shares_gradients:
                    shared.gradients.acquire(job)
            memory.after_barrier()
            scores, copy = self.base + shared.scores_at(job, i), self.base + shared.held_at(i)
            tiles = shared.row_tile(i, use), shared.column_tile(i, count)
            memory.dot_rows(scores, *tiles, shared.held[i], copy)
            once = sweep.reads_rows_once(i, shared.widths)
            memory.commit(rows.empty_barrier(use), when=step.has(FIRST if once else LAST))
            if i not in sweep.summed and part == sweep.row_parts - 1:
                memory.commit(shared.columns[i].empty_barrier(count))
        memory.commit(shared.scores.full_barrier(job))

    @cute.jit
    def open_rows(self, step: Cue, operand: Constexpr[int], use: Int32) -> None:
        """The warps that copy an operand's held features pass on that all of it has arrived."""
        channels = self.shared.copies if cutlass.const_expr(self.shared.held[operand]) else self.shared.rows
        if step.has(FIRST):
            channels[operand].wait(use)

    def add(self, step: Cue, count: Int32, part: int) -> None:
        shared, sweep = self.shared, self.shared.sweep
        job = count * sweep.row_parts + part
        if not sweep.differentiates and part == 0:
            shared.columns[1].wait(count)
        shared.scores.acquire(job + 2)
        memory.after_barrier()
        for index, operand in enumerate(sweep.summed):
            left, right = shared.weights_at(job, index), shared.column_tile(operand, count)
            if sweep.differentiates:
                right = right.take_features(shared.first_feature(operand), shared.sum_width(operand))
            sums, rows = self.base + shared.sums_at(part, index), sweep.tile_rows // sweep.row_parts
            memory.add_product(sums, self.base + left, rows, right, ~step.has(FIRST))
        for operand in sorted(set(sweep.summed)) if part == sweep.row_parts - 1 else ():
            memory.commit(shared.columns[operand].empty_barrier(count))
        memory.commit(shared.sums.full_barrier(job))
