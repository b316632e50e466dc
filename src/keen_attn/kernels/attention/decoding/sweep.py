"""The decoding kernel: persistent blocks of four warps, which are bound by the bytes of keys and values.

A crew has a band of 16 packed rows and walks its own tiles of keys, so only the members of a crew ever wait
for each other. It starts to load the next tile's keys as soon as it has the scores, and the next values as
soon as it has summed these. At the end of a piece of work the crews merge their results in shared memory.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.decoding.operands import Operands, Reader, Words
from keen_attn.kernels.attention.decoding.results import Results, Scales
from keen_attn.kernels.attention.decoding.work import Work
from keen_attn.kernels.attention.schedule.masks import Span
from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.attention.schedule.walk import Walk
from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates
from keen_attn.kernels.attention.stages.splits import Merged, SplitSums
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.softmax import NO_MAX, Forward, Softmax, half_of, pair
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.crew import Crew
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import SPLIT_STATS_BYTES
from keen_attn.kernels.specs.decoding import WARPS


class _Place(NamedTuple):
    """All that a softmax forward asks of a `Place`. Rows are cleared before their first step."""

    first: Boolean


@dataclass(frozen=True)
class _Row:
    """One of a thread's two packed rows."""

    words: Words
    factor: Float32 | None  # of its scores
    query: Int32
    head: Int32
    keys: Span  # that it sees


