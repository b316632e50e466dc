"""Changes to softmax attention's scores, before the mask. Each has the name of its keyword."""

import math
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32

from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.device import ptx


@dataclass(frozen=True)
class Modification:
    value: Float32  # the keyword's

    def apply(self, place: Place, scores: cute.Tensor, scale: Float32) -> None:
        """`scores` are not yet multiplied by `scale`, and must be left so."""
        raise NotImplementedError


@dataclass(frozen=True)
class Softcap(Modification):
    """The GPU's approximate `tanh` errs by 2 ** -11, which the cap would multiply into every logit."""

    def apply(self, place: Place, scores: cute.Tensor, scale: Float32) -> None:
        inward, outward = scale / self.value, self.value / scale
        for i in range(cute.size(scores)):
            x = scores[i] * inward
            series = scores[i] * (1.0 + x * x * (-1 / 3 + x * x * (2 / 15)))
            tanh = 1.0 - 2.0 * ptx.real("rcp.approx.ftz", 1.0 + ptx.exp2(x * (2 * math.log2(math.e))))
            scores[i] = ptx.select(ptx.real("abs", x) < 0.125, series, tanh * outward, Float32)


MODIFICATIONS: dict[str, type[Modification]] = {"softcap": Softcap}
