"""Softmax over an e4m3 cache, whose keys and values are its codes times a scale for each head."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from keen_attn.kernels.attention.weights.forward import Forward
from keen_attn.kernels.attention.weights.row_registers import pair
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.attention import Tiling


@dataclass(frozen=True)
class Scales:
    """A vector is fp32 `[key heads]`, or at address 0. A number for all keys joins the softmax's scale."""

    of_keys: Int64
    of_values: Int64
    of_all_values: Float32

    @staticmethod
    def of(addresses: dict[str, Int64], of_all_values: Float32) -> "Scales":
        return Scales(addresses["k_scales"], addresses["v_scales"], of_all_values)

    def for_keys(self, kv_head: Int32) -> Float32:
        return _read(self.of_keys, kv_head)

    def for_values(self, kv_head: Int32) -> Float32:
        return _read(self.of_values, kv_head) * self.of_all_values


def _read(vector: Int64, head: Int32) -> Float32:
    own = ptx.asm(
        "ld.global.nc.f32 %0, [%1];", vector + ptx.wide(head, 4), returns=[Float32], when=vector != 0
    )
    return ptx.select(vector != 0, own, 1.0, Float32)


@dataclass(frozen=True)
class Scaled(Softmax):
    """For a family's forward, whose steps may go from one head to the next. It applies the scales in fp32."""

    scales: Scales

    def modify(self, place: Any, scores: cute.Tensor) -> None:
        def scale() -> None:
            factor = self.scales.for_keys(place.kv_head())
            for i in range(cute.size(scores)):
                scores[i] = scores[i] * factor

        ptx.choose(self.scales.of_keys != 0, scale)
        super().modify(place, scores)

    def rows(self, sweep: Tiling) -> RowState:
        return _ScaledForward(self, pair(), pair())


@dataclass(frozen=True)
class _ScaledForward(Forward):
    softmax: Scaled

    def value_scales(self, place: Any) -> list[Float32]:
        factor = self.softmax.scales.for_values(place.kv_head())
        return [x * factor for x in super().value_scales(place)]
