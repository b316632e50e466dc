"""Sparse MLA over the 656-byte cache for up to 16 heads, which is bound by the bytes of the keys.

A block is one crew of four warps, each with one group of features. The ring in shared memory has the keys as
they are stored, so it holds nearly twice as many as a ring of 16-bit tiles would. A warp widens its codes on
their way into each product. Scores are summed over the bare codes in fp16, and then meet the scales in fp32.

After the ring come a word for each of its keys, which is -1 if the key is skipped, and the partial scores.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.decoding.operands import in_fp16
from keen_attn.kernels.attention.decoding.work import Cleared
from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.row_registers import half_of
from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.device import fp8, ptx
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.crew import Crew
from keen_attn.kernels.device.sm80.tiles import Words, copy_or_clear
from keen_attn.kernels.sparse import key_walk
from keen_attn.kernels.sparse.paged.mantissas import GROUP_WIDTH, GROUPS, multiply_pairs
from keen_attn.kernels.sparse.selection import Work
from keen_attn.kernels.sparse.sm80 import gather
from keen_attn.kernels.sparse.sm80.paged import HalfCrew
from keen_attn.kernels.sparse.softmax import SparseCall, SparseForward
from keen_attn.kernels.specs.wide import VALUE_DIM, SparseTiling

# The bytes of a key, and where its scales and its bf16 features start. The first is an odd multiple of 16, so
# the matrices that a warp loads have no bank conflict.
_KEY_BYTES, _SCALES, _PLAIN = 656, 512, 528


def _shared_offsets(tiling: SparseTiling) -> tuple[int, int, int]:
    """Of the words for skipped keys, of the partial scores, and of the end."""
    keys = tiling.stages * tiling.columns
    partials = keys * (_KEY_BYTES + 4)
    return keys * _KEY_BYTES, partials, partials + tiling.threads * tiling.columns * 2


def _group() -> Int32:
    return ptx.thread() >> 5


def _add(acc: cute.Tensor, first: int, dtype: Any, left: Words, right: Words) -> None:
    for i, x in enumerate(ptx.warp_product(dtype, left, right, [acc[first + i] for i in range(4)]), first):
        acc[i] = x


@dataclass(frozen=True)
class _Query:
    """A thread's share of one head."""

    coded: Words  # in fp16: four neighbouring features of every 16 in the warp's group
    unit: Float32 | None  # of those
    plain: Words  # of the warp's 16 further features


