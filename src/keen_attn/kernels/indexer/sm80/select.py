"""The indexer's kernel on warp-level products: persistent blocks score groups of queries against their keys.

All warps have one role. Each keeps 1, 2 or 4 queries in registers, with their heads as the columns of its
products, and reads every key of a tile as a row. So one `ldmatrix` feeds up to eight products. The block
copies the next tile meanwhile, and meets once a tile. If a list of candidates could then overflow, all warps
narrow theirs at once, since they would otherwise wait for each in turn. The SM's other block fills the pause.

Tiles come in bit-reversed order, so scores that rise or cluster pass a bound no more often than random ones.
`index_merge` then joins any split rows, and `index_sort` orders the ids.

Shared memory: two tiles of keys, 16 KiB each at 64 keys, which hold the warps' histograms while they narrow.
Registers: up to 128 of queries, 16 of weights, and 32 for each 16 keys whose products are in flight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80.tiles import BAND, Tile, Words
from keen_attn.kernels.indexer import ranking
from keen_attn.kernels.indexer.lists import STATE_BYTES, Lists
from keen_attn.kernels.indexer.problem import IndexProblem, Inputs, Matrix, Share, fake_arguments
from keen_attn.kernels.indexer.sm80.keys import KeyTiles
from keen_attn.kernels.indexer.sm80.merge import merge
from keen_attn.kernels.indexer.sm80.scores import Scores, add_across, fresh_thread
from keen_attn.kernels.indexer.sort import sort
from keen_attn.kernels.specs.indexer import HEAD_DIM, IndexerNumbers, WarpIndexerSpec


def _sync_any(condition: Boolean) -> Boolean:
    """A barrier for the block, which tells whether any thread met the condition."""
    code = "{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, 0, p; selp.b32 %0, 1, 0, p; }"
    # Through a vote, the assembler knows that a warp's lanes agree.
    return cute.arch.vote_any_sync(ptx.asm(code, Int32(condition), returns=[Int32]) != 0)


@dataclass(frozen=True)
class _Order:
    """A share's tiles. A *place* counts in the top bits of a word, so that reversed it is a tile's index."""

    first: Int32
    count: Int32

    def tile(self, place: Int32) -> Int32:
        return self.first + Int32(cute.arch.brev(place))

    def after(self, place: Int32) -> Int32:
        """Every other place is in the lower half of the tiles, so at most one is skipped."""
        step = Int32(1) << Int32(cute.arch.clz(ptx.most(self.count - 1, 1)))
        place += step
        return place + ptx.select(Int32(cute.arch.brev(place)) < self.count, 0, step)


@dataclass(frozen=True)
class _Scorer(Scores):
    keys: KeyTiles
    lists: Lists
    warp: Int32

    @cute.jit
    def run(self) -> None:
        problem, own = self.problem, self.warp * self.spec.warp_queries
        for turn in cutlass.range(problem.turns(), unroll=1):
            share = problem.share(turn)
            self.lists.begin(share, fresh_thread())
            order = _Order(*problem.tile_range(share))
            place, left, ends = Int32(0), order.count, Boolean(False)
            cute.arch.sync_threads()
            while not ends:
                if left > 0:
                    place, left = self.sweep(share, order, place, left)
                ends = left == 0
                for query in cutlass.range(own, own + self.spec.warp_queries, unroll=1):
                    self.lists.narrow(share, query, ends, self.keys.address, self.warp, fresh_thread() & 31)
                cute.arch.sync_threads()

    @cute.jit
    def sweep(self, share: Share, order: _Order, place: Int32, left: Int32) -> tuple[Int32, Int32]:
        """Score tiles until none is left, or a list lacks room for another.

        Each sweep reads the queries anew, which leaves their registers to the narrowing in between.
        """
        size, stage, crowded = self.spec.key_tile, Int32(0), Boolean(False)
        key = order.tile(place) * size
        self.keys.start(stage, key, self.problem.keys)
        lane = fresh_thread() & 31
        queries, weights = self.queries(share, lane), self.weights(share, lane)
        self.keys.land(stage)
        cute.arch.sync_threads()
        while (left > 0) & ~crowded:
            place, left = order.after(place), left - 1
            next_key = order.tile(place) * size
            self.keys.start(stage ^ 1, next_key, ptx.select(left > 0, self.problem.keys, 0))
            length = self.score_tile(stage, key, queries, weights)
            key, stage = next_key, stage ^ 1
            self.keys.land(stage)
            crowded = _sync_any(length > self.problem.capacity - size)
        return place, left

    def query_of(self, lane: Int32) -> Int32:
        return self.warp * self.spec.warp_queries + super().query_of(lane)

    @cute.jit
    def score_tile(self, stage: Int32, key: Int32, queries: list[Words], weights: list[Float32]) -> Int32:
        run, length = self.spec.key_run, Int32(0)
        for row in cutlass.range(0, self.spec.key_tile, run, unroll=1):
            keys = self.keys.tile(stage).take_rows(row, run)
            length = ptx.most(length, self.score(keys, key + row, queries, weights))
        return length

    def score(self, tile: Tile, first_key: Int32, queries: list[Words], weights: list[Float32]) -> Int32:
        """Returns how long this thread made its list, if at all."""
        keys = self.own_keys(first_key, tile.rows)
        if self.spec.scaled:
            scales = self.inputs.scales(keys, self.problem.keys)
            cute.arch.sync_warp()  # or the assembler moves these loads down to their use
        sums = []
        for row in range(0, tile.rows, BAND):
            operands = ((step, tile.square(row, step * 16, True)) for step in range(HEAD_DIM // 16))
            sums += self.band_sums(operands, tile.dtype, queries, weights)
        scores = add_across(sums, self.spec.query_lanes)
        if self.spec.scaled:
            scores = [score * scale for score, scale in zip(scores, scales, strict=True)]
        return self.lists.append(self.query_of(ptx.lane()), keys, [scores])[0]


@cute.kernel
def _select(
    problem: IndexProblem, inputs: Inputs, k: Matrix, spec: cutlass.Constexpr[WarpIndexerSpec]
) -> None:
    states = ptx.shared_base() + 2 * spec.tile_bytes
    lists = Lists(problem, states, states + spec.group * STATE_BYTES)
    warp = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
    _Scorer(problem, inputs, KeyTiles(spec, k, ptx.shared_base()), lists, warp).run()


@dataclass(frozen=True)
class _Call:
    spec: WarpIndexerSpec

    @cute.jit
    def run(self, k: cute.Tensor, numbers: tuple, stream: Any) -> None:
        n, spec = IndexerNumbers(*numbers), self.spec
        problem = IndexProblem.of(n, spec)
        keys = Matrix(Int64(k.iterator.toint()), Int64(k.stride[0]) * 2, Int64(0))
        _select(problem, Inputs.of(n), keys, spec).launch(
            grid=[problem.blocks, 1, 1],
            block=[spec.threads, 1, 1],
            smem=2 * spec.tile_bytes + spec.group * (STATE_BYTES + 4),
            min_blocks_per_mp=spec.residents,
            preferred_smem_carveout=100,
            stream=stream,
        )
        merge(problem, stream)
        sort(problem, stream, early=False)


def build(spec: WarpIndexerSpec) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    assert spec.warps * ranking.HISTOGRAM_BYTES <= 2 * spec.tile_bytes
    return _Call(spec).run, fake_arguments()
