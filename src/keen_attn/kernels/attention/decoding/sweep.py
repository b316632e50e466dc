"""The decoding kernel: persistent blocks of four warps, which are bound by the bytes of keys and values.

A crew has a band of 16 packed rows and walks its own tiles of keys, so only the members of a crew ever wait
for each other. It starts to load the next tile's keys as soon as it has the scores, and the next values as
soon as it has summed these. The crews merge their results in shared memory, while the next piece's first keys
are on their way.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.decoding import closing
from keen_attn.kernels.attention.decoding.notes import Notes
from keen_attn.kernels.attention.decoding.operands import Operands, Reader, Words
from keen_attn.kernels.attention.decoding.results import Results
from keen_attn.kernels.attention.decoding.shares import Line, Piece, Teams
from keen_attn.kernels.attention.decoding.work import Cleared, Work
from keen_attn.kernels.attention.schedule.masks import Span
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.scoring.evaluation import Cell, Coordinates
from keen_attn.kernels.attention.stages.splits import Merged, SplitSums
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.forward import Forward
from keen_attn.kernels.attention.weights.row_registers import half_of, pair
from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.attention.weights.scaled import Scales
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.crew import Crew
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import SPLIT_STATS_BYTES
from keen_attn.kernels.specs.decoding import THREADS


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
    teams: Teams
    operands: Operands
    results: Results

    @property
    def plan(self) -> Plan:
        return self.teams.plan

    @property
    def notes(self) -> Notes:
        return Notes(self.plan.address, self.teams.blocks)

    @property
    def sweep(self) -> Any:
        return self.plan.sweep

    @property
    def offsets(self) -> tuple[int, int, int]:
        return self.sweep.shared_offsets(self.results.sums.width)

    @property
    def line(self) -> Line:
        return Line(self.teams, ptx.shared_base() + self.offsets[1])

    @property
    def crew_index(self) -> Int32:
        return Int32(cute.arch.make_warp_uniform(self.crew().index))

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
        return (self.crew_index & ((Int32(1) << work.bands_log2) - 1)) * 16

    @cute.jit
    def run(self) -> None:
        self.notes.clear()
        faulty, position = self.line.lay_out()
        self.notes.flag(faulty)
        has_results = Boolean(False)
        while position >= 0:
            piece = self.line.find(position)
            if piece.is_own:
                self.attend(piece, has_results)
                has_results = Boolean(True)
            position = self.line.following()
        if has_results:
            self.hand_in()

    def attend(self, piece: Piece, has_results: Boolean) -> None:
        """A load waits behind all that are under way, so the small ones go before the first keys."""
        work, (start, stop) = Work.of(self.plan, piece.item, piece.index), piece.keys
        softmax, sign = self.results.weighting(work.kv_head)
        first_row, width = self.first_row(work), self.sweep.tile_columns
        reader = self.operands.open(
            work, (start, ptx.select((first_row < work.rows) & (start < stop), stop, 0))
        )
        column, stride = (
            (start & -width) + (self.crew_index >> work.bands_log2) * width,
            (self.sweep.tile_rows * width) >> work.bands_log2,
        )
        pages, next_pages = reader.look_up(column), reader.look_up(column + stride)
        places = [first_row + (ptx.lane() >> 2) + 8 * half for half in range(2)]
        queries = [self.operands.load_query(work, place) for place in places]
        if self.operands.pages is not None:
            size, whole = self.teams.size, replace(reader, span=piece.keys)
            self.notes.flag(whole.has_strays(self.teams.member * THREADS + ptx.thread(), size * THREADS))
        pages = reader.clamped(pages)
        loads = reader.keys(column, pages), reader.values(column, pages), next_pages

        ptx.choose(has_results, self.hand_in)
        self.line.keep(piece)
        self.notes.leave(work)
        rows = [self.row(work, *each, sign) for each in zip(places, queries, strict=True)]
        state, (acc,) = Forward(softmax, pair(), pair()), tiles.accumulators(1, self.operands.own_width)
        state.row_max.fill(NO_MAX)
        self.walk(work, rows, state, acc, (column, stride), reader, loads)

    def hand_in(self) -> None:
        """Merge the crews' results of the piece that the line has kept."""
        cute.arch.sync_threads()
        self.merge(Work.of(self.plan, *self.line.kept()))
        cute.arch.sync_threads()

    def row(self, work: Work, row: Int32, loaded: Words, sign: Float32 | None) -> _Row:
        """One that does not exist sees every key, since a row with no maximum slows every step."""
        (query, head, exists), (words, unit) = work.place(row), self.operands.converted(loaded)
        ((start, end),) = self.plan.mask.keys_of(work.item.sequence, (query, query + 1))
        keys = ptx.select(exists, start, 0), ptx.select(exists, end, 2**31 - 1)
        return _Row(words, sign if unit is None else unit if sign is None else unit * sign, query, head, keys)

    @cute.jit
    def walk(
        self,
        work: Work,
        rows: list[_Row],
        state: Forward,
        acc: Any,
        steps: Span,
        reader: Reader,
        loads: tuple,
    ) -> None:
        """It ends each chunk by adding the sums to its results, since the tensor cores bias long ones."""
        column, stride, count, going, marks = steps[0], steps[1], Int32(0), Boolean(True), state.marks()
        keys, values, next_pages = loads
        while going:
            before = count
            while (column < reader.span[1]) & (count - before < self.plan.carry.chunk_steps):
                pages, next_pages = reader.clamped(next_pages), reader.look_up(column + 2 * stride)
                scores = self.score(rows, keys)
                keys = reader.keys(column + stride, pages, keys)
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
            seen = ptx.bits_between(*(ptx.most(bound - first_key, 0) for bound in row.keys))
            for i, cell in cells.items():
                scores[i] = ptx.select(seen & 1 << cell.key != 0, scores[i], state.softmax.hidden, Float32)
        place: Any = Cleared()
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
    def merge(self, work: Work) -> None:
        eights, factor = self.results.sums.width // 8, self.results.weighting(work.kv_head)[0].factor
        for element in cutlass.range(ptx.thread(), work.rows * eights, THREADS, unroll=1):
            row = ptx.divide(element, eights)
            feature, merged = (element - row * eights) * 8, Merged.of_none(8)
            for crew in cutlass.range(row >> 4, self.sweep.tile_rows, Int32(1) << work.bands_log2, unroll=1):
                merged = self.adding(merged, crew, row & 15, feature, factor)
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
    """It does not admit the next kernel early, whose blocks would crowd onto the first SMs that fall idle."""
    ptx.await_predecessor(block.sweep.chains)
    block.run()


def attend(
    call: Call, plan: Plan, softmax: Softmax, operands: Any, out: Any, sums: SplitSums, stream: Any
) -> None:
    """As in `passes/family.py`, but that it needs no planner, and merges its splits itself."""
    (q,), (k, v), _ = operands
    scales = Scales.of(call.scoring.at, call.factors[-1]) if "scales" in call.spec.extras else None
    audit = replace(call.audit, threads=THREADS)
    teams = Teams.of(plan, replace(audit, reads_ids=False))
    results = Results(softmax, scales, GlobalTensor.of(out), replace(sums, heads=teams.size))
    block = _Block(
        teams,
        Operands(GlobalTensor.of(q), GlobalTensor.of(k), GlobalTensor.of(v), call.pages, call.spec),
        results,
    )
    _sweep(block).launch(
        grid=[teams.blocks, 1, 1],
        block=[THREADS, 1, 1],
        smem=block.offsets[-1],
        min_blocks_per_mp=plan.sweep.residents,
        preferred_smem_carveout=50,
        stream=stream,
        use_pdl=plan.sweep.chains,
    )
    closing.launch(plan, block.notes, audit, results, stream)
