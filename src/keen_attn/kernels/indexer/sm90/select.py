"""The indexer's kernel: a persistent block on each SM scores a group of queries against their keys.

| Warps | Role | Registers |
| --- | --- | --- |
| 0 | `_Loader`: streams tiles of 128 keys, and calls for lists to be narrowed before they can overflow | 24 |
| 4 to 11 | `_Scorer`: two warpgroups in turn, each with 64 keys of a tile | 240 |

Keys are the rows of a product, and its columns are ordered so that a thread holds every head of its queries.
Scores go to the lists of `index_lists`. Tiles come in bit-reversed order, so scores that rise or cluster pass
a list's bound no more often than random ones. `index_merge` then joins any split rows, and `index_sort`
orders the ids.

Shared memory: 64 KiB of queries, a channel of four key tiles of 32 KiB, and a histogram for each warp.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, GridConstant, Int32
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental.cuda import TensorMap

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Allocator, Channel
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.device.sm90.tiles import Source, Tile
from keen_attn.kernels.device.sm90.turns import FREE_BARRIER, Turns
from keen_attn.kernels.device.tensors import ELEMENT_TYPES
from keen_attn.kernels.indexer import ranking
from keen_attn.kernels.indexer.lists import STATE_BYTES, Lists, add_head
from keen_attn.kernels.indexer.problem import IndexProblem, Inputs, Share, fake_arguments
from keen_attn.kernels.indexer.sm90.merge import merge
from keen_attn.kernels.indexer.sort import sort
from keen_attn.kernels.specs.indexer import KEY_TILE, IndexerNumbers, IndexerSpec

_STAGES, _WARPS = 4, 8
_WEIGHT_PITCH = 68 * 4  # 64 weights for each of four lanes, on different banks

# A step is a tile's first key, or one of these.
_NARROW, _END = -1, -2


@dataclass(frozen=True)
class _Shared:
    queries: Tile
    keys: Channel
    histograms: Int32
    weights: Int32
    states: Int32  # of `Lists`
    counts: Int32
    steps: Int32  # one for each stage of `keys`
    end: Any

    @staticmethod
    def at(base: Any, spec: IndexerSpec) -> "_Shared":
        memory, columns, words = Allocator(base), spec.group * spec.even_heads, spec.words
        queries = Tile.at(memory.take(columns * words * 2), columns, words, ELEMENT_TYPES[spec.dtype])
        buffers = memory.take(_STAGES * KEY_TILE * words * 2)
        keys = Channel(memory.take(_STAGES * 16), buffers, _STAGES, KEY_TILE * words * 2)
        sizes = (
            _WARPS * ranking.HISTOGRAM_BYTES,
            4 * _WEIGHT_PITCH,
            spec.group * STATE_BYTES,
            spec.group * 4,
            _STAGES * 4,
        )
        return _Shared(queries, keys, *map(memory.take, sizes), memory.end)  # type: ignore[call-arg]

    def key_tile(self, count: Int32) -> Tile:
        return Tile.at(self.keys.buffer(count), KEY_TILE, self.queries.width, self.queries.dtype)

    def step_address(self, count: Int32) -> Int32:
        return self.steps + (count & (_STAGES - 1)) * 4


@dataclass(frozen=True)
class _Loader:
    problem: IndexProblem
    shared: _Shared
    tensor_map: TensorMap
    source: Source

    @cute.jit
    def run(self) -> None:
        count = Int32(0)
        for turn in cutlass.range(self.problem.turns(), unroll=1):
            count &= 2 * _STAGES - 1  # the same stage and lap, and no overflow in the comparison below
            first, tile_count = self.problem.tile_range(self.problem.share(turn))
            bits = 32 - Int32(cute.arch.clz(ptx.most(tile_count - 1, 1)))
            # Lists shrink at the start and at each narrowing. That shows once the next step is released.
            stale_until = count + _STAGES
            for i in cutlass.range(Int32(1) << bits, unroll=1):
                tile = Int32(cute.arch.brev(i << (32 - bits)))
                if tile < tile_count:
                    self.shared.keys.acquire(count)
                    if count >= stale_until:
                        if self.may_overflow():
                            self.signal(count, _NARROW)
                            count += 1
                            stale_until = count + _STAGES
                            self.shared.keys.acquire(count)
                    self.load(count, (first + tile) * KEY_TILE)
                    count += 1
            self.shared.keys.acquire(count)
            self.signal(count, _END)
            count += 1

    def may_overflow(self) -> Boolean:
        """Scorers release a tile before they append, so one more than the channel holds may be uncounted."""
        listed = ptx.lane() < self.problem.spec.group
        code = "atom.shared.max.s32 %0, [%1], 0;"
        count = ptx.asm(code, self.shared.counts + ptx.lane() * 4, returns=[Int32], when=listed)
        return cute.arch.vote_any_sync(listed & (count > self.problem.capacity - (_STAGES + 1) * KEY_TILE))

    @cute.jit
    def signal(self, count: Int32, step: cutlass.Constexpr[int]) -> None:
        with cute.arch.elect_one():
            ptx.store("shared", self.shared.step_address(count), step)
            self.shared.keys.expect(count, 0)

    @cute.jit
    def load(self, count: Int32, key: Int32) -> None:
        channel = self.shared.keys
        with cute.arch.elect_one():
            ptx.store("shared", self.shared.step_address(count), key)
            channel.expect(count, channel.stage_bytes)
            box = key, self.problem.keys - key, Int32(0)
            self.source.load(self.tensor_map, self.shared.key_tile(count), channel.full_barrier(count), *box)


@dataclass(frozen=True)
class _Scorer:
    """Lane `c` of each four has the queries `c`, `4 + c`, ... of the group, with their heads in order."""

    problem: IndexProblem
    shared: _Shared
    inputs: Inputs
    warp: Int32  # among the scorers

    @property
    def turns(self) -> Turns:
        return Turns(self.warp >> 2, 2)

    @property
    def lists(self) -> Lists:
        return Lists(self.problem, self.shared.states, self.shared.counts)

    def sync(self) -> None:
        cute.arch.barrier(barrier_id=FREE_BARRIER, number_of_threads=_WARPS * 32)

    @cute.jit
    def run(self) -> None:
        count = Int32(0)
        self.turns.open()
        for turn in cutlass.range(self.problem.turns(), unroll=1):
            self.begin(self.problem.share(turn))
            step = Int32(_NARROW)
            while step == _NARROW:
                weights = self.weights()
                step = self.receive(count)
                while step >= 0:
                    self.score(count, step, weights)
                    count += 1
                    step = self.receive(count)
                self.shared.keys.release(count)
                count += 1
                self.sync()
                for query in cutlass.range(self.warp, self.problem.spec.group, _WARPS, unroll=1):
                    share, histograms = self.problem.share(turn), self.shared.histograms
                    self.lists.narrow(share, query, step == _END, histograms, self.warp, ptx.lane())
                self.sync()
        self.turns.close()

    def receive(self, count: Int32) -> Int32:
        self.shared.keys.wait(count)
        return ptx.load("shared", self.shared.step_address(count))

    def column(self, share: Share, column: Int32) -> tuple[Int32, Int32]:
        """The row and the head that a column of the product stands for. Padding repeats the last of each."""
        spec, own = self.problem.spec, (column >> 3) * 2 + (column & 1)
        query = ptx.divide(own, spec.even_heads)
        row = ptx.least(share.first_row + query * 4 + ((column >> 1) & 3), self.problem.rows - 1)
        return row, ptx.least(own - query * spec.even_heads, spec.heads - 1)

    @cute.jit
    def begin(self, share: Share) -> None:
        queries, thread = self.shared.queries, self.warp * 32 + ptx.lane()
        pieces = queries.width // 8
        piece = thread & (pieces - 1)
        for column in cutlass.range(
            ptx.divide(thread, pieces), queries.rows, _WARPS * 32 // pieces, unroll=1
        ):
            place = queries.take_panel(piece >> 3).address + column * 128 + ((piece ^ column) & 7) * 16
            address = self.inputs.q.at(*self.column(share, column)) + piece * 16
            ptx.asm("cp.async.cg.shared.global [%0], [%1], 16;", place, address)
        cute.arch.cp_async_commit_group()
        if thread < queries.rows:
            place = ((thread >> 1) & 3) * _WEIGHT_PITCH + (thread >> 3) * 8 + (thread & 1) * 4
            ptx.store(
                "shared",
                self.shared.weights + place,
                self.inputs.weight(*self.column(share, thread), hopper=True),
            )
        self.lists.begin(share, thread)
        cute.arch.cp_async_wait_group(0)
        cute.arch.fence_proxy("async.shared", space="cta")
        self.sync()

    def weights(self) -> list[Float32]:
        own = self.shared.weights + (ptx.lane() & 3) * _WEIGHT_PITCH
        return [
            x for i in range(0, self.shared.queries.rows, 8) for x in ptx.load("shared", own + i, 2, Float32)
        ]

    def score(self, count: Int32, first_key: Int32, weights: list[Float32]) -> None:
        spec, products = self.problem.spec, tiles.accumulator(self.shared.queries.rows)
        keys = [first_key + self.warp * 16 + (ptx.lane() >> 2) + 8 * half for half in range(2)]
        if spec.scaled:
            scales = self.inputs.scales(keys, self.problem.keys)
        self.turns.wait()
        own_keys = self.shared.key_tile(count).take_rows((self.warp >> 2) * 64, 64)
        tiles.dot_rows(products, own_keys, None, self.shared.queries)
        self.turns.hand_on()
        warpgroup.wait_group(0)
        self.shared.keys.release(count)

        scores = [[Float32(0.0), Float32(0.0)] for _ in range(spec.lane_queries)]
        for head in range(spec.heads):
            for query, pair in enumerate(scores):
                own = query * spec.even_heads + head
                for half in range(2):
                    product = products[own // 2 * 4 + half * 2 + own % 2]
                    pair[half] = add_head(pair[half], product, weights[own])
        if spec.scaled:
            scores = [[score * scale for score, scale in zip(pair, scales, strict=True)] for pair in scores]
        self.lists.append(ptx.lane() & 3, keys, scores)


@cute.kernel
def _select(tensor_map: GridConstant[TensorMap], problem: IndexProblem, inputs: Inputs, k: Source) -> None:
    shared = _Shared.at(ptx.shared_base(), problem.spec)
    warp = Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
    if ptx.thread() == 0:
        shared.keys.initialise(_WARPS)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if warp < 4:
        cute.arch.setmaxregister_decrease(24)
        if warp == 0:
            _Loader(problem, shared, tensor_map, k).run()
            cute.arch.griddepcontrol_launch_dependents()
    else:
        cute.arch.setmaxregister_increase(240)
        _Scorer(problem, shared, inputs, warp - 4).run()


@dataclass(frozen=True)
class _Call:
    spec: IndexerSpec

    @cute.jit
    def run(self, k: cute.Tensor, numbers: tuple, stream: Any) -> None:
        n = IndexerNumbers(*numbers)
        problem = IndexProblem.of(n, self.spec)
        tensor_map, source = Source.of(k, KEY_TILE, self.spec.words)
        _select(tensor_map, problem, Inputs.of(n), source).launch(
            grid=[problem.blocks, 1, 1],
            block=[128 + _WARPS * 32, 1, 1],
            smem=_Shared.at(0, self.spec).end,
            min_blocks_per_mp=1,
            stream=stream,
        )
        merge(problem, stream)
        sort(problem, stream, early=True)


def build(spec: IndexerSpec) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    return _Call(spec).run, fake_arguments()
