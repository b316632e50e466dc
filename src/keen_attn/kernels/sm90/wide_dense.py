"""Softmax attention with heads of 257 to 512, as wide sweeps over the usual plan, masks and weighting.

| Warp | Loads |
| --- | --- |
| 0 | nothing: it is the `Scheduler` |
| 1 | the rows, and for the scorer each step with its notes |
| 2, 3 | the passing columns, and the kept ones |

The centered backward has no registers for the mean key beside `dq`. So a forward sweep, with the keys for its
values, leaves that in `_MeanKeys`. The anchored backward needs no such sweep.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.anchored import Anchored
from keen_attn.kernels.common.call import Call, make_plans
from keen_attn.kernels.common.channel import Allocator, Channel
from keen_attn.kernels.common.finish import Destination
from keen_attn.kernels.common.leaks import LeakSums
from keen_attn.kernels.common.mask_table import MaskTable
from keen_attn.kernels.common.plan import Plan
from keen_attn.kernels.common.scheduler import Scheduler
from keen_attn.kernels.common.softmax import Notes, Softmax
from keen_attn.kernels.common.stream import DONE, FIRST, LEAD, STREAM_BYTES, Cue, Step, Stream
from keen_attn.kernels.common.weighting import Rows
from keen_attn.kernels.sm90 import tiles, wide_sweep, wide_tuning
from keen_attn.kernels.sm90.consumer import Consumer, Place
from keen_attn.kernels.sm90.loaders import ColumnLoader, Operand, RowLoader
from keen_attn.kernels.sm90.tiles import Source
from keen_attn.kernels.sm90.wide_shared import WideShared
from keen_attn.kernels.specs import NOTE_BYTES, Sweep
from keen_attn.kernels.wide_specs import MEANS_ALIGNMENT, PANEL, ROWS, VALUE_DIM

_MAPS = 4


@dataclass(frozen=True)
class _Shared(WideShared):
    """With what the narrow kernels' scheduler, loaders and consumers look for."""

    stream: Stream
    notes: tuple[Channel, ...]

    @property
    def widths(self) -> tuple[int, int]:
        return VALUE_DIM, VALUE_DIM

    @property
    def columns(self) -> tuple[Channel, Channel]:
        """Where notes arrive."""
        return self.steps, self.steps


@dataclass(frozen=True)
class _MeanKeys:
    """`[heads, rows, 512]`, with each 16 features in the order in which four lanes hold them.

    They need fp32: where values share a large offset, the leak that multiplies them is far above `dq`.
    """

    address: Int64
    rows: Int32

    def at(self, head: Int32, row: Int32, feature: Any) -> Int64:
        return self.address + ((ptx.wide(head, self.rows) + row) * VALUE_DIM + feature) * 4

    def shares(self, place: Place, acc: cute.Tensor, first_feature: int) -> Iterator[tuple[Any, ...]]:
        """For each of the thread's rows: whether it exists, and each address with four indices of `acc`."""
        for half, (head, row, exists) in enumerate(place.queries()):
            start = self.at(head, ptx.select(exists, row, 0), first_feature + (ptx.lane() & 3) * 4)
            groups = range(0, cute.size(acc), 8)
            yield exists, [(start + i * 8, [i + half * 2 + j for j in (0, 1, 4, 5)]) for i in groups]

    def store(self, place: Place, acc: cute.Tensor, first_feature: int, factors: list[Float32]) -> None:
        for factor, (exists, shares) in zip(factors, self.shares(place, acc, first_feature), strict=True):
            for address, indices in shares:
                ptx.store("global", address, *(acc[i] * factor for i in indices), when=exists)

    def prefetch(self, place: Place) -> None:
        """The summers lack the registers to ask for much at once."""
        for (head, row, exists), first in itertools.product(place.queries(), range(0, VALUE_DIM, 128)):
            ptx.asm(
                "prefetch.global.L2 [%0];", self.at(head, row, first + (ptx.lane() & 3) * 32), when=exists
            )

    def add_to(self, place: Place, acc: cute.Tensor, first_feature: int, factors: list[Float32]) -> None:
        for factor, (_, shares) in zip(factors, self.shares(place, acc, first_feature), strict=True):
            for batch in (shares[:4], shares[4:]):
                loaded = [value for address, _ in batch for value in ptx.load("global", address, 4, Float32)]
                for i, value in zip((i for _, indices in batch for i in indices), loaded, strict=True):
                    acc[i] = acc[i] + value * factor


@dataclass(frozen=True)
class _Arguments:
    plan: Plan
    softmax: Softmax
    out: Destination
    scratch: _MeanKeys | LeakSums | None  # in the centered backward, and in the anchored one
    sources: tuple[Source, ...]  # the rows, then the columns

    def shared(self, base: Any) -> _Shared:
        sweep, note_count = self.plan.sweep, len(self.softmax.notes(self.plan.sweep))
        tuning = wide_tuning.dense(sweep.differentiates, note_count)
        wide = WideShared.at(base, tuning, self.out.dtype)
        memory = Allocator(wide.end)
        stream = Stream(Channel(memory.take(LEAD * 16), 0, LEAD, 0), memory.take(STREAM_BYTES))
        starts = (wide.step_data(0) + i * ROWS * NOTE_BYTES for i in range(note_count))
        notes = tuple(dataclasses.replace(wide.steps, buffers=start) for start in starts)
        return _Shared(**vars(wide) | {"end": memory.end}, stream=stream, notes=notes)


