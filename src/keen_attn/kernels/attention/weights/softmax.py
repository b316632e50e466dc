"""Softmax as a weighting, with the centered backward that `docs/numerics.md` derives.

The forward measures scores from a lazy *row maximum*, whose weight is within a factor of 8 of the highest.
It saves the log-sum-exp (LSE) in two terms: a probability is `2 ** ((score - shift) * factor - offset)`.
The *shift* is the row maximum if that is large enough to swamp the *offset*, and otherwise 0.
The backward stores the *delta* `dout . out`. A sweep by queries then measures what that leaves in each row,
the *remainder*, and the sweep by keys subtracts the two in turn.

A sink joins the offset, so the sweeps see weights that sum to less than 1. With a sink or a gradient of the
LSE, a row's gradients should sum to an *expected* value and not to 0, and only what exceeds that is a leak.

In fp16 the weights of a long row would be subnormal. So all weights are *lifted* by a power of two, through
the offsets, and the gradients of weights are multiplied by the power of two that `gain` finds.
"""

from dataclasses import dataclass

from keen_attn.kernels.attention.scoring.dropout import Dropout
from keen_attn.kernels.attention.weights.by_keys import Keys
from keen_attn.kernels.attention.weights.by_queries import Queries
from keen_attn.kernels.attention.weights.forward import Forward
from keen_attn.kernels.attention.weights.modified import dropping, modifying
from keen_attn.kernels.attention.weights.row_registers import pair
from keen_attn.kernels.attention.weights.terms import Terms
from keen_attn.kernels.attention.weights.weighting import RowState
from keen_attn.kernels.specs.attention import Tiling


@dataclass(frozen=True)
class Softmax(Terms):
    def follow(self, sweep: Tiling) -> RowState:
        return dropping(
            modifying(self.rows(sweep), sweep, self.extras.modifier, self), self.dropout_in(sweep)
        )

    def dropout_in(self, sweep: Tiling) -> Dropout | None:
        return self.extras.dropout

    def rows(self, sweep: Tiling) -> RowState:
        if sweep.by_keys:
            return Keys(self)
        if sweep.differentiates:
            return Queries.of(self)
        return Forward(self, pair(), pair())
