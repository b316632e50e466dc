"""The scores of a paged cache: a block has up to four queries of one request, and one split of its keys.

Few queries share a key, so the work is bound by memory nearly as much as by its products. Every warp holds
all the queries in registers, and takes its own tiles of keys through its own ring. Codes stay as they are in
shared memory, and are widened on their way to the tensor cores.

Scores go to the block's `Lists`, which are narrowed only if the split has more keys than they have room for.
The merge then selects among each row's lists, and the sort orders the ids and turns them into slots.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80.tiles import BAND, Tile, Words, copy_or_clear
from keen_attn.kernels.device.tensors import integers
from keen_attn.kernels.indexer import ranking, sort
from keen_attn.kernels.indexer.lists import STATE_BYTES, Lists
from keen_attn.kernels.indexer.paged.problem import PagedProblem
from keen_attn.kernels.indexer.problem import Inputs, Share
from keen_attn.kernels.indexer.sm80 import merge as block_merge
from keen_attn.kernels.indexer.sm80.keys import widen
from keen_attn.kernels.indexer.sm80.scores import Scores, add_across, fresh_thread
from keen_attn.kernels.indexer.sm90 import merge as cluster_merge
from keen_attn.kernels.specs.dsa_paged import PagedIndexerNumbers, PagedIndexerSpec
from keen_attn.kernels.specs.indexer import HEAD_DIM, IndexerNumbers

_KEYS = PagedIndexerSpec.key_tile  # one for each lane
_STAGE_BYTES = _KEYS * (HEAD_DIM + 4)  # their codes, and then their scales


def _ring_bytes(spec: PagedIndexerSpec) -> int:
    return spec.stages * _STAGE_BYTES


@dataclass(frozen=True)
class _Ring:
    """A warp's keys from `first` up to `end`. The block's warps take tiles in turn."""

    problem: PagedProblem
    address: Int32
    request: Int32
    first: Int32
    end: Int32

    def key(self, step: Any) -> Int32:
        """The first of a step."""
        return self.first + step * (self.problem.spec.warps * _KEYS)

    @property
    def steps(self) -> Int32:
        return ptx.ceil_divide(ptx.most(self.end - self.first, 0), self.problem.spec.warps * _KEYS)

    def tile(self, step: Any) -> Tile:
        stages = self.problem.spec.stages
        address = self.address + (step - ptx.divide(step, stages) * stages) * _STAGE_BYTES
        return Tile.at(address, _KEYS, HEAD_DIM // 2, cutlass.Float16)

    def scale_at(self, step: Any, row: Int32) -> Int32:
        return self.tile(step).address + _KEYS * HEAD_DIM + row * 4

    def look_up(self, step: Any) -> Int32:
        key = self.key(step) + ptx.lane()
        return self.problem.cache.page_of(self.request, key, key < self.end)

    def start(self, step: Any, page: Int32) -> None:
        """Each lane finds one key, and eight lanes copy each."""
        codes, scale = self.problem.cache.locate(self.key(step) + ptx.lane(), page)
        copy_or_clear(self.scale_at(step, ptx.lane()), scale, 4, codes != 0)
        for further in range(0, _KEYS, 4):
            row, piece = (ptx.lane() >> 3) + further % 8, ptx.lane() & 7
            source = ptx.shuffle_wide(codes, row + further // 8 * 8)
            target = self.tile(step).element(row, piece * 8, further // 8 * 8)
            copy_or_clear(target, source + piece * 16, 16, source != 0)
        cute.arch.cp_async_commit_group()


@dataclass(frozen=True)
class _Scorer(Scores):
    problem: PagedProblem
    lists: Lists
    warp: Int32

    @cute.jit
    def run(self) -> None:
        problem, spec, group = self.problem, self.spec, ptx.divide(ptx.block(), self.problem.splits)
        share = Share(group * spec.group, ptx.block() - group * problem.splits, problem.splits)
        self.lists.begin(share, ptx.thread())
        key, end = problem.split_range(share.first_row, share.split)
        room, count = problem.capacity, self.lists.counts + self.warp * 4
        cute.arch.sync_threads()
        while key < end:
            self.sweep(share, key, ptx.least(key + room, end))
            key, room = key + room, problem.capacity >> 1
            cute.arch.sync_threads()
            if key < end:
                if self.warp < spec.group:
                    self.make_room(share, ptx.load("shared", count) > room)
                cute.arch.sync_threads()
        ptx.admit_successor(spec.clusters)
        if (self.warp < spec.group) & (ptx.lane() == 0):
            ptx.store("global", problem.count_address(ptx.block(), self.warp), ptx.load("shared", count))

    @cute.jit
    def make_room(self, share: Share, crowded: Boolean) -> None:
        """In the warp's list. The rings are idle, and hold the histograms."""
        if crowded:
            lane = fresh_thread() & 31
            self.lists.narrow(share, self.warp, Boolean(False), ptx.shared_base(), self.warp, lane)

    @cute.jit
    def sweep(self, share: Share, first: Int32, end: Int32) -> None:
        """Each sweep reads the queries anew, which leaves their registers to any narrowing in between."""
        stages, address = self.spec.stages, ptx.shared_base() + self.warp * _ring_bytes(self.spec)
        request = self.problem.request_of(share.first_row)
        ring = _Ring(self.problem, address, request, first + self.warp * _KEYS, end)
        pages = [ring.look_up(i) for i in range(stages)]
        for i in cutlass.range_constexpr(stages - 1):
            ring.start(i, pages[i])
        page, lane = pages[-1], fresh_thread() & 31
        queries, weights = self.queries(share, lane, self.spec.converts), self.weights(share, lane)
        for step in cutlass.range(ring.steps, unroll=1):
            cute.arch.cp_async_wait_group(stages - 2)
            cute.arch.sync_warp()
            ring.start(step + (stages - 1), page)
            page = ring.look_up(step + stages)
            self.score(ring, step, queries, weights)
        cute.arch.cp_async_wait_group(0)

    def score(self, ring: _Ring, step: Int32, queries: list[Words], weights: list[Float32]) -> None:
        bands = (self.operands(ring.tile(step), row) for row in range(0, _KEYS, BAND))
        sums = [x for keys in bands for x in self.band_sums(keys, cutlass.Float16, queries, weights)]
        rows = self.own_keys(Int32(0), _KEYS)
        scales = [ptx.load("shared", ring.scale_at(step, row), 1, Float32) for row in rows]
        scores = [x * scale for x, scale in zip(add_across(sums, self.spec.query_lanes), scales, strict=True)]
        self.lists.append(self.query_of(ptx.lane()), [ring.key(step) + row for row in rows], [scores])

    def operands(self, tile: Tile, row: int) -> Iterator[tuple[int, Words]]:
        """Each 32 codes serve two steps of the products, in the order that the queries have."""
        for step in range(HEAD_DIM // 32):
            first, second = widen(tile.square(row, step * 16, True), self.spec.converts)
            yield from ((step, first), (step + HEAD_DIM // 32, second))


@cute.kernel
def _select(problem: PagedProblem, inputs: Inputs) -> None:
    spec, warp = problem.spec, Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5))
    states = ptx.shared_base() + spec.warps * _ring_bytes(spec)
    _Scorer(problem, inputs, Lists(problem, states, states + spec.group * STATE_BYTES), warp).run()


@cute.kernel
def _finish(problem: PagedProblem, mailbox: Int64) -> None:
    """A request with a fault gets no keys."""
    request, (start, length) = problem.request_of(ptx.block()), problem.range_of(ptx.block())
    fault = problem.fault(request, sort.THREADS)
    ptx.store("global", mailbox, fault, request, when=(fault != 0) & (ptx.thread() == 0) & (mailbox != 0))
    sort.sort_row(problem, start, ptx.select(fault == 0, length, 0), problem.spec.clusters)


@dataclass(frozen=True)
class _Call:
    spec: PagedIndexerSpec

    @cute.jit
    def run(self, scratch: cute.Tensor, numbers: tuple, more: tuple, stream: Any) -> None:
        """`scratch` tells the device."""
        n, paged, spec = IndexerNumbers(*numbers), PagedIndexerNumbers(*more), self.spec
        problem = PagedProblem.over(n, paged, spec)
        _select(problem, Inputs.of(n)).launch(
            grid=[problem.blocks, 1, 1],
            block=[spec.warps * 32, 1, 1],
            smem=spec.warps * _ring_bytes(spec) + spec.group * (STATE_BYTES + 4),
            min_blocks_per_mp=spec.residents,
            preferred_smem_carveout=100,
            stream=stream,
        )
        (cluster_merge if cutlass.const_expr(spec.clusters) else block_merge).merge(problem, stream)
        sort.launch(_finish(problem, paged.mailbox), problem, stream, early=spec.clusters)


def build(spec: PagedIndexerSpec) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    assert ranking.HISTOGRAM_BYTES <= _ring_bytes(spec)
    scratch = make_fake_tensor(cutlass.Uint8, (cute.sym_int64(),), (1,), assumed_align=16)
    numbers = (integers(len(each._fields)) for each in (IndexerNumbers, PagedIndexerNumbers))
    return _Call(spec).run, (scratch, *numbers, make_fake_stream(use_tvm_ffi_env_stream=True))
