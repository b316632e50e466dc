"""The host's side of `KeySums`: the buffer that sparse backward kernels add the gradients of keys to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from keen_attn.kernels.specs.wide import FamilyName

# fp64 holds whole numbers up to 2 ** 53. The rest is room for the rounding of the terms and of their bound.
_BITS = 51


@dataclass(frozen=True)
class KeySumsBuffer:
    values: Tensor
    per_unit: Tensor | None

    @staticmethod
    def like(keys: Tensor, width: int, bounds: Tensor | None) -> "KeySumsBuffer":
        """With `bounds`, sums that give the same bits in any order.

        The total of the finite bounds must exceed every sum of the magnitudes of finite terms. Terms are then
        rounded to a unit in which no partial sum has a rounding error. NaN and infinity spread as usual.
        """
        if bounds is None:
            return KeySumsBuffer(keys.new_zeros(len(keys), width, dtype=torch.float32), None)
        total = bounds.nan_to_num(0.0, 0.0, 0.0).sum(dtype=torch.float64)
        exponent = (_BITS - total.log2().ceil()).clamp(-120, 120).int()
        per_unit = ((exponent + 127) << 23).view(torch.float32)
        return KeySumsBuffer(keys.new_zeros(len(keys), width, dtype=torch.float64), per_unit)

    @property
    def addresses(self) -> tuple[int, int]:
        return self.values.data_ptr(), 0 if self.per_unit is None else self.per_unit.data_ptr()

    def round(self, out: Tensor, factor: float, family: FamilyName, vector_adds: bool) -> None:
        """Write the sums times `factor`. They are in the order in which a family's lanes hold features.

        Feature `16 h + 8 g + 2 c + e` of each 32 stands on Hopper at `h, c, g, e` in fp32, and `g, e, h, c`
        in fp64. In the warp-level family it stands at `c, e, h, g` after vector additions, and else in place.
        """
        exact = self.per_unit is not None
        if family == "sm90":
            order = "gehc" if exact else "hcge"
        else:
            order = "cehg" if vector_adds and not exact else "hgce"
        values = self.values.unflatten(1, (-1, *(4 if axis == "c" else 2 for axis in order)))
        values = values.permute(0, 1, *(2 + order.index(axis) for axis in "hgce"))
        scale = factor if self.per_unit is None else factor / self.per_unit.double()
        torch.mul(values, scale, out=out.detach().unflatten(1, (-1, 2, 2, 4, 2)))


def reach(keys: Tensor, ids: Tensor) -> Tensor:
    """For each query, the greatest length of its keys. Other rows of `keys` may hold anything."""
    lengths = torch.nn.functional.pad(torch.linalg.vector_norm(keys, dim=1, dtype=torch.float32), (1, 1))
    places = ids.clamp(-1, len(keys)).add_(1)
    return lengths.index_select(0, places.flatten()).view(ids.shape).amax(1)