@dataclass(frozen=True)
class _Block:
    call: SparseCall
    work: Work

    @property
    def tiling(self) -> SparseTiling:
        return self.call.spec.tiling

    @property
    def dtype(self) -> Any:
        return self.call.kv.dtype

    def heads(self) -> list[tuple[Int32, Boolean]]:
        rows = [(ptx.lane() >> 2) + 8 * half for half in range(1 if self.call.spec.half_band else 2)]
        return self.call.selection.heads_of(self.work, rows)

    def key_at(self, stage: Any, column: Any) -> Int32:
        return ptx.shared_base() + (stage * self.tiling.columns + column) * _KEY_BYTES

    def skipped_at(self, stage: Any, column: Int32) -> Int32:
        return (
            ptx.shared_base() + _shared_offsets(self.tiling)[0] + (stage * self.tiling.columns + column) * 4
        )

    def column(self, turn: Any) -> Int32:
        """Eight threads copy a key, and take 16 keys in each turn."""
        return (ptx.thread() >> 3) + turn * 16

    def own_column(self) -> Int32:
        """The one that the thread looks up."""
        return self.column(ptx.lane() & (self.tiling.columns // 16 - 1))

    def place(self, step: Any) -> Int32:
        return self.work.start + step * self.tiling.columns + self.own_column()

    def slot(self, step: Any) -> Int32:
        return self.call.selection.read(self.work.query, self.place(step), self.place(step) < self.work.end)

    def start(self, step: Any, stage: Any, slot: Int32) -> None:
        """A key that is skipped is not read, and becomes zeros."""
        record, own = self.call.kv.locate(slot, self.place(step)), (ptx.lane() & 7) * 16
        turns = self.tiling.columns // 16
        ptx.store(
            "shared", self.skipped_at(stage, self.own_column()), record.mark, when=ptx.lane() & 7 < turns
        )
        for turn in range(turns):
            source, target = (
                ptx.shuffle_wide(record.codes, ptx.lane() & -8 | turn),
                self.key_at(stage, self.column(turn)),
            )
            for first in range(0, _KEY_BYTES, 128):
                within = first + 128 <= _KEY_BYTES or own < _KEY_BYTES - first
                copy_or_clear(target + own + first, source + own + first, 16, source != 0, within)
        cute.arch.cp_async_commit_group()

    def query(self, head: Int32) -> _Query:
        q, own = self.call.rows[0], ptx.lane() & 3
        coded = q.at(self.work.query, head, _group() * GROUP_WIDTH + own * 4)
        plain = q.at(self.work.query, head, VALUE_DIM + _group() * 16 + own * 2)
        words = [x for first in range(0, GROUP_WIDTH, 16) for x in ptx.load("global", coded + first * 2, 2)]
        rest = [ptx.load("global", plain + first * 2) for first in (0, 8)]
        narrowed, unit = (words, None) if self.dtype is cutlass.Float16 else in_fp16(q.unpack(words))
        return _Query(narrowed, unit, rest)

    def scales(self, stage: Int32) -> list[Float32]:
        """Of the warp's group, for the thread's two keys in every eight."""
        own = self.key_at(stage, (ptx.lane() & 3) * 2) + _SCALES + _group() * 4
        keys = (first + odd for first in range(0, self.tiling.columns, 8) for odd in range(2))
        return [ptx.load("shared", own + key * _KEY_BYTES, 1, Float32) for key in keys]

    def score(self, queries: list[_Query], stage: Int32, scales: list[Float32]) -> cute.Tensor:
        """The warp's part of the scores."""
        (scores,), rows, lane = tiles.accumulators(1, self.tiling.columns), (queries * 2)[:2], ptx.lane()
        own = self.key_at(stage, lane & 7) + _group() * GROUP_WIDTH + (lane >> 3) * 16
        for first in range(0, GROUP_WIDTH, 64):
            for key in range(0, self.tiling.columns, 8):
                for i, word in enumerate(ptx.load_matrices(own + (key * _KEY_BYTES + first)), first // 16):
                    left = [row.coded[2 * i + half] for half in range(2) for row in rows]
                    _add(
                        scores,
                        key // 2,
                        cutlass.Float16,
                        left,
                        list(fp8.widen(word, self.call.spec.converts)),
                    )
        for i in range(cute.size(scores)):
            unit = rows[half_of(i)].unit
            scores[i] = (scores[i] if unit is None else scores[i] * unit) * scales[i // 4 * 2 + i % 2]

        own = self.key_at(stage, (lane & 7) + (lane >> 4) * 8) + _PLAIN + _group() * 32 + (lane & 8) * 2
        left = [row.plain[half] for half in range(2) for row in rows]
        for key in range(0, self.tiling.columns, 16):
            words = ptx.load_matrices(own + key * _KEY_BYTES)
            if self.dtype is not cutlass.BFloat16:
                words = [ptx.pack(self.dtype, *ptx.unpack(cutlass.BFloat16, word)) for word in words]
            for half in range(2):
                _add(scores, key // 2 + half * 4, self.dtype, left, words[2 * half : 2 * half + 2])
        return scores

    def share_scales(self, scales: list[Float32]) -> tuple[list[Float32], Words]:
        """The factors of the weights, and for each pair of keys those of what `widened` gives.

        Weights in bf16 have the range for a whole scale. In fp16 the values take its power of two.
        """
        if self.dtype is cutlass.BFloat16:
            return scales, [ptx.pack(self.dtype, *[Float32(2.0**120)] * 2)] * (len(scales) // 2)
        bits = [scale.bitcast(Int32) for scale in scales]
        powers = [(x & -0x800000).bitcast(Float32) for x in bits]
        mantissas = [(x & 0x7FFFFF | 0x3F800000).bitcast(Float32) for x in bits]
        return mantissas, [ptx.pack(self.dtype, *powers[i : i + 2]) for i in range(0, len(powers), 2)]

    def widened(self, word: Int32) -> Words:
        """From two features of two keys: the first feature of both, and the second.

        With its sign moved up, a code reads as a bf16 that is 2 ** 120 times smaller. A NaN does not, but the
        scores have seen it.
        """
        code = "prmt.b32 %0, %1, 0, %2;"
        if self.dtype is not cutlass.BFloat16:
            return list(
                fp8.widen(ptx.asm(code, word, Int32(0x3120), returns=[Int32]), self.call.spec.converts)
            )
        signed = (ptx.asm(code, word, Int32(selector), returns=[Int32]) for selector in (0xA280, 0xB391))
        return [(pair << 4) & ~0x780F780F for pair in signed]

    def add_values(
        self, sums: cute.Tensor, stage: Int32, weights: cute.Tensor, scales: list[Float32]
    ) -> None:
        """Of every 16 features, `sums` has the even ones and then the odd ones.

        Up to eight heads have the odd ones in the band's spare rows, which halves the registers.
        """
        (factors, powers), lane = self.share_scales(scales), ptx.lane()
        words = [
            ptx.pack(self.dtype, *(weights[i + odd] * factors[i // 4 * 2 + odd] for odd in range(2)))
            if half_of(i) < len(self.heads())
            else Int32(0)
            for i in range(0, cute.size(weights), 2)
        ]
        own = self.key_at(stage, lane & 15) + _group() * GROUP_WIDTH + (lane >> 4) * 16
        for key in range(0, self.tiling.columns, 16):
            for first in range(0, GROUP_WIDTH, 32):
                codes = ptx.load_matrices(own + (key * _KEY_BYTES + first), transposed=True)
                pairs = [
                    [multiply_pairs(self.dtype, x, powers[key // 8 + i % 2]) for x in self.widened(word)]
                    for i, word in enumerate(codes)
                ]
                for i, right in enumerate((*zip(*pairs[:2], strict=True), *zip(*pairs[2:], strict=True))):
                    left, place = words[key // 4 : key // 4 + 4], first // 2 + i * 4
                    if self.call.spec.half_band:
                        left, place = [left[j ^ i % 2] for j in range(4)], place // 8 * 4
                    _add(sums, place, self.dtype, left, list(right))

    def visit(self, queries: list[_Query], rows: SparseForward, sums: cute.Tensor, stage: Int32) -> None:
        scales = self.scales(stage)
        scores, crew = self.score(queries, stage, scales), HalfCrew if self.call.spec.half_band else Crew
        crew(GROUPS, ptx.shared_base() + _shared_offsets(self.tiling)[1]).add_up([scores])
        gather.hide(
            scores, [ptx.load("shared", self.skipped_at(stage, ptx.lane() & (self.tiling.columns - 1)))]
        )
        place: Any = Cleared()
        tile = rows.open(place, scores)
        tile.rescale(sums)
        pipeline.weigh_early(tile, scores, cute.size(scores))
        tile.close()
        self.add_values(sums, stage, scores, scales)

    def write(self, rows: SparseForward, sums: cute.Tensor) -> None:
        odd = 2 * len(self.heads())  # how far an odd feature lies from the even one before it
        for half, (head, exists) in enumerate(self.heads()):
            found, saves = rows.normaliser(half), exists & (_group() == 0) & (ptx.lane() & 3 == 0)
            share = rows.normalisers.close(self.work.row, head, found.offset, found.shift, saves)
            factor = share * ptx.real("rcp.approx.ftz", found.total)
            own = self.call.given.out.at(self.work.row, head, _group() * GROUP_WIDTH + (ptx.lane() & 3) * 4)
            for first in range(0, GROUP_WIDTH, 16):
                evens = (first // 8 * odd + half * 2 + i for i in range(2))
                words = (ptx.pack(self.dtype, sums[i] * factor, sums[i + odd] * factor) for i in evens)
                ptx.store("global", own + first * 2, *words, when=exists)

    @cute.jit
    def run(self) -> None:
        stages, rows = self.tiling.stages, self.call.given.follow()
        (sums,) = tiles.accumulators(1, GROUP_WIDTH >> self.call.spec.half_band)
        slots = [self.slot(i) for i in range(stages)]
        for i in cutlass.range_constexpr(stages - 1):
            self.start(i, i, slots[i])
        queries = [self.query(head) for head, _ in self.heads()]
        rows.row_max.fill(NO_MAX)
        slot, stage, free = slots[-1], Int32(0), Int32(stages - 1)
        steps = ptx.ceil_divide(self.call.selection.extent(self.work), self.tiling.columns)
        for step in cutlass.range(steps, unroll=1):
            following = self.slot(step + stages)
            cute.arch.cp_async_wait_group(stages - 2)
            cute.arch.sync_threads()
            self.start(step + (stages - 1), free, slot)
            self.visit(queries, rows, sums, stage)
            slot, stage, free = following, ptx.select(stage == stages - 1, 0, stage + 1), stage
        self.write(rows, sums)
        cute.arch.cp_async_wait_group(0)


@cute.kernel
def _forward(call: SparseCall) -> None:
    _Block(call, call.selection.work(Int32(0))).run()


def launch(call: SparseCall, stream: Any) -> None:
    tiling = call.spec.tiling
    assert tiling.threads == GROUPS * 32
    key_walk.launch(
        _forward(call),
        call.selection,
        tiling,
        _shared_offsets(tiling)[-1],
        stream,
        carveout=call.spec.carveout,
    )
