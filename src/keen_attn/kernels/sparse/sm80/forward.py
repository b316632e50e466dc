"""The forward of sparse MLA. A block has up to 64 heads of one query, with one split of its ids.

A crew has 16 heads. Each of its warps holds a slice of their queries in registers, and sums that slice of the
values. A key is also its value, so one gathered tile serves both products.

| | A warp in a crew of 2 | Of 4 |
| --- | --- | --- |
| Registers for the queries and the sums | 64 and 128 | 32 and 64 |

Shared memory has the ring of keys, the queries' features past 512, and the crews' partial scores. With 64
heads those take 72, 8 and 16 KiB.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Int32

from keen_attn.kernels.attention.weights import pipeline
from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import read_operand
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm80.crew import Crew
from keen_attn.kernels.device.sm80.tiles import BAND, Tile, Words
from keen_attn.kernels.sparse import key_walk
from keen_attn.kernels.sparse.key_walk import KeyWalk
from keen_attn.kernels.sparse.paged.mantissas import Mantissas
from keen_attn.kernels.sparse.sm80 import gather
from keen_attn.kernels.sparse.sm80.rows import HeadBand, slices
from keen_attn.kernels.sparse.softmax import SparseCall
from keen_attn.kernels.specs.wide import VALUE_DIM, SparseTiling


def shared_offsets(tiling: SparseTiling, width: int) -> list[int]:
    """Where the queries' last features start, where the partial scores do, and the end."""
    sizes = (
        tiling.key_bytes(width),
        tiling.rows * (width - VALUE_DIM) * 2,
        tiling.threads * tiling.columns * 2,
    )
    return list(itertools.accumulate(sizes))


def attend(
    call: SparseCall,
    tiling: SparseTiling,
    walk: KeyWalk,
    mantissas: Callable[[Int32], Mantissas] | None = None,
    crew_type: type[Crew] = Crew,
) -> None:
    """For a block. The walk's tiles start its shared memory, and may leave out each step's `mantissas`."""
    q, width, dtype, base = call.rows[0], call.spec.width, call.kv.dtype, ptx.shared_base()
    last_features, partial_scores, _ = shared_offsets(tiling, width)
    crew = crew_type(tiling.crew, base + partial_scores)
    band = HeadBand(walk, crew.index)
    own = slices(width, Int32(cute.arch.make_warp_uniform(crew.member)), crew.size)
    work, heads = band.heads()
    # Rows are independent, so those past the last head may repeat it.
    starts = [q.at(work.query, head, own[0][0]) for head, _ in heads]
    lefts: list[Tile | list[Words]] = [[read_operand(starts, own[0][1])]]
    if width > VALUE_DIM:
        rest = Tile.at(base + last_features, tiling.rows, width - VALUE_DIM, dtype)
        walk.copies.copy_heads(rest, q.from_feature(VALUE_DIM), call.selection, work)
        lefts.append(crew.share(rest.take_rows(crew.index * BAND, BAND)))
    rows = call.given.follow()
    rows.row_max.fill(NO_MAX)
    sums = tiles.accumulators(1, own[0][1])

    def visit(step: Int32, keys: Tile, ids: list[Int32]) -> None:
        (scores,) = tiles.accumulators(1, tiling.columns)
        for left, span in zip(lefts, own, strict=True):
            tiles.dot_rows([scores], left, keys.take_features(*span))
            if mantissas is not None and left is lefts[0]:
                Mantissas.scale(scores, mantissas(step).factors(crew.member))
        crew.add_up([scores])
        gather.hide(scores, ids)
        tile = rows.open(band, scores)
        tile.rescale(sums[0])
        words = pipeline.weigh(tile, scores, dtype)
        if mantissas is not None:
            words = mantissas(step).weigh(words, crew.member, dtype)
        tiles.add_product(sums, [words], keys.take_features(*own[0]))

    walk.run(visit)
    # The same work, in a form that the compiler finds anew and does not keep in registers during the walk.
    band = HeadBand(replace(walk, work=walk.selection.work(ptx.least(walk.selection.blocks, 0))), crew.index)
    call.given.write(band, sums[0], own[0][0], rows.value_scales(band, saves=crew.member == 0))


@cute.kernel
def _forward(call: SparseCall, tiling: Constexpr[SparseTiling]) -> None:
    first_stage = Tile.at(ptx.shared_base(), tiling.columns, call.spec.width, call.kv.dtype)
    copies = gather.WarpCopies(tiling.threads)
    walk = KeyWalk.of(call.selection, call.kv, first_stage, tiling.stages, copies, may_split=True)
    attend(call, tiling, walk)


def launch(call: SparseCall, tiling: SparseTiling, stream: Any) -> None:
    assert tiling.crew == tiling.score_parts
    shared_bytes = shared_offsets(tiling, call.spec.width)[-1]
    key_walk.launch(_forward(call, tiling), call.selection, tiling, shared_bytes, stream)
