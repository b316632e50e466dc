"""The attention kernel: persistent blocks of four or eight warps, which all run the same loop.

They share out the copy of every tile, and multiply their own bands of rows. A thread has up to 255 registers,
of which accumulators take 128. `WarpSweep.layout` lays out shared memory, and `tuning` sizes it for a target.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.stream import DONE
from keen_attn.kernels.attention.sm80.consumer import Consumer
from keen_attn.kernels.attention.sm80.gradient_sweep import GradientSweep
from keen_attn.kernels.attention.sm80.loads import Loads, Operands
from keen_attn.kernels.attention.sm80.steps import Cursor, Step
from keen_attn.kernels.attention.sm80.value_sweep import Sums, ValueSweep
from keen_attn.kernels.attention.weights.weighting import RowState, Weighting
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import AttentionSpec


@dataclass(frozen=True)
class _Block:
    plan: Plan
    weighting: Weighting
    work: ValueSweep | GradientSweep
    operands: Operands
    hides_padding: Constexpr[bool]

    def consumer(self, base: Any) -> Consumer:
        row_stats = self.weighting.row_stats(self.plan.sweep)
        return Consumer(Loads(self.plan, self.operands, row_stats, self.hides_padding, base), self.weighting)

    @cute.jit
    def sweep(self, me: Consumer, work: Int32) -> Int32:
        """Do one piece of work, and return the next."""
        steps, redo, claim = me.loads.steps, self.plan.redo, Int32(0)
        cursor, step = steps.open(work)
        if cutlass.const_expr(redo is None):
            claim = self.walk(me, cursor, step)
        else:
            assert redo is not None
            if redo.wants(steps.item().sequence.index, steps.heads()[0]):
                claim = self.walk(me, cursor, step)
            else:
                claim = steps.claim()
        return steps.close(claim)

    @cute.jit
    def walk(self, me: Consumer, cursor: Cursor, step: Step) -> Int32:
        """Through an item's steps. Returns a claim to more work."""
        steps = me.loads.steps
        held, rows = me.open_rows(step), self.follow()
        sums, count, carry = self.work.begin(me, rows, step), Int32(0), self.plan.carry
        while not step.has(DONE):
            going = Boolean(True)
            while going:
                cursor = steps.advance(cursor)
                step = self.work.step(me, (rows, held, sums), step, cursor, count & 1)
                count += 1
                going = ~(step.has(DONE) | carry.ends_chunk(count))
            if carry.holds_sums(count) | ~step.has(DONE):
                me.carry(rows, sums, carry.holds_sums(count), ~step.has(DONE))
        claim = steps.claim()
        self.finish(me, rows, sums, step)
        return claim

    def follow(self) -> list[RowState]:
        return [self.weighting.follow(self.plan.sweep) for _ in range(self.plan.sweep.bands)]

    def finish(self, me: Consumer, rows: list[RowState], sums: Sums, step: Step) -> None:
        for own, place, *accs in zip(rows, me.places(step, Int32(0)), *sums, strict=True):
            self.work.finish(me, own, place, accs)


@cute.kernel
def _sweep(block: _Block) -> None:
    work, total = ptx.block(), block.plan.totals()[0] * block.plan.heads
    while work < total:
        work = block.sweep(block.consumer(ptx.shared_base()), work)


def launch(
    spec: AttentionSpec,
    plan: Plan,
    weighting: Weighting,
    work: ValueSweep | GradientSweep,
    tensors: tuple[tuple[cute.Tensor, ...], ...],
    pages: Pages | None,
    stream: Any,
) -> None:
    """`tensors` are the rows', the columns', and any beside the cache."""
    rows, columns, beside, *_ = (tuple(map(GlobalTensor.of, side)) for side in (*tensors, ()))
    operands = Operands(rows, columns, beside, pages, spec.widths)
    block = _Block(plan, weighting, work, operands, spec.hides_padding(plan.sweep))
    _sweep(block).launch(
        grid=[plan.problem.blocks, 1, 1],
        block=[plan.sweep.threads, 1, 1],
        smem=block.consumer(0).loads.layout.end,
        min_blocks_per_mp=plan.sweep.residents,
        preferred_smem_carveout=100,
        stream=stream,
    )
