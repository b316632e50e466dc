"""For each id of a query, a sum over 64 of its heads: of attention's weights, or of the indexer's scores.

The heads stay in registers, and shared memory holds a ring of tiles of 32 keys. Attention walks its keys
twice, first for each head's log-sum-exp, so that nothing of the size heads by ids is ever stored. Where
the host has to weigh the heads, each walk is a launch of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.attention.weights.row_registers import half_of, pair
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import ELEMENT_TYPES, GlobalTensor, fake_tensor, integers
from keen_attn.kernels.sparse import key_walk
from keen_attn.kernels.sparse.key_walk import KeyWalk, Products, Tile
from keen_attn.kernels.sparse.loss.norms import Norms, RunningNorms, weight
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.specs.wide import HeadSumsSpec, SelectionNumbers

_COLUMNS = 32
_WARP_SUMS_BYTES = 4 * _COLUMNS * 4


@dataclass(frozen=True)
class _Call:
    selection: Selection
    q: GlobalTensor
    keys: GlobalTensor
    weights: Int64  # the indexer's, fp32 `[queries, heads]`
    sums: Int64  # fp32 `[queries, head tiles, ids]`. What stands at an id that does not count is undefined
    norms: Norms  # if it has an address, a launch without `sums` writes them, and one with `sums` reads them
    factor: Float32  # from attention's score to an exponent of 2; above 0
    spec: Constexpr[HeadSumsSpec]
    products: Constexpr[Products]

    @property
    def tile_bytes(self) -> int:
        return self.spec.tiling.key_bytes(self.spec.width)


@dataclass(frozen=True)
class _Block:
    call: _Call
    walk: KeyWalk
    held: Any
    warp_sums: Int32

    def scores(self, keys: Tile) -> cute.Tensor:
        scores = self.call.products.dot_rows(self.held, keys)
        self.call.products.finish()
        return scores

    def add_up_weights(self) -> None:
        call, query, norms = self.call, self.walk.work.query, [pair(), pair()]
        heads, running = call.selection.own_heads(self.walk.work), RunningNorms(call.factor)

        def visit(step: Int32, keys: Tile, ids: list[Int32]) -> None:
            seen = cute.arch.vote_ballot_sync(ids[0] >= 0) >> (ptx.lane() & 3) * 2
            scores = self.scores(keys)
            shown = (seen & 1 << i // 4 * 8 + i % 2 != 0 for i in range(cute.size(scores)))
            running.add([ptx.select(x, scores[i], -math.inf, Float32) for i, x in enumerate(shown)])

        def measure() -> None:
            self.walk.run(visit)
            for half, norm in enumerate(norms):
                norm[0], norm[1] = running.finish(half)

        def load() -> None:
            for (head, _), norm in zip(heads, norms, strict=True):
                norm[0], norm[1] = call.norms.load(query, head)

        def store() -> None:
            for (head, exists), norm in zip(heads, norms, strict=True):
                call.norms.store(query, head, (norm[0], norm[1]), exists & (ptx.lane() & 3 == 0))

        def add_up() -> None:
            self.add_up(lambda score, half: weight(score, norms[half], call.factor))

        ptx.choose((call.norms.address == 0) | (call.sums == 0), measure, load)
        ptx.choose(call.sums == 0, store, add_up)

    def add_up(self, term: Callable[[Float32, int], Float32]) -> None:
        """Write each column's sum of `term(score, half)` over the heads that exist."""
        selection, lane = self.call.selection, ptx.lane()
        heads = selection.own_heads(self.walk.work)

        def visit(step: Int32, keys: Tile, ids: list[Int32]) -> None:
            scores = self.scores(keys)
            terms = [
                ptx.select(heads[half_of(i)][1], term(scores[i], half_of(i)), 0.0, Float32)
                for i in range(cute.size(scores))
            ]
            sums = [terms[i + j] + terms[i + j + 2] for i in range(0, len(terms), 4) for j in range(2)]
            # Each exchange halves what a lane has, until it has sum `lane // 4` of its eight.
            for distance in (16, 8, 4):
                upper, middle = lane & distance != 0, len(sums) // 2
                sums = [
                    ptx.select(upper, high, low, Float32)
                    + cute.arch.shuffle_sync_bfly(ptx.select(upper, low, high, Float32), distance)
                    for low, high in zip(sums[:middle], sums[middle:], strict=True)
                ]
            column = (lane & 24) + (lane & 3) * 2 + ((lane >> 2) & 1)
            ptx.store("shared", self.warp_sums + column * 16 + (ptx.thread() >> 5) * 4, sums[0])
            cute.arch.sync_threads()
            a, b, c, d = ptx.load("shared", self.warp_sums + lane * 16, 4, Float32)
            place = self.walk.places(step)[0]
            address = self.call.sums + (ptx.wide(ptx.block(), selection.count) + place) * 4
            ptx.store("global", address, (a + b) + (c + d), when=(ptx.thread() < 32) & (ids[0] >= 0))

        self.walk.run(visit)


def _run_block(call: _Call) -> None:
    selection, products, base = call.selection, call.products, ptx.shared_base()
    first_stage = products.tile(base, _COLUMNS, call.spec.width, call.q.dtype)
    walk = KeyWalk.of(selection, call.keys, first_stage, call.spec.tiling.stages, products)
    heads = selection.own_heads(walk.work)
    starts = [call.q.at(walk.work.query, head, 0) for head, _ in heads]
    held = products.hold(starts, call.spec.width, call.q.dtype)
    block = _Block(call, walk, held, base + call.tile_bytes)
    if call.spec.softmax:
        block.add_up_weights()
    else:
        first = call.weights + ptx.wide(walk.work.query, selection.heads) * 4
        weights = [ptx.load("global", first + ptx.wide(head, 4), 1, Float32) for head, _ in heads]
        block.add_up(lambda score, half: weights[half] * ptx.real("max.NaN", score, 0.0))


@cute.kernel
def _head_sums(call: _Call) -> None:
    _run_block(call)


@dataclass(frozen=True)
class _Pass:
    spec: HeadSumsSpec
    products: Products

    @cute.jit
    def run(self, q: Any, keys: Any, factor: Float32, numbers: tuple, addresses: tuple, stream: Any) -> None:
        """`addresses` are those of the weights, the sums and the norms."""
        selection, (weights, sums, norms) = Selection.of(numbers), addresses
        operands = GlobalTensor.of(q), GlobalTensor.of(keys)
        tables = weights, sums, Norms(norms, selection.heads)
        call = _Call(selection, *operands, *tables, factor, self.spec, self.products)
        key_walk.launch(
            _head_sums(call), selection, self.spec.tiling, call.tile_bytes + _WARP_SUMS_BYTES, stream
        )


def build(spec: HeadSumsSpec, products: Products) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    assert spec.tiling.columns == _COLUMNS
    tensors = (fake_tensor(ELEMENT_TYPES[spec.dtype]) for _ in range(2))
    numbers, stream = integers(len(SelectionNumbers._fields)), make_fake_stream(use_tvm_ffi_env_stream=True)
    return _Pass(spec, products).run, (*tensors, Float32(0), numbers, integers(3), stream)
