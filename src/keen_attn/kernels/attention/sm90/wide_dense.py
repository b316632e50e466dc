"""Softmax attention with heads of 257 to 512, as wide sweeps over the usual plan, masks and weighting.

| Warp | Loads |
| --- | --- |
| 0 | nothing: it is the `Scheduler` |
| 1 | the rows, and for the scorer each step with its row statistics |
| 2, 3 | the passing columns, and the kept ones |

The centered backward has no registers for the mean key beside `dq`, so it has the sweeps of `mean_keys`.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.schedule.carry import Carry
from keen_attn.kernels.attention.schedule.mask_table import MaskTable
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.schedule.scheduler import Scheduler
from keen_attn.kernels.attention.schedule.stream import (
    CARRIES,
    DONE,
    FIRST,
    LEAD,
    LOADS,
    STORES,
    STREAM_BYTES,
    Cue,
    Step,
    Stream,
)
from keen_attn.kernels.attention.sm90 import wide_sweep
from keen_attn.kernels.attention.sm90.consumer import Consumer, WarpgroupPlace
from keen_attn.kernels.attention.sm90.loaders import ColumnLoader, Operand, RowLoader
from keen_attn.kernels.attention.sm90.wide_shared import WideShared
from keen_attn.kernels.attention.stages.leaks import LeakSums
from keen_attn.kernels.attention.stages.mean_keys import Correction
from keen_attn.kernels.attention.weights.anchored import Anchored
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Allocator, Channel
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.device.sm90.tiles import Source
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import ROW_STATS_BYTES
from keen_attn.kernels.specs.tuning import sm90_wide as wide_tuning
from keen_attn.kernels.specs.wide import PANEL, ROWS, VALUE_DIM

_MAPS = 4


@dataclass(frozen=True)
class _Shared(WideShared):
    """With what the narrow kernels' scheduler, loaders and consumers look for."""

    stream: Stream
    row_stats: tuple[Channel, ...]

    @property
    def widths(self) -> tuple[int, int]:
        return VALUE_DIM, VALUE_DIM

    @property
    def columns(self) -> tuple[Channel, Channel]:
        """Where row statistics arrive."""
        return self.steps, self.steps


@dataclass(frozen=True)
class _Arguments:
    plan: Plan
    softmax: Softmax
    out: GlobalTensor | LeakSums | Correction  # the last two for `dq`, and for the mean key
    sources: tuple[Source, ...]  # the rows, then the columns
    dtype: Constexpr[Any]

    def shared(self, base: Any) -> _Shared:
        sweep, row_stats_count = self.plan.sweep, len(self.softmax.row_stats(self.plan.sweep))
        tuning = wide_tuning.dense(sweep.differentiates, row_stats_count, isinstance(self.out, Correction))
        wide = WideShared.at(base, tuning, self.dtype)
        memory = Allocator(wide.end)
        stream = Stream(Channel(memory.take(LEAD * 16), 0, LEAD, 0), memory.take(STREAM_BYTES))
        starts = (wide.step_data(0) + i * ROWS * ROW_STATS_BYTES for i in range(row_stats_count))
        row_stats = tuple(dataclasses.replace(wide.steps, buffers=start) for start in starts)
        return _Shared(**vars(wide) | {"end": memory.end}, stream=stream, row_stats=row_stats)


