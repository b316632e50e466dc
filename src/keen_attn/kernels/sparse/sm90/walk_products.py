"""The `Products` of a `KeyWalk` on Hopper, whose block is one warpgroup."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.device.sm90.tiles import Tile
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.sparse.key_sums import KeySums
from keen_attn.kernels.sparse.selection import Selection, Work, own_rows
from keen_attn.kernels.sparse.sm90 import gather, scatter


class WarpgroupProducts:
    tile = staticmethod(Tile.at)
    accumulator = staticmethod(tiles.accumulator)

    def copy_keys(self, tile: Tile, keys: GlobalTensor, ids: list[Int32]) -> None:
        for first in range(0, tile.rows, gather.AT_ONCE):
            key = cute.arch.shuffle_sync(ids[first // 32], first % 32 + (ptx.thread() >> 3))
            gather.copy_row(tile, first, keys.at(ptx.most(key, 0), Int32(0), 0), key >= 0)

    def copy_heads(self, tile: Tile, x: GlobalTensor, selection: Selection, work: Work) -> None:
        gather.copy_heads(tile, x, selection, work, work.end > 0)

    def show(self) -> None:
        cute.arch.fence_proxy("async.shared", space="cta")

    def hold(self, starts: list[Int64], width: int, dtype: Any) -> cute.Tensor:
        held = tiles.operand(width, dtype)
        gather.hold_rows(held, starts)
        return held

    def store(self, tile: Tile, words: list[Int32]) -> None:
        operand = tiles.operand(tile.width, tile.dtype)
        for i, word in enumerate(words):
            cute.recast_tensor(operand, Int32)[i] = word
        tiles.store_operand(tile, operand)

    def dot_rows(self, a: Tile | cute.Tensor, b: Tile) -> cute.Tensor:
        acc = tiles.accumulator(b.rows)
        tiles.multiply(acc, [(a, b)], (False, False), False)
        return acc

    def finish(self) -> None:
        warpgroup.wait_group(0)

    def add_product(self, acc: cute.Tensor, a: Tile, b: Tile) -> None:
        tiles.multiply(acc, [(a, b)], (False, True), True)

    def scatter(self, sums: KeySums, ids: list[Int32], a: Tile, b: Tile, factor: Float32) -> None:
        own = ptx.select(ptx.thread() < 64, *ids)
        keys = [cute.arch.shuffle_sync(own, row & 31) for row in own_rows()]
        shares = scatter.Shares.empty()
        scatter.add_all_but_last(sums, shares, keys, lambda panel: [(a, b.take_panel(panel))], factor)
        shares.add_last(sums)
