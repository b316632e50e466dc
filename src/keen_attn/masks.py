"""Which keys a query sees: the public masks, and the flat form that the backends take."""

from typing import NamedTuple

from torch import Tensor

UNBOUNDED = -1


class FlatMask(NamedTuple):
    """Every mask argument of one call, validated. Each integer fits in an int32."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED  # 0 under `causal`
    bounds: Tensor | None = None  # `Intervals`: [Tq, n, 2]
    targets: bool = False  # whether the fields below apply; then the fields above do not
    num_targets: Tensor | int = 0
    num_contexts: Tensor | int = 0
    group_size: int = 1
    max_attn_len: int = 0
    min_full_attn_len: int = 0
