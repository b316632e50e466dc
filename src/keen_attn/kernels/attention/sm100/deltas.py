"""The deltas of `stages/deltas.py`, by the same instruction as the sweeps' `dout . v`.

Nothing promises that `mma.sync` rounds as `tcgen05.mma` does, and a saturated row needs the two to cancel
exactly. So a block multiplies 64 rows of `dout` by the same rows of `out`, and keeps the diagonal.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.attention.stages.deltas import Deltas
from keen_attn.kernels.attention.weights.row_stats import NO_MAX, gained
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Channel
from keen_attn.kernels.device.sm80 import tiles
from keen_attn.kernels.device.sm100 import memory
from keen_attn.kernels.device.tensors import GlobalTensor

_ROWS, _THREADS = 64, 128


def find(deltas: Deltas, stream: Any) -> None:
    """Shared memory holds the two tiles, a barrier, and the address of tensor memory."""
    _find(deltas).launch(
        grid=[ptx.ceil_divide(deltas.softmax.deltas.rows, _ROWS) * deltas.heads, 1, 1],
        block=[_THREADS, 1, 1],
        smem=4 * _ROWS * deltas.width + 20,
        stream=stream,
    )


@cute.kernel
def _find(c: Deltas) -> None:
    tile, base, warp = ptx.divide(ptx.block(), c.heads), ptx.shared_base(), ptx.thread() >> 5
    head, first = ptx.block() - tile * c.heads, tile * _ROWS
    done = Channel(base + 4 * _ROWS * c.width, Int32(0), 1, 0)
    dout, out = _copy(c, c.dout, base, first, head), _copy(c, c.out, base + 2 * _ROWS * c.width, first, head)
    if ptx.thread() == 0:
        done.initialise_threads(1, 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_warp()
    if warp == 0:
        memory.allocate(done.barriers + 16, _ROWS)
    ptx.asm("cp.async.wait_all;")
    cute.arch.fence_proxy("async.shared", space="cta")
    memory.sync_block()
    acc = ptx.load("shared", done.barriers + 16)
    if warp == 0:
        memory.dot_rows(acc, dout, out)
        memory.commit(done.full_barrier(Int32(0)))
    done.wait(Int32(0))
    cute.arch.sync_warp()
    memory.after_barrier()
    _store(c, memory.load([acc + warp * (2 * memory.BAND + 16)], 16)[0], first + warp * 16, head)
    memory.sync_block()
    if warp == 0:
        memory.free(acc, _ROWS)


def _copy(c: Deltas, x: GlobalTensor, address: Int32, first: Int32, head: Int32) -> Any:
    def locate(own: Int32, further: int) -> Any:
        row = first + own + further
        return x.at(row, head, 0, ptx.divide(row, c.length)), row < c.softmax.deltas.rows

    tile = tiles.Tile.at(address, _ROWS, c.width, x.dtype)
    tiles.start_copy(tile, _THREADS, locate, x.width)
    return tile


def _store(c: Deltas, square: cute.Tensor, first: Int32, head: Int32) -> None:
    lane, rows = ptx.lane(), c.softmax.deltas.rows
    for half in range(2):
        own = first + (lane >> 2) + 8 * half
        delta = ptx.select(lane & 4 == 0, square[6 * half], square[6 * half + 1], Float32)
        row = ptx.least(own, rows - 1)
        shift = ptx.load("global", c.softmax.stats.at(head, row) + 4, 1, Float32)
        # A row that sees no key may be a spare one, whose `dout` is NaN.
        delta = ptx.select(shift == NO_MAX, 0.0, gained(delta, c.softmax.gain(head, row)), Float32)
        stores = lane & 3 == lane >> 3
        ptx.store("global", c.softmax.deltas.at(head, own), delta, 0, when=stores & (own < rows))
