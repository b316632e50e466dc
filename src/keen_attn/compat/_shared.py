"""What several adapters share: refusals, checks, and NVIDIA's way of writing a mask as a function."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.errors import UnsupportedError
from keen_attn.masks import Intervals
from keen_attn.ops.arguments import FLOATS, INTEGERS, LONGEST, check_int, check_tensor
from keen_attn.ops.metadata import checks_requested
from keen_attn.ops.modes import needs_operator
from keen_attn.ops.operands import Q_AXES

UNMASKED, CAUSAL = (-1, -1), (-1, 0)


def refuse(options: dict[str, bool]) -> None:
    """Raise with every option that was asked for. Each key completes "keen_attn has no ..."."""
    asked = [option for option, given in options.items() if given]
    if asked:
        raise UnsupportedError("keen_attn has no " + ", and no ".join(asked))


def learns(*operands: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


def may_read(x: Tensor) -> bool:
    """Whether to check this metadata's values: on a CPU and under `KEEN_ATTN_CHECK=1`, outside a graph."""
    return not needs_operator(x) and (x.is_cpu or checks_requested(x))


def first_wrong(wrong: Tensor) -> int | None:
    """The first sequence that is marked, if there is one and the marks may be read."""
    return int(wrong.nonzero()[0]) if may_read(wrong) and wrong.any() else None


def plus_where_empty(lse: Tensor) -> Tensor:
    """FlashAttention-2 and FlashMLA give +inf for a row that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def unstack(name: str, x: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """The operands that are stacked along the third axis from the end, whose name is their count."""
    if check_tensor(name, x, axes, FLOATS)[-3] != int(axes[-3]):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(x.shape)}")
    return x.unbind(-3)


def places_in(offsets: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each of `count` packed rows: its sequence, its place in that, and whether it is in one at all."""
    rows = torch.arange(count, device=offsets.device)
    after = torch.searchsorted(offsets.long().contiguous(), rows, right=True)
    sequences = (after - 1).clamp(0, offsets.shape[0] - 2)
    return sequences, rows - offsets[sequences], after - 1 == sequences


def surely(condition: bool) -> bool:
    """False where a tracer cannot tell, as for a length from `item()`."""
    if not is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # which takes a while to import

    return guard_or_false(condition)


def check_length(name: str, length: int, least: int) -> int:
    """Where a tracer does not know the length, the graph checks it."""
    if is_compiling() and isinstance(length, (int, torch.SymInt)) and not surely(length < least):
        torch._check(length >= least)
    return check_int(name, length, least, cap=None)


def check_divisor(name: str, length: int, q: object) -> int:
    """A batch without queries has a longest length of 0, and nothing to divide by it."""
    length = check_length(name, length, 0)
    if surely(length > 0):
        return length
    if surely(length == 0) and isinstance(q, Tensor) and surely(q.numel() > 0):
        raise ValueError(f"{name} divides the result, so must be at least 1 if there are queries, got 0")
    return max(length, 1)


def check_window(window_size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Return `window_size` with -1 for a side that reaches past the longest sequence."""
    if not isinstance(window_size, (tuple, list)):
        raise TypeError(f"window_size must be a pair (left, right), got {type(window_size).__name__}")
    if len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {len(window_size)} values")
    left, right = (check_length(f"window_size[{side}]", window_size[side], -1) for side in (0, 1))
    return _side(left, longest), 0 if surely(right == 0) else _side(right, longest)


def _side(width: int, longest: int) -> int:
    """The cap tells a tracer which of the operator's cases an unknown width is."""
    return -1 if surely(width >= longest) else min(width, LONGEST - 1)


def function_mask(name: str, func: Tensor | None, q: Tensor) -> Intervals | None:
    """The mask under which query `t` sees `[0, F0)`, `[F1, F2)` and so on, where `F = func[0, :, t]`."""
    if func is None:
        return None
    rows, heads, _ = check_tensor("q", q, Q_AXES, FLOATS)
    copies, ends, length = check_tensor(name, func, ("1 or H", "n", "Tq or more"), INTEGERS, q.device)
    if (copies != 1 and copies != heads) or ends % 2 != 1 or length < rows:
        raise ValueError(
            f"{name} must have shape [1 or H, n, T] with H = {heads}, n odd and T at least Tq = {rows}, "
            f"got {list(func.shape)}"
        )
    func = func[:, :, :rows]
    differs = copies > 1 and may_read(func) and bool((func != func[:1]).any())
    refuse({f"mask for each head (a {name} whose heads differ)": differs})
    return Intervals(F.pad(func[0].T, (1, 0)).unflatten(1, (ends // 2 + 1, 2)))
