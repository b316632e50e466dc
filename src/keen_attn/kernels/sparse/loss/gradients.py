"""The backward of the indexer's loss: a block for up to 64 index heads of one query.

    dots = heads @ keys.T                 gradients = slopes * weights * (dots > 0)
    dweights += relu(dots) @ slopes       dheads += gradients @ keys       dkeys += gradients.T @ heads

The 16-bit gradients are measured against the largest weight, and take no other factor, so that fp16 holds
them. A query's slopes sum to 0, so `dheads` cancels whatever its keys have in common. It therefore has a
second product, of what rounding took off the gradients. Shared memory: the heads, those two tiles, and three
tiles of keys: 80 KiB with 64 keys a step, and 48 with 32.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.attention.weights.row_registers import across_row, half_of, pair
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import write_row
from keen_attn.kernels.device.tensors import ELEMENT_TYPES, GlobalTensor, fake_tensor, integers
from keen_attn.kernels.sparse import key_walk
from keen_attn.kernels.sparse.key_sums import KeySums
from keen_attn.kernels.sparse.key_walk import KeyWalk, Products, Tile
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.specs.wide import INDEX_DIM, ROWS, IndexGradientsSpec, SelectionNumbers, SparseTiling

_HEAD_BYTES = ROWS * INDEX_DIM * 2
_LIFT = 2.0**14  # slopes lie between -1 and 1


@dataclass(frozen=True)
class _Call:
    selection: Selection
    q: GlobalTensor
    keys: GlobalTensor
    dq: GlobalTensor
    sums: KeySums
    scale: Float32
    # All fp32 and contiguous.
    dloss: Int64
    slopes: Int64
    weights: Int64
    dweights: Int64

    def of_head(self, table: Int64, query: Int32, head: Int32) -> Int64:
        return table + (ptx.wide(query, self.selection.heads) + head) * 4

    def weight(self, query: Int32, head: Int32) -> Float32:
        return ptx.load("global", self.of_head(self.weights, query, head), 1, Float32)

    def largest_weight(self, query: Int32, first: Int32) -> Float32:
        heads = (ptx.least(first + ptx.lane() + more, self.selection.heads - 1) for more in (0, 32))
        bits = ptx.most(*(self.weight(query, head).bitcast(Int32) & 0x7FFFFFFF for head in heads))
        return ptx.real("max", cute.arch.warp_redux_sync(bits, "max").bitcast(Float32), 2.0**-100)

    def read_slopes(self, walk: KeyWalk, step: Any) -> list[Float32]:
        first = self.slopes + ptx.wide(walk.work.query, self.selection.count) * 4
        code = "ld.global.nc.f32 %0, [%1];"
        return [
            ptx.asm(code, first + ptx.wide(place, 4), returns=[Float32], when=place < walk.work.end)
            for place in walk.places(step)
        ]


def round_with_rests(dtype: Any, values: list[Float32]) -> list[list[Int32]]:
    """Two left operands: the values, and what rounding took off them."""
    pairs = [values[i : i + 2] for i in range(0, len(values), 2)]
    words = [ptx.pack(dtype, *pair) for pair in pairs]
    lost = (map(operator.sub, pair, ptx.unpack(dtype, word)) for pair, word in zip(pairs, words, strict=True))
    return [words, [ptx.pack(dtype, *pair) for pair in lost]]


def _keys_offset(tiling: SparseTiling) -> int:
    return _HEAD_BYTES + 2 * ROWS * tiling.columns * 2


def _run_block(call: _Call, tiling: SparseTiling, products: Products) -> None:
    selection, dtype, base = call.selection, call.q.dtype, ptx.shared_base()
    queries = products.tile(base, ROWS, INDEX_DIM, dtype)
    exchange, rests = (
        products.tile(base + _HEAD_BYTES + i * ROWS * tiling.columns * 2, ROWS, tiling.columns, dtype)
        for i in range(2)
    )
    first_stage = products.tile(base + _keys_offset(tiling), tiling.columns, INDEX_DIM, dtype)
    walk = KeyWalk.of(selection, call.keys, first_stage, tiling.stages, products)
    work, heads = walk.work, selection.own_heads(walk.work)
    products.copy_heads(queries, call.q, selection, work)

    unit = call.largest_weight(work.query, work.head) / _LIFT
    weights = [
        ptx.select(exists, call.weight(work.query, head) / unit, 0.0, Float32) for head, exists in heads
    ]
    # A query without keys may be a spare one that holds NaN.
    pull = ptx.load("global", call.dloss + ptx.wide(work.query, 4), 1, Float32) * call.scale
    pull, factor = (ptx.select(work.end > 0, x, 0.0, Float32) for x in (pull, pull * unit))
    dq, dweights, coming = products.accumulator(INDEX_DIM), pair(), pair()
    dq.fill(0.0)

    def read_slopes(step: Any) -> None:
        for i, slope in enumerate(call.read_slopes(walk, step)):
            coming[i] = slope

    read_slopes(0)

    def visit(step: Int32, keys: Tile, ids: list[Int32]) -> None:
        dots = products.dot_rows(queries, keys)
        slopes = [
            cute.arch.shuffle_sync(coming[first // 32], first % 32 + (ptx.lane() & 3) * 2 + odd)
            for first in range(0, tiling.columns, 8)
            for odd in range(2)
        ]
        read_slopes(step + 1)
        products.finish()

        def gradient(i: int) -> Float32:
            slope, half = slopes[i // 4 * 2 + i % 2], half_of(i)
            dweights[half] = dweights[half] + slope * ptx.real("max.NaN", dots[i], 0.0)
            return slope * ptx.select(dots[i] > 0, weights[half], 0.0, Float32)

        words, lost = round_with_rests(dtype, [gradient(i) for i in range(cute.size(dots))])
        products.store(exchange, words)
        products.store(rests, lost)
        products.show()
        cute.arch.sync_threads()
        products.add_product(dq, exchange, keys)
        products.add_product(dq, rests, keys)
        products.scatter(call.sums, ids, exchange, queries, factor)

    walk.run(visit)
    for half, (head, exists) in enumerate(heads):
        address = call.dq.at(work.query, head, (ptx.lane() & 3) * 8)
        write_row(address, ptx.select(exists, INDEX_DIM, 0), dtype, dq, half, factor)
        total, saves = across_row(operator.add, dweights[half]) * pull, exists & (ptx.lane() & 3 == 0)
        ptx.store("global", call.of_head(call.dweights, work.query, head), total, when=saves)


@cute.kernel
def _index_gradients(call: _Call, tiling: Constexpr[SparseTiling], products: Constexpr[Products]) -> None:
    _run_block(call, tiling, products)


@dataclass(frozen=True)
class _Pass:
    spec: IndexGradientsSpec
    products: Products

    @cute.jit
    def run(
        self, q: Any, keys: Any, dq: Any, scale: Float32, numbers: tuple, addresses: tuple, stream: Any
    ) -> None:
        """`addresses` are those of `KeySums`, then those that end a `_Call`."""
        selection, spec, tiling = Selection.of(numbers), self.spec, self.spec.tiling
        sums = KeySums(addresses[0], addresses[1], INDEX_DIM, spec.exact, spec.vector_adds, spec.family)
        call = _Call(
            selection,
            GlobalTensor.of(q),
            GlobalTensor.of(keys),
            GlobalTensor.of(dq),
            sums,
            scale,
            *addresses[2:],
        )
        shared_bytes = _keys_offset(tiling) + tiling.key_bytes(INDEX_DIM)
        key_walk.launch(
            _index_gradients(call, tiling, self.products), selection, tiling, shared_bytes, stream
        )


def build(spec: IndexGradientsSpec, products: Products) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    tensors = (fake_tensor(ELEMENT_TYPES[spec.dtype]) for _ in range(3))
    numbers, stream = integers(len(SelectionNumbers._fields)), make_fake_stream(use_tvm_ffi_env_stream=True)
    return _Pass(spec, products).run, (*tensors, Float32(0), numbers, integers(6), stream)