@dataclass(frozen=True)
class _Block:
    plan: Plan
    operands: Operands
    results: Results

    @property
    def sweep(self) -> Any:
        return self.plan.sweep

    @property
    def offsets(self) -> tuple[int, int, int]:
        return self.sweep.shared_offsets(self.results.sums.width)

    def crew(self, stage: Any = 0) -> Crew:
        partials, end, _ = self.offsets
        return Crew(self.sweep.crew_size, ptx.shared_base() + partials + stage * ((end - partials) // 2))

    def result_at(self, crew: Int32, row: Int32, feature: Any) -> Int32:
        return (
            ptx.shared_base()
            + (crew * 16 + row) * (self.results.sums.width * 4 + SPLIT_STATS_BYTES)
            + feature * 4
        )

    def first_row(self, work: Work) -> Int32:
        return (self.crew().index & ((Int32(1) << work.bands_log2) - 1)) * 16

    def run(self, number: Int32) -> Int32:
        """Do one piece of work, and return the next."""
        plan, walk, index = (
            self.plan,
            Walk(self.plan, None, False, False),
            ptx.divide(number, self.plan.heads),
        )
        head, item = walk.placed(Item.load("global", plan.item_address(index)), number - index * plan.heads)
        work = Work.of(plan, item, head)
        softmax, sign = self.results.weighting(work.kv_head)
        first_row = self.first_row(work)
        rows = [self.row(work, first_row + (ptx.lane() >> 2) + 8 * half, sign) for half in range(2)]

        (first, end), (start, stop) = walk.tile_range(item), plan.column_span(item.sequence, item.row)
        width = self.sweep.tile_columns
        keys = start, ptx.select(first_row < work.rows, ptx.least(stop, end * width), 0)
        column, stride = (
            (first + (self.crew().index >> work.bands_log2)) * width,
            (self.sweep.tile_rows * width) >> work.bands_log2,
        )
        state, (acc,) = Forward(softmax, pair(), pair()), tiles.accumulators(1, self.operands.own_width)
        state.row_max.fill(NO_MAX)
        self.walk(work, rows, state, acc, (column, stride), self.operands.open(work, keys))

        claim = ptx.take_ticket(plan.counter, when=ptx.thread() == 0)
        cute.arch.sync_threads()
        self.merge(work, softmax)
        ptx.store("shared", ptx.shared_base() + self.offsets[1], claim, when=ptx.thread() == 0)
        cute.arch.sync_threads()
        return ptx.load("shared", ptx.shared_base() + self.offsets[1])

    def row(self, work: Work, row: Int32, sign: Float32 | None) -> _Row:
        """One that does not exist sees every key, since a row with no maximum slows every step."""
        (query, head, exists), (words, unit) = work.place(row), self.operands.load_query(work, row)
        ((start, end),) = self.plan.mask.keys_of(work.item.sequence, (query, query + 1))
        keys = ptx.select(exists, start, 0), ptx.select(exists, end, 2**31 - 1)
        return _Row(words, sign if unit is None else unit if sign is None else unit * sign, query, head, keys)

    @cute.jit
    def walk(
        self, work: Work, rows: list[_Row], state: Forward, acc: Any, steps: Span, reader: Reader
    ) -> None:
        """It ends each chunk by adding the sums to its results, since the tensor cores bias long ones."""
        column, stride, count, going, marks = steps[0], steps[1], Int32(0), Boolean(True), state.marks()
        pages, next_pages = reader.look_up(column), reader.look_up(column + stride)
        keys, values = reader.keys(column, pages), reader.values(column, pages)
        while going:
            before = count
            while (column < reader.span[1]) & (count - before < self.plan.carry.chunk_steps):
                pages, next_pages = next_pages, reader.look_up(column + 2 * stride)
                scores = self.score(rows, keys)
                keys = reader.keys(column + stride, pages)
                self.crew(count & 1).add_up([scores])
                self.operands.add_product(acc, self.weigh(work, rows, state, acc, scores, column), values)
                values = reader.values(column + stride, pages)
                column, count = column + stride, count + 1
            going = column < reader.span[1]
            self.offer(work, state, acc, state.decays_since(marks), before > 0, ~going)
            marks = state.marks()

    def score(self, rows: list[_Row], keys: list[Words]) -> cute.Tensor:
        (scores,) = tiles.accumulators(1, self.sweep.tile_columns)
        self.operands.dot(scores, [row.words for row in rows], keys)
        for i in range(cute.size(scores)):
            if (factor := rows[half_of(i)].factor) is not None:
                scores[i] = scores[i] * factor
        return scores

    def weigh(
        self, work: Work, rows: list[_Row], state: Forward, acc: Any, scores: Any, column: Int32
    ) -> Words:
        first_key = column + (ptx.lane() & 3) * 2
        for half, row in enumerate(rows):
            cells = {i: Cell(0, i // 4 * 8 + i % 2) for i in range(cute.size(scores)) if half_of(i) == half}
            if (modifier := state.softmax.extras.modifier) is not None:
                modifier.modify_cells(
                    Coordinates(work.item.sequence.index, row.head, row.query, first_key), cells, scores
                )
            start, end = (bound - first_key for bound in row.keys)
            for i, cell in cells.items():
                scores[i] = ptx.select(
                    (start <= cell.key) & (end > cell.key), scores[i], state.softmax.hidden, Float32
                )
        place: Any = _Place(Boolean(False))
        tile = state.open(place, scores)
        tile.rescale(acc)
        return pipeline.weigh(tile, scores, self.operands.v.dtype)

    def offer(self, work: Work, state: Forward, acc: Any, decays: Any, adds: Boolean, ends: Boolean) -> None:
        """Move the sums to the crew's results. When the walk `ends`, those take the form of a split's."""
        crew, code = self.crew(), "ld.shared.v4.f32 { %0, %1, %2, %3 }, [%4];"
        for half in range(2):
            found, row = state.normaliser(half), (ptx.lane() >> 2) + 8 * half
            scale = ptx.select(ends, ptx.real("rcp.approx.ftz", found.total), 1.0, Float32)
            exists = self.first_row(work) + row < work.rows
            for first in (i + 2 * half + odd for i in range(0, cute.size(acc), 16) for odd in range(2)):
                address = self.result_at(crew.index, row, self.operands.value_feature(first))
                earlier = ptx.asm(code, address, returns=[Float32] * 4, when=adds & exists)
                sums = ((x * decays[half] + acc[first + 4 * i]) * scale for i, x in enumerate(earlier))
                ptx.store("shared", address, *sums, when=exists)
            address, leads = (
                self.result_at(crew.index, row, self.results.sums.width),
                (ptx.lane() & 3 == 0) & (crew.member == 0),
            )
            ptx.store("shared", address, found.offset, found.shift, when=exists & leads)
        acc.fill(0.0)

    @cute.jit
    def merge(self, work: Work, softmax: Softmax) -> None:
        eights = self.results.sums.width // 8
        for element in cutlass.range(ptx.thread(), work.rows * eights, WARPS * 32, unroll=1):
            row = ptx.divide(element, eights)
            feature, merged = (element - row * eights) * 8, Merged.of_none(8)
            for crew in cutlass.range(row >> 4, self.sweep.tile_rows, Int32(1) << work.bands_log2, unroll=1):
                merged = self.adding(merged, crew, row & 15, feature, softmax.factor)
            if work.item.splits == 1:
                self.results.write(work, row, feature, merged)
            else:
                self.results.write_split(work, row, feature, merged)

    def adding(self, merged: Merged, crew: Int32, row: Int32, feature: Int32, factor: Float32) -> Merged:
        fours = (ptx.load("shared", self.result_at(crew, row, feature + i), 4, Float32) for i in (0, 4))
        stats = ptx.load("shared", self.result_at(crew, row, self.results.sums.width), 2, Float32)
        return merged.adding([x for four in fours for x in four], stats, factor)


@cute.kernel
def _sweep(block: _Block) -> None:
    ptx.await_predecessor(block.sweep.chains)
    ptx.admit_successor(block.sweep.chains)
    number, total = ptx.block(), block.plan.totals()[0] * block.plan.heads
    while number < total:
        number = block.run(number)


def attend(
    call: Call, plan: Plan, softmax: Softmax, operands: Any, out: Any, sums: SplitSums, stream: Any
) -> None:
    """As in `passes/family.py`, but that it merges its splits itself."""
    ((q,), (k, v), _), at, scales = operands, call.scoring.at, None
    if "scales" in call.spec.extras:
        scales = Scales(at["k_scales"], at["v_scales"], call.factors[-1])
    results = Results(softmax, scales, GlobalTensor.of(out), sums)
    block = _Block(
        plan,
        Operands(GlobalTensor.of(q), GlobalTensor.of(k), GlobalTensor.of(v), call.pages, call.spec),
        results,
    )
    call.make_plans([plan], stream)
    _sweep(block).launch(
        grid=[plan.problem.blocks, 1, 1],
        block=[WARPS * 32, 1, 1],
        smem=block.offsets[-1],
        min_blocks_per_mp=plan.sweep.residents,
        preferred_smem_carveout=50,
        stream=stream,
        use_pdl=plan.sweep.chains,
    )
    results.merge_splits(plan, stream)
