"""The consumer of the backward pass. It is symmetric in queries and keys, so one loop gives `dq` or `dk`.

    scores = rows[0] @ columns[0].T        weight gradients = rows[1] @ columns[1].T
    first += score gradients @ columns[0]  (dq, or dk by keys)
    dv    += weights @ columns[1]          (by keys, where registers allow)
    dq    += score gradients.T @ rows[0]   (by keys; through shared memory and a bulk add to fp32 sums)

Registers: the accumulators, a tile each of fp32 scores and weight gradients, and the held rows.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.finish import Destination, QuerySums
from keen_attn.kernels.sm90 import tiles
from keen_attn.kernels.sm90.consumer import Consumer
from keen_attn.kernels.sm90.shared import DONE, FIRST, LAST, Step

_SCORE_GRADIENT_BARRIER = 1


class _Products:
    """Names the groups of products in flight while tracing. They finish in the order in which they started."""

    def __init__(self) -> None:
        self.pending: list[str] = []

    def started(self, name: str) -> None:
        self.pending.append(name)

    def wait(self, name: str) -> None:
        if name in self.pending:
            del self.pending[: self.pending.index(name) + 1]
            warpgroup.wait_group(len(self.pending))


@dataclass(frozen=True)
class GradientSweep:
    first: Destination
    dv: Destination | None
    dq_sums: QuerySums | None

    @cute.jit
    def run(self, me: Consumer) -> None:
        first_acc = tiles.accumulator(me.shared.widths[0])
        dv_acc = tiles.accumulator(me.shared.widths[1]) if cutlass.const_expr(self.dv is not None) else None
        held = me.held_registers(0), me.held_registers(1)

        count = Int32(0)
        step = me.receive(count)
        while not step.has(DONE):
            self.take(me, step, count, held, first_acc, dv_acc)
            following = me.receive(count + 1)
            warpgroup.wait_group(0)
            me.shared.columns[0].release(count)
            if step.has(LAST):
                me.write(self.first, first_acc, me.weighting.score_scale, step)
                if cutlass.const_expr(self.dv is not None):
                    me.write(self.dv, dv_acc, me.weighting.value_scale, step)
            count += 1
            step = following
        if cutlass.const_expr(self.dq_sums is not None):
            cute.arch.cp_async_bulk_wait_group(0)

    def take(
        self,
        me: Consumer,
        step: Step,
        count: Int32,
        held: tuple[cute.Tensor | None, cute.Tensor | None],
        first_acc: cute.Tensor,
        dv_acc: cute.Tensor | None,
    ) -> None:
        shared, sweep, products = me.shared, me.plan.sweep, _Products()
        width, last = sweep.tile_columns // sweep.slices, sweep.slices - 1
        columns = [
            [shared.column_tile(operand, count).take_rows(i * width, width) for operand in range(2)]
            for i in range(sweep.slices)
        ]
        dots = [(tiles.accumulator(width), tiles.accumulator(width)) for _ in columns]
        size = sweep.tile_rows * sweep.tile_columns * 2
        exchange = tiles.Tile.at(shared.score_gradients + (count & 1) * size, sweep.tile_rows, sweep.tile_columns, shared.dtype)

        me.open_rows(1, step, held[1])
        me.open_rows(0, step, held[0])
        shared.columns[1].wait(count)
        for i in range(sweep.slices):
            for operand, name in enumerate(("scores", "weight gradients")):
                tiles.dot_rows(dots[i][operand], me.own_rows(operand, step), held[operand], columns[i][operand])
                products.started(f"{name} {i}")

        for i, (scores, weight_gradients) in enumerate(dots):
            accumulate = True if i else ~step.has(FIRST)
            products.wait(f"scores {i}")
            me.hide(scores, step, i * width)
            weights, slopes = me.weighting.weigh(scores.load())
            if dv_acc is not None:
                tiles.add_product(dv_acc, _rounded(weights, shared.dtype), columns[i][1], accumulate)
                products.started(f"dv {i}")
            if dv_acc is None and sweep.overlap:
                shared.columns[1].wait(count)
            products.wait(f"weight gradients {i}")
            if i == last and dv_acc is None:
                shared.columns[1].release(count)
            score_gradients = _rounded(me.weighting.gradient(slopes, weight_gradients.load()), shared.dtype)
            if self.dq_sums is not None:
                tiles.store_operand(exchange.take_rows(me.index * 64, 64), score_gradients, i * width)
                if i == last:
                    dq_acc = self.start_dq(me, step, exchange)
                    products.started("dq")
            tiles.add_product(first_acc, score_gradients, columns[i][0], accumulate)
            products.started(f"first {i}")

        me.close_rows(1, step)
        if dv_acc is not None:
            products.wait("dq" if self.dq_sums is not None else f"dv {last}")
            shared.columns[1].release(count)
        me.close_rows(0, step)
        if self.dq_sums is not None:
            self.add_dq(me, step, dq_acc)

    def start_dq(self, me: Consumer, step: Step, exchange: tiles.Tile) -> cute.Tensor:
        """Each warpgroup takes 64 of the queries, or if there are only 64, one panel of their features.

        Two exchange tiles make one barrier enough: whoever passes it has finished with the tile before.
        """
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier(barrier_id=_SCORE_GRADIENT_BARRIER, number_of_threads=256)
        keys = me.shared.row_tile(0, step.item)
        a, b = (exchange.take_panel(me.index), keys) if exchange.width > 64 else (exchange, keys.take_panel(me.index))
        acc = tiles.accumulator(b.width)
        tiles.dot_columns(acc, a, b)
        return acc

    def add_dq(self, me: Consumer, step: Step, acc: cute.Tensor) -> None:
        """Each warp stages its 16 rows, and has those that are inside the sequence added to the sums."""
        sums, by_queries = self.dq_sums, me.plan.sweep.tile_columns > 64
        pitch, warp = sums.panel * 4, cute.arch.make_warp_uniform(me.first_row())
        staging = me.shared.dq_staging + warp * pitch
        sequence = me.shared.item(step.item).sequence
        query = step.column + (warp if by_queries else warp & 63)
        row = sequence.q_start + query
        offset = (ptx.lane() >> 2) * pitch + ((row + (ptx.lane() >> 2)) & 3) * 32 + (ptx.lane() & 3) * 8

        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        for i in range(0, cute.size(acc), 2):
            group, half = i // 4, i // 2 % 2
            address = staging + (offset ^ (group % 4 * 32)) + (group // 4 * 128 + half * 8 * pitch)
            ptx.store("shared", address, acc[i], acc[i + 1])
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        rows = ptx.least(sequence.len_q - query, 16)
        with cute.arch.elect_one():
            ptx.asm(
                "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;",
                *(sums.at(step.head, 0 if by_queries else me.index, row), staging, rows * pitch),
                when=(rows > 0) if not me.plan.sweep.x & 2 else rows > 100,
            )
        cute.arch.cp_async_bulk_commit_group()


def _rounded(values: cute.TensorSSA, dtype: type[cutlass.Numeric]) -> cute.Tensor:
    registers = tiles.operand(cute.size(values.shape) * 2, dtype)
    tiles.round_into(registers, values)
    return registers