@dataclass(frozen=True)
class _Dense(wide_sweep.Feed):
    shared: _Shared
    call: _Arguments
    operands: tuple[Operand, ...]

    @cute.jit
    def load(self) -> None:
        plan, warp = self.call.plan, Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
        if warp == 0:
            Scheduler(plan, MaskTable.of(plan), False, not plan.sweep.by_keys, self.shared.stream).run()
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
        for i, notes in enumerate(self.call.softmax.notes(self.call.plan.sweep)):
            loader = ColumnLoader(self.call.plan, shared, i, self.operands[0], None, None, notes, None)
            loader.load_notes(count, *self.box(step)[:3])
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

    @property
    def finds_dq(self) -> bool:
        return self.call.plan.sweep.outputs == ("dq",)

    def follow(self) -> Rows:
        return self.call.softmax.follow(self.call.plan.sweep)

    def place(self, step: Cue, count: Int32) -> Place:
        return Place(self.me, step, count)

    def seen(self, step: Cue, count: Int32) -> list[Int32]:
        return self.me.seen(step)

    def hide(self, scores: cute.Tensor, step: Cue, seen: list[Int32]) -> None:
        self.me.hide(scores, step, seen)

    def close(self, rows: Rows, place: Any) -> list[Float32]:
        """For `dq`, the factors of the mean key: what the correction makes of zeros, along a key of ones."""
        if not self.finds_dq:
            differentiates = self.shared.sweep.differentiates
            return [self.call.softmax.score_scale] * 2 if differentiates else rows.value_scales(place)
        scratch = self.call.scratch
        if isinstance(scratch, LeakSums):
            scratch.store_leaks(place, rows.leaks())
            return [Float32(1.0)] * 2
        assert scratch is not None
        scratch.prefetch(place)
        factors, ones = tiles.accumulator(8), tiles.accumulator(8)
        factors.fill(0.0)
        ones.fill(1.0)
        rows.correct(place, factors, ones)
        return [factors[0], factors[2]]

    def write(self, acc: cute.Tensor, first_feature: int, factors: list[Float32], step: Cue) -> None:
        scratch, softmax, place = self.call.scratch, self.call.softmax, self.place(step, Int32(0))
        if self.call.plan.sweep.outputs == ("out",):
            if isinstance(scratch, _MeanKeys):
                return scratch.store(place, acc, first_feature, factors)
            if isinstance(softmax, Anchored):
                factors = softmax.save_rest(place, acc, factors, first_feature)
        elif self.finds_dq:
            if isinstance(scratch, LeakSums):
                return scratch.store(place, acc, first_feature)
            assert scratch is not None
            scratch.add_to(place, acc, first_feature, factors)
            factors = [softmax.score_scale] * 2
        self.me.write(self.call.out.from_feature(first_feature), acc, factors, step)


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
    shared = call.shared(ptx.shared_base())
    if ptx.thread() == 0:
        shared.stream.channel.initialise(3, producer_threads=32)
        shared.initialise(1, 32 * (1 + len(shared.notes)))
    cute.arch.sync_threads()
    operands = tuple(zip((map0, map1, map2, map3), call.sources, strict=False))
    wide_sweep.run(_Dense(shared, call, operands))


def _launch(call: Call, sweeps: tuple[Sweep, ...], jobs: list[tuple], scratch: Any, stream: Any) -> None:
    """Each job has its weighting, its output and its operands. They run one after another."""
    plans = [call.plan(sweep, index) for index, sweep in enumerate(sweeps)]
    make_plans(plans, None, stream)
    for plan, (softmax, out, tensors) in zip(plans, jobs, strict=True):
        maps, sources = zip(*(Source.of(tensor, ROWS, VALUE_DIM) for tensor in tensors), strict=True)
        arguments = _Arguments(plan, softmax, Destination.of(out), scratch, sources)
        _sweep(*maps, *maps[:1] * (_MAPS - len(maps)), arguments).launch(
            grid=[plan.problem.blocks, 1, 1],
            block=[wide_sweep.THREADS, 1, 1],
            smem=arguments.shared(0).end,
            min_blocks_per_mp=1,
            stream=stream,
        )


def attend(call: Call, sweeps: tuple[Sweep], softmax: Softmax, operands: Any, out: Any, stream: Any) -> None:
    _launch(call, sweeps, [(softmax, out, (*operands[0], *operands[1]))], None, stream)


def differentiate(
    call: Call, sweeps: Any, softmax: Softmax, operands: Any, gradients: Any, sums: Any, stream: Any
) -> None:
    """`operands` are `(q, dout)` and `(k, v)`. `gradients` are `dq`, `dk` and `dv`."""
    ((q, dout), (k, v)), (dq, dk, dv) = operands, gradients
    jobs = {
        "dv": (softmax, dv, (k, q, dout)),
        "out": (dataclasses.replace(softmax, stats=Notes(Int64(0), softmax.stats.rows)), dq, (q, k, k)),
        "dq": (softmax, dq, (q, dout, k, v)),
        "dk": (softmax, dk, (k, v, q, dout)),
    }
    after_centres = softmax.centres.at(Int32(q.shape[2]), Int32(0))
    means = _MeanKeys((after_centres + (MEANS_ALIGNMENT - 1)) & -MEANS_ALIGNMENT, call.rows_q)
    _launch(call, sweeps, [jobs[sweep.outputs[0]] for sweep in sweeps], sums or means, stream)
