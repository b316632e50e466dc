"""The backward of sparse MLA, in one sweep. A block of eight warps has 16 to 64 heads of one query.

The warps share out each phase of a step anew, and a barrier ends each.

| Phase | A warp's share |
| --- | --- |
| Dots | 16 heads and a slice of the features. Half of a crew finds scores, half the weights' gradients |
| Weights | The crew's first warp adds those up, and writes the weights and the scores' gradients |
| `dq` | 64 features of all the heads. Some warps also have 32 of the last 64, and their mean, for 16 heads |
| `dkv` | Strips of 32 features, which it adds to the keys' sums |

`q` and `dout` stay in shared memory, at 34 KiB for 16 heads, since `dkv` needs them transposed. That leaves
room for one tile of keys. It is enough, as the next one loads during the last phase.
A thread has up to 144 registers of `dq`, and may hold its slice for the dots in up to 64 more.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.tiles import BAND, Tile, Words
from keen_attn.kernels.sparse import key_walk
from keen_attn.kernels.sparse.key_walk import KeyWalk
from keen_attn.kernels.sparse.sm80 import gather
from keen_attn.kernels.sparse.sm80.gather import STRIP
from keen_attn.kernels.sparse.sm80.rows import HeadBand, slices
from keen_attn.kernels.sparse.softmax import SparseCall
from keen_attn.kernels.specs.wide import VALUE_DIM, SparseTiling

_WARPS = 8
_SHARE = VALUE_DIM // _WARPS


@dataclass(frozen=True)
class _Shared:
    q: Tile
    dout: Tile
    keys: Tile
    weights: Tile
    gradients: Tile  # of the scores
    dots: Int32  # the partial ones, of each warp but the first of a crew
    end: Int32

    @staticmethod
    def at(address: Any, tiling: SparseTiling, width: int, dtype: Any) -> "_Shared":
        rows, columns, found = tiling.rows, tiling.columns, []
        for shape in (rows, width), (rows, VALUE_DIM), (columns, width), (rows, columns), (rows, columns):
            found.append(Tile.at(address, *shape, dtype))
            address += shape[0] * shape[1] * 2
        q, dout, keys, weights, gradients = found
        end = address + rows * (tiling.crew - 1) * columns * 4
        return _Shared(q, dout, keys, weights, gradients, address, end)


class _Block:
    def __init__(self, call: SparseCall, tiling: SparseTiling) -> None:
        assert tiling.threads == _WARPS * 32 and tiling.stages == 1 and call.sums is not None
        self.call, self.sums, self.tiling, self.width = call, call.sums, tiling, call.spec.width
        self.half = tiling.crew // 2  # how many of a crew find scores
        self.shared = _Shared.at(ptx.shared_base(), tiling, self.width, call.kv.dtype)
        copies = gather.WarpCopies(tiling.threads)
        self.walk = KeyWalk.of(call.selection, call.kv, self.shared.keys, tiling.stages, copies)
        self.warp = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
        self.band = HeadBand(self.walk, ptx.divide(self.warp, tiling.crew))
        # Warps four apart share a tensor core. They take opposite roles, as they already do in a crew of
        # eight, since the scores are more work.
        self.member = (self.warp ^ (self.warp >> 2) * (self.half % 4)) & (tiling.crew - 1)
        own_parts = tiling.score_parts // self.half
        first_part = (self.member & (self.half - 1)) * own_parts
        self.parts = [slices(self.width, first_part + i, tiling.score_parts) for i in range(own_parts)]
        assert own_parts == 1 or not tiling.holds
        self.rows = call.given.follow()
        self.dq = tiles.accumulators(tiling.rows // BAND, _SHARE)
        self.last = tiles.accumulators(2, STRIP)  # of `dq`, and of the mean key

    @cute.jit
    def run(self) -> None:
        walk, shared = self.walk, self.shared
        walk.copies.copy_heads(shared.q, self.call.rows[0], walk.selection, walk.work)
        walk.copies.copy_heads(shared.dout, self.call.rows[1], walk.selection, walk.work)
        ids = walk.start(Int32(0), walk.read(0))
        if self.member == 0:
            self.rows.begin(self.band)
        tiles.await_copies()
        held = tiles.load_operand(self.left(0)) if cutlass.const_expr(self.tiling.holds) else None
        factor = self.sums.in_units(self.call.given.inverse_gain(walk.work.query))
        for step in cutlass.range(self.walk.steps, unroll=1):
            ids = self.step(step, ids, held, factor)
        self.write()

    def step(self, step: Int32, ids: list[Int32], held: list[Words] | None, factor: Any) -> list[Int32]:
        """Returns the ids of the next."""
        coming, dots = self.walk.read(step + 1), tiles.accumulators(len(self.parts), self.tiling.columns)
        for part, (own, spans) in enumerate(zip(dots, self.parts, strict=True)):
            tiles.dot_rows([own], held or self.left(part), self.shared.keys.take_features(*spans[0]))
        self.settle(dots, ids)
        cute.arch.sync_threads()
        keys = self.shared.keys.take_features(self.warp * _SHARE, _SHARE)
        tiles.add_product(self.dq, tiles.load_operand(self.shared.gradients), keys)
        self.for_last_features(self.add_last_dq)
        cute.arch.sync_threads()
        coming = self.walk.start(step + 1, coming)
        self.scatter(gather.own_keys(ids, self.tiling.columns), factor)
        tiles.await_copies()
        return coming

    def own(self, tile: Tile) -> Tile:
        return tile.take_rows(self.band.index * BAND, BAND)

    def left(self, part: int) -> Tile:
        """One of the warp's slices of `q` or of `dout`."""
        address = ptx.select(self.member < self.half, self.shared.q.address, self.shared.dout.address)
        either = Tile.at(address, self.tiling.rows, VALUE_DIM, self.shared.q.dtype)
        return self.own(either).take_features(*self.parts[part][0])

    def dots_at(self, member: Any, i: int) -> Int32:
        slot = self.band.index * (self.tiling.crew - 1) + member - 1
        return self.shared.dots + slot * (BAND * self.tiling.columns * 4) + i * 128 + ptx.lane() * 16

    @cute.jit
    def settle(self, parts: list[cute.Tensor], ids: list[Int32]) -> None:
        """End the first phase, and do the second."""
        if cutlass.const_expr(self.width > VALUE_DIM):
            if self.member < self.half:
                self.add_last_scores(parts)
        dots = _add_up(parts)
        if self.member != 0:
            for i in cutlass.range_constexpr(0, cute.size(dots), 4):
                ptx.store("shared", self.dots_at(self.member, i), *[dots[i + j] for j in range(4)])
        cute.arch.sync_threads()
        if self.member == 0:
            self.weigh(dots, ids)

    def add_last_scores(self, parts: list[cute.Tensor]) -> None:
        for dots, spans in zip(parts, self.parts, strict=True):
            q, keys = (tile.take_features(*spans[1]) for tile in (self.own(self.shared.q), self.shared.keys))
            tiles.dot_rows([dots], q, keys)

    def weigh(self, scores: cute.Tensor, ids: list[Int32]) -> None:
        rows, count, weight_gradients = self.rows, cute.size(scores), []
        for first in range(0, count, 4):
            members = range(1, self.tiling.crew)
            others = [ptx.load("shared", self.dots_at(member, first), 4, Float32) for member in members]
            for i, *terms in zip(range(first, first + 4), *others, strict=True):
                scores[i] = ptx.add_in_pairs([scores[i], *terms[: self.half - 1]])
                weight_gradients.append(ptx.add_in_pairs(terms[self.half - 1 :]))
        gather.hide(scores, ids)
        rows.adjust_if_needed(None, scores)
        results = pipeline.differentiate(rows, scores, weight_gradients, self.shared.weights.dtype)
        for tile, words in zip((self.shared.weights, self.shared.gradients), results, strict=True):
            tiles.store_operand(self.own(tile), [words])

    @cute.jit
    def for_last_features(self, action: Any) -> None:
        """Call `action(band, first feature)` if the warp has a strip of `dq` past the values' features."""
        if cutlass.const_expr(self.width > VALUE_DIM):
            if self.warp < 2 * (self.tiling.rows // BAND):
                action(self.warp >> 1, VALUE_DIM + (self.warp & 1) * STRIP)

    def add_last_dq(self, band: Int32, first: Int32) -> None:
        gradients, weights = (
            tiles.load_operand(tile.take_rows(band * BAND, BAND))
            for tile in (self.shared.gradients, self.shared.weights)
        )
        tiles.add_product(self.last, gradients + weights, self.shared.keys.take_features(first, STRIP))

    @cute.jit
    def scatter(self, keys: list[Int32], factor: Any) -> None:
        for first in cutlass.range_constexpr(0, VALUE_DIM, _WARPS * STRIP):
            self.add_strip(keys, first + self.warp * STRIP, 2, factor)
        if cutlass.const_expr(self.width > VALUE_DIM):
            if self.warp >= _WARPS - 2:
                self.add_strip(keys, VALUE_DIM + (self.warp & 1) * STRIP, 1, factor)

    def add_strip(self, keys: list[Int32], first: Int32, products: int, factor: Any) -> None:
        shared, accs = self.shared, tiles.accumulators(STRIP // BAND, self.tiling.columns)
        for rows, left in [(shared.q, shared.gradients), (shared.dout, shared.weights)][:products]:
            tiles.dot_columns(accs, rows.take_features(first, STRIP), left)
        gather.add_strip(self.sums, keys, first, accs, factor)

    def corrections_at(self, band: Any) -> Int32:
        """They take the place of the dots."""
        return self.shared.dots + band * 128 + (ptx.lane() >> 2) * 16

    @cute.jit
    def share_corrections(self) -> None:
        if self.member == 0:
            of_out, of_sums = self.rows.corrections(self.band)
            address = self.corrections_at(self.band.index)
            ptx.store("shared", address, *of_out, *of_sums, when=ptx.lane() & 3 == 0)
        cute.arch.sync_threads()

    def write(self) -> None:
        given = self.call.given

        def write_last(band: Int32, first: Int32) -> None:
            leaks = ptx.load("shared", self.corrections_at(band) + 8, 2, Float32)
            given.write_last(HeadBand(self.walk, band), *self.last, first, leaks)

        self.share_corrections()
        for band, acc in enumerate(self.dq):
            leaks = ptx.load("shared", self.corrections_at(band), 2, Float32)
            given.write(HeadBand(self.walk, band), acc, self.warp * _SHARE, leaks)
        self.for_last_features(write_last)


def _add_up(parts: list[cute.Tensor]) -> cute.Tensor:
    for i in range(cute.size(parts[0])):
        parts[0][i] = ptx.add_in_pairs([part[i] for part in parts])
    return parts[0]


@cute.kernel
def _backward(call: SparseCall, tiling: Constexpr[SparseTiling]) -> None:
    _Block(call, tiling).run()


def launch(call: SparseCall, tiling: SparseTiling, stream: Any) -> None:
    shared_bytes = _Shared.at(0, tiling, call.spec.width, call.kv.dtype).end
    key_walk.launch(_backward(call, tiling), call.selection, tiling, shared_bytes, stream)
