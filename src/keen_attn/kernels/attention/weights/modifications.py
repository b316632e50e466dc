"""Changes to softmax attention's scores, before the mask. Each has the name of its keyword."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32

from keen_attn.kernels.attention.weights.place import Place


@dataclass(frozen=True)
class Modification:
    value: Float32  # the keyword's

    def apply(self, place: Place, scores: cute.Tensor, scale: Float32) -> None:
        """`scores` are not yet multiplied by `scale`, and must be left so."""
        raise NotImplementedError


MODIFICATIONS: dict[str, type[Modification]] = {}