@dataclass(frozen=True)
class _Dense(wide_sweep.Feed):
    shared: _Shared
    call: _Arguments
    operands: tuple[Operand, ...]

    @cute.jit
    def load(self) -> None:
        plan, warp = self.call.plan, Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
        # As in `AttentionSpec.hides_padding`. By keys, padding would add to the gradient of a table.
        hides_padding = plan.mask.hides_queries or not plan.sweep.by_keys
        if warp == 0:
            Scheduler(plan, MaskTable.of(plan), False, hides_padding, self.shared.stream).run()
        elif warp == 1:
            self.load_rows()
        elif warp == 2:
            self.load_columns(False)
        else:
            self.load_columns(True)

    @cute.jit
    def load_rows(self) -> None:
        shared: Any = self.shared
        rows, count = RowLoader(self.call.plan, shared, self.operands[: len(shared.rows)]), Int32(0)
        step = shared.stream.take(count)
        while not step.has(DONE):
            # A forward's scorer looks ahead to the next step before it releases its rows.
            if cutlass.const_expr(not shared.sweep.differentiates):
                self.announce(step, count)
            if step.has(FIRST):
                rows.load(step)
            if cutlass.const_expr(shared.sweep.differentiates):
                self.announce(step, count)
            count += 1
            step = shared.stream.take(count)
        self.announce(step, count)
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    def announce(self, step: Step, count: Int32) -> None:
        shared: Any = self.shared
        shared.steps.acquire(count)
        for i, row_stats in enumerate(self.call.softmax.row_stats(self.call.plan.sweep)):
            loader = ColumnLoader(self.call.plan, shared, i, self.operands[0], None, None, row_stats, None)
            loader.load_row_stats(count, *self.box(step)[:3])
        ptx.store("shared", shared.steps.buffer(count), step.flags, when=ptx.lane() == 0)
        shared.steps.publish(count)

    def box(self, step: Step) -> tuple[Int32, ...]:
        sequence = self.shared.stream.item(step.item).sequence
        if self.call.plan.sweep.by_keys:
            return sequence.q_start + step.column, step.valid, step.head, sequence.index
        return sequence.k_start + step.column, step.valid, step.kv_head, sequence.index

    @cute.jit
    def load_columns(self, kept: Constexpr[bool]) -> None:
        count = Int32(0)
        step = self.shared.stream.take(count)
        while not step.has(DONE):
            self.load_step(kept, self.box(step), count)
            count += 1
            step = self.shared.stream.take(count)

    def load_step(self, kept: bool, box: tuple[Int32, ...], count: Int32) -> None:
        shared, columns = self.shared, self.operands[len(self.shared.rows) :]
        summed, other = (0, 1) if shared.sweep.differentiates else (1, 0)
        if kept:
            for half, (feature, _) in enumerate(shared.sweep.halves):
                _copy(shared.kept[half], count, shared.kept_tile(half, count), columns[summed], box, feature)
        else:
            assert shared.passing is not None
            for panel in range(VALUE_DIM // PANEL):
                use = count * (VALUE_DIM // PANEL) + panel
                _copy(shared.passing, use, shared.passing_tile(use), columns[other], box, panel * PANEL)

    @property
    def me(self) -> Consumer:
        shared: Any = self.shared
        return Consumer(self.call.plan, shared, self.call.softmax, (ptx.thread() >> 5) & 3, ptx.lane())

    def follow(self) -> RowState:
        return self.call.softmax.follow(self.call.plan.sweep)

    def place(self, step: Cue, count: Int32) -> WarpgroupPlace:
        return WarpgroupPlace(self.me, step, count)

    def seen(self, step: Cue, count: Int32) -> list[Int32]:
        return self.me.seen(step)

    def hide(self, place: WarpgroupPlace, scores: cute.Tensor, seen: list[Int32]) -> None:
        self.me.prepare(place, scores, seen, None, None)

    def close(self, rows: RowState, place: Any) -> list[Float32]:
        if not self.shared.sweep.differentiates:
            return rows.value_scales(place)
        if isinstance(self.call.out, LeakSums):
            self.call.out.store_leaks(place, rows.leaks(place))
        return self.call.softmax.score_scales(place)

    @property
    def rescales(self) -> bool:
        return self.call.plan.sweep.outputs == ("out",)

    def pass_on_decays(self, rows: RowState, step: Cue) -> None:
        """Through a slot of the carry's marks. An item's last step may follow a chunk's first at once."""

        def store() -> None:
            carry, first_row = self.call.plan.carry, self.me.first_row()
            ptx.store("global", _decays_at(carry, first_row, step), *(carry.decays(rows, first_row) or ()))

        if self.rescales:
            ptx.choose(step.has(CARRIES), store)

    def carry(self, acc: cute.Tensor, first_feature: int, step: Cue) -> None:
        ptx.choose(step.has(CARRIES), lambda: self.exchange(acc, first_feature, step))

    def exchange(self, acc: cute.Tensor, first_feature: int, step: Cue) -> None:
        carry, first_row = self.call.plan.carry, self.me.first_row()
        decays = (
            list(ptx.load("global", _decays_at(carry, first_row, step), 2, Float32))
            if self.rescales
            else None
        )
        carry.exchange(acc, first_row, first_feature, decays, step.has(LOADS), step.has(STORES))

    def write(self, acc: cute.Tensor, first_feature: int, factors: list[Float32], step: Cue) -> None:
        out, softmax, place = self.call.out, self.call.softmax, self.place(step, Int32(0))
        if isinstance(out, LeakSums):
            return out.store(place, acc, first_feature)
        if isinstance(out, Correction):
            return out.write(softmax, place, acc, factors, first_feature)
        if self.rescales and isinstance(softmax, Anchored):
            factors = softmax.save_rest(place, acc, factors, first_feature)
        place.write(out, acc, factors, first_feature)


def _decays_at(carry: Carry, first_row: Int32, step: Cue) -> Int64:
    return carry.marks_at(first_row, 1 + Int32(step.has(STORES)))


def _copy(channel: Channel, use: Int32, tile: tiles.Tile, operand: Operand, box: Any, feature: int) -> None:
    channel.acquire(use)
    with cute.arch.elect_one():
        channel.expect(use, channel.stage_bytes)
        operand[1].load(operand[0], tile, channel.full_barrier(use), *box, feature=feature)


@cute.kernel
def _sweep(
    map0: GridConstant[TensorMap],
    map1: GridConstant[TensorMap],
    map2: GridConstant[TensorMap],
    map3: GridConstant[TensorMap],
    call: _Arguments,
) -> None:
    shared = call.shared(ptx.lone_shared_base())
    if ptx.thread() == 0:
        shared.stream.channel.initialise(3, producer_threads=32)
        shared.initialise(1, 32 * (1 + len(shared.row_stats)))
    cute.arch.sync_threads()
    operands = tuple(zip((map0, map1, map2, map3), call.sources, strict=False))
    wide_sweep.run(_Dense(shared, call, operands))


def _launch(call: Call, plans: list[Plan], softmax: Softmax, jobs: list[tuple], stream: Any) -> None:
    """Each job has its output and its operands. They run one after another."""
    for plan, (out, tensors) in zip(plans, jobs, strict=True):
        maps, sources = zip(*(Source.of(tensor, ROWS, VALUE_DIM) for tensor in tensors), strict=True)
        arguments = _Arguments(plan, softmax, out, sources, call.q.element_type)
        _sweep(*maps, *maps[:1] * (_MAPS - len(maps)), arguments).launch(
            grid=[plan.problem.blocks, 1, 1],
            block=[wide_sweep.THREADS, 1, 1],
            smem=arguments.shared(0).end,
            min_blocks_per_mp=1,
            stream=stream,
        )


def attend(call: Call, plan: Plan, softmax: Softmax, operands: Any, out: Any, stream: Any) -> None:
    _launch(call, [plan], softmax, [(GlobalTensor.of(out), (*operands[0], *operands[1]))], stream)


def differentiate(
    call: Call, plans: list[Plan], softmax: Softmax, operands: Any, gradients: Any, sums: Any, stream: Any
) -> None:
    """`operands` are `(q, dout)` and `(k, v)`. `gradients` are `dq`, `dk` and `dv`."""
    ((q, dout), (k, v)), (dq, dk, dv) = operands, map(GlobalTensor.of, gradients)
    jobs = {
        "dv": (dv, (k, q, dout)),
        "dq": (sums, (q, dout, k, v)),
        "dk": (dk, (k, v, q, dout)),
        "out": (Correction(sums, dq, call.lengths[0]), (q, k, k)),
    }
    _launch(call, plans, softmax, [jobs[plan.sweep.outputs[0]] for plan in plans], stream)
