"""Which keys a query sees: the public masks, and the flat form that the backends take."""

from typing import NamedTuple

from torch import Tensor

UNBOUNDED = -1


class Intervals(NamedTuple):
    """Query `row` sees key `j` when `bounds[row, n, 0] <= j < bounds[row, n, 1]` for some `n`.

    `bounds` is int32 or int64: `[Tq, n, 2]` in a packed call, `[B or 1, Sq, n, 2]` in a padded one. `j`
    counts from the start of the row's sequence. Intervals may be empty, unsorted or overlapping, and are
    clipped to the sequence.
    """

    bounds: Tensor


class Targets(NamedTuple):
    """The recommender mask, over sequences laid out as `[contexts | history | targets]`.

    Contexts see all non-targets. History is causal. A target sees the non-targets and, causally, its own
    group of `group_size` targets. Each count is an int or a `[B]` tensor.

    `max_attn_len > 0` limits how far back history and targets look, except for the targets and the last
    `min_full_attn_len` history tokens when that is above 0. Both need `group_size=1`.
    """

    num_targets: Tensor | int | None = None
    num_contexts: Tensor | int = 0
    group_size: int = 1
    max_attn_len: int = 0
    min_full_attn_len: int = 0


class FlatMask(NamedTuple):
    """Every mask argument of one call, validated. Each integer fits in an int32."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED  # 0 under `causal`
    bounds: Tensor | None = None  # `Intervals`: [Tq, n, 2] packed, [B, Sq, n, 2] padded
    targets: bool = False  # whether the fields below apply; then the fields above do not
    num_targets: Tensor | int = 0
    num_contexts: Tensor | int = 0
    group_size: int = 1
    max_attn_len: int = 0
    min_full_attn_len: int = 0
