"""Sparse MLA over FP8 caches on Hopper: the gathered forward, with loaders that widen the keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.attention.sm90.wide_shared import WideShared
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.sparse.paged.mantissas import GROUP_WIDTH, GROUPS, Mantissas
from keen_attn.kernels.sparse.sm90 import gather
from keen_attn.kernels.sparse.sm90.launch import Gathered, launch_sweep
from keen_attn.kernels.sparse.sm90.staging import Stager, Staging
from keen_attn.kernels.sparse.softmax import SparseCall
from keen_attn.kernels.specs.wide import HALF, PANEL


def _scale(scores: cute.Tensor, table: Mantissas, group: int) -> None:
    factors = table.factors(group)
    warpgroup.wait_group(0)
    table.scale(scores, factors)


@dataclass(frozen=True)
class _Cached(Gathered):
    @property
    def scales_columns(self) -> bool:
        return self.call.spec.has_mantissas

    @property
    def staging(self) -> Staging:
        return Staging.after(self.shared, self.call.spec)

    def initialise(self) -> None:
        self.staging.keys.initialise(1, gather.THREADS * (1 if self.call.spec.has_mantissas else 2))
        super().initialise()

    def load(self) -> None:
        Stager(self.call.selection, self.shared, self.call.kv, self.call.rows, None).run()

    def start_scaled_scores(self, scores: cute.Tensor, rows: tiles.Tile, held: Any, count: Int32) -> None:
        table = self.staging.mantissas(count)
        matter = table.matter()
        for group in range(GROUPS + 1):
            first, width = group * GROUP_WIDTH, GROUP_WIDTH if group < GROUPS else PANEL
            half = min(first // HALF, 1)
            keys = self.shared.kept_tile(half, count).take_features(first - half * HALF, width)
            own = tiles.take_operand(held, first - HALF, width) if half else rows.take_features(first, width)
            tiles.multiply(scores, [(own, keys)], (False, False), group > 0)
            if group < GROUPS:
                ptx.choose(matter, partial(_scale, scores, table, group))

    def scaled_weights(self, first_feature: int, count: Int32) -> Iterator[cute.Tensor]:
        """Where no mantissa matters, both products share their weights, and neither waits for the other."""
        shared, table = self.shared, self.staging.mantissas(count)

        def load() -> list[Int32]:
            steps = range(shared.sweep.tile_columns // 16)
            return [word for step in steps for word in shared.handoff_tile(count).load_step(step)]

        def scale(words: list[Int32], group: int) -> None:
            tiles.set_operand(weights, table.weigh(words, first_feature // GROUP_WIDTH + group, shared.dtype))

        def replace() -> None:
            warpgroup.wait_group(0)  # the registers hold the weights of only one product
            scale(load(), 1)

        words, matter = load(), table.matter()
        weights = tiles.operand_of(words, shared.dtype)
        ptx.choose(matter, partial(scale, words, 0))
        yield weights
        ptx.choose(matter, replace)
        yield weights


def launch(call: SparseCall, stream: Any) -> None:
    shared = WideShared.at(0, call.spec.sweep, call.kv.dtype)
    launch_sweep(call, _Cached, Staging.after(shared, call.spec).end, stream)
