"""What a GPU family's `launch` module does for the passes."""

from typing import Any, Protocol

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.stages.deltas import Deltas


class Launches(Protocol):
    def query_sums(self, sweep: Any, fields: tuple, leak_fields: tuple = ()) -> Any:
        """`QuerySums`, or `LeakSums`, in the layout of that sweep. Only a family that needs them has this."""

    def find_deltas(self, deltas: Deltas, stream: Any) -> None:
        """By products that round as its sweeps' do. It comes between the planner and the sweeps."""

    def attend(
        self, call: Call, plan: Plan, weighting: Any, operands: Any, out: Any, sums: Any, stream: Any
    ) -> None:
        """`operands` are `(q,)`, `(k, v)`, and any two beside the cache. The caller merges any splits."""

    def differentiate(
        self, call: Call, plans: Any, weighting: Any, operands: Any, gradients: Any, sums: Any, stream: Any
    ) -> None:
        """`operands` are `(q, dout)`, with `out` if a sweep `finds_deltas`, and `(k, v)`. `gradients` are
        `dq`, `dk` and `dv`.

        Any `QuerySums` are for a `dq` in fp32. The caller clears and rounds them.
        An "out" among the sweeps finds the mean key: see `mean_keys`.
        """
