"""The kernel that follows the decoding sweep. It merges the splits, and marks the results of bad metadata.

It has a block for each of the sweep's. Those that had any split of an item but the first merge it together.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.attention.decoding.notes import Notes
from keen_attn.kernels.attention.decoding.results import Results
from keen_attn.kernels.attention.decoding.work import Work
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.stages.audit import Audit
from keen_attn.kernels.attention.stages.finish import load_eight
from keen_attn.kernels.attention.stages.splits import Merged, SplitSums
from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.decoding import THREADS, WARPS

_AT_ONCE = 4  # splits that a lane loads before it looks at any


def launch(plan: Plan, notes: Notes, audit: Audit, results: Results, stream: Any) -> None:
    _close(plan, notes, audit, results).launch(
        grid=[notes.blocks, 1, 1],
        block=[THREADS, 1, 1],
        smem=WARPS * 4,
        stream=stream,
        use_pdl=plan.sweep.chains,
    )


@cute.kernel
def _close(plan: Plan, notes: Notes, audit: Audit, results: Results) -> None:
    ptx.await_predecessor(plan.sweep.chains)
    work = notes.work(plan)
    merges = work.item.split > 0
    if notes.any_flag() & (merges | (ptx.block() == 0)):
        faulty, damage = audit.survey()
        if ptx.block() == 0:
            audit.mark(damage)
        if merges:
            merges = audit.admits(faulty, damage, work.item.sequence.index)
    if merges:
        _merge(results, work)


@cute.jit
def _merge(results: Results, work: Work) -> None:
    """Up to 32 lanes share each eight features of a row, and add the splits in a fixed order."""
    item, factor, eights = work.item, results.weighting(work.kv_head)[0].factor, results.sums.width // 8
    shift = ptx.least(32 - Int32(cute.arch.clz(ptx.divide(item.splits - 1, _AT_ONCE))), 5)
    lanes, across, blocks = Int32(1) << shift, Int32(32) >> shift, item.splits - 1
    member, warp = ptx.lane() >> (5 - shift), (ptx.thread() >> 5) * blocks + item.split - 1
    for first in cutlass.range(warp * across, work.rows * eights, blocks * WARPS * across, unroll=1):
        element = first + (ptx.lane() & (across - 1))
        row, merged = ptx.divide(element, eights), Merged.of_none(8)
        feature = (element - row * eights) * 8
        for split in cutlass.range(
            member, ptx.select(row < work.rows, item.splits, 0), lanes * _AT_ONCE, unroll=1
        ):
            merged = _adding(results.sums, merged, work, (row, feature), (split, lanes), factor)
        for step in cutlass.range(shift, unroll=1):
            merged = results.sums.with_lane(merged, across << step, factor)
        if (row < work.rows) & (member == 0):
            results.write(work, row, feature, merged)


def _adding(
    sums: SplitSums,
    merged: Merged,
    work: Work,
    place: tuple[Int32, Int32],
    steps: tuple[Int32, Int32],
    factor: Float32,
) -> Merged:
    """With the splits at these `steps`. One past the last repeats the first, and has no weight."""
    item, (row, feature), loaded = work.item, place, []
    for split in (steps[0] + i * steps[1] for i in range(_AT_ONCE)):
        exists = split < item.splits
        slot = item.slot - item.split + ptx.select(exists, split, steps[0])
        start = sums.at(slot, work.index & (sums.heads - 1), row, 0)
        loaded.append(
            (exists, load_eight(start + feature * 4), ptx.load("global", start + sums.width * 4, 2, Float32))
        )
    for exists, values, (offset, shift) in loaded:
        values = [ptx.select(exists, x, 0.0, Float32) for x in values]
        merged = merged.adding(values, (offset, ptx.select(exists, shift, NO_MAX, Float32)), factor)
    return merged
