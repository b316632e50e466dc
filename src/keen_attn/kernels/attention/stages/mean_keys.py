"""The centered backward where `dq` and the mean key have a sweep each.

The sweep by queries leaves its sums and leaks in `LeakSums`. A forward sweep with the keys for its values
then finds each row's mean key, and writes `dq` less the leak along that. It can follow an anchored sweep too.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.attention.scoring.dropout import Dropout
from keen_attn.kernels.attention.stages.leaks import LeakSums
from keen_attn.kernels.attention.weights.by_queries import Queries, QueryRows
from keen_attn.kernels.attention.weights.forward import RoundedForward
from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.attention.weights.row_registers import pair
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.fragments import write_row
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import Tiling


@dataclass(frozen=True)
class Deferred(Softmax):
    def dropout_in(self, sweep: Tiling) -> Dropout | None:
        return None if sweep.outputs == ("out",) else self.extras.dropout

    def rows(self, sweep: Tiling) -> RowState:
        if sweep.by_keys:
            return super().rows(sweep)
        if sweep.differentiates:
            return _Queries.of(self)
        return _BentMeanKey(self) if self.bends else _MeanKey(self, pair(), pair())


@dataclass(frozen=True)
class _Queries(Queries):
    needs_mean = False

    def leaks(self, place: Place) -> list[tuple[Float32, Float32]]:
        self.save_remainders(place)
        return super().leaks(place)


@dataclass(frozen=True)
class _MeanKey(RoundedForward):
    def save_row(self, *_: Any) -> None:
        pass


@dataclass(frozen=True)
class _BentMeanKey(QueryRows):
    """It weighs by the saved statistics, since scores that are modified late come too late for a maximum."""

    def begin(self, place: Place) -> None:
        for half, (head, row, exists) in enumerate(place.queries()):
            self.read_stats(half, head, ptx.select(exists, row, 0))

    def bend(self, weight: Float32, slope: Float32, i: int) -> Float32:
        return weight * slope

    def tally(self, word: Int32, dtype: Any, i: int) -> None:
        pass

    def marks(self) -> list[Float32]:
        return [Float32(0.0)] * 2

    def decays_since(self, marks: Any) -> list[Float32]:
        return [Float32(1.0)] * 2

    def value_scales(self, place: Place) -> list[Float32]:
        return [self.softmax.unlifted(Float32(1.0))] * 2


@dataclass(frozen=True)
class Correction:
    """What that forward sweep has in the place of an output."""

    sums: LeakSums
    dq: GlobalTensor
    length: Int32  # how many rows each index of the leading dimension of `dq` has

    def write(
        self, softmax: Any, place: Place, acc: cute.Tensor, scales: list[Float32], first_feature: int = 0
    ) -> None:
        """`acc` times the `scales` is the mean key."""
        factor = softmax.score_scales(place)[0]
        for half, (head, own, exists) in enumerate(place.queries()):
            row = ptx.select(exists, own, 0)
            leak, settled = ptx.load("global", self.sums.leak_at(head, row), 2, Float32)
            step, indices = (
                softmax.unexpected(leak, head, row) * scales[half],
                range(half * 2, cute.size(acc), 4),
            )
            for batch in (indices[first : first + 8] for first in range(0, len(indices), 8)):
                addresses = (self.sums.pair_at(head, row, first_feature + i // 4 * 8) for i in batch)
                loaded = [ptx.load("global", address, 2, Float32) for address in addresses]
                for i, (low, high) in zip(batch, loaded, strict=True):
                    acc[i], acc[i + 1] = low - step * acc[i], high - step * acc[i + 1]
            feature = first_feature + (ptx.lane() & 3) * 8
            address = self.dq.at(row, head, feature, ptx.divide(row, self.length))
            room = ptx.select(exists & (settled == 0), self.dq.width - feature, 0)
            write_row(address, room, self.dq.dtype, acc, half, factor)
