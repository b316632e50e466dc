"""What several adapters share: refusals, and NVIDIA's way of writing a mask as a function."""

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.errors import UnsupportedError
from keen_attn.masks import Intervals
from keen_attn.ops.arguments import FLOATS, INTEGERS, check_int, check_tensor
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


def check_window(window_size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Return `window_size` with -1 for a side that reaches past the longest sequence."""
    if not isinstance(window_size, (tuple, list)):
        raise TypeError(f"window_size must be a pair (left, right), got {type(window_size).__name__}")
    if len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {len(window_size)} values")
    left, right = (check_int(f"window_size[{side}]", window_size[side], -1) for side in (0, 1))
    return -1 if left >= longest else left, -1 if right >= longest else right


def function_mask(name: str, func: Tensor | None, q: Tensor, window: tuple[int, int]) -> Intervals | None:
    """The mask under which query `t` sees `[0, F0)`, `[F1, F2)` and so on, where `F = func[0, :, t]`."""
    if func is None:
        return None
    rows = check_tensor("q", q, Q_AXES, FLOATS)[0]
    heads, ends, length = check_tensor(name, func, ("1", "n", "Tq or more"), INTEGERS, q.device)
    refuse({f"mask for each head ({name}.shape[0] above 1)": heads > 1})
    if heads != 1 or ends % 2 != 1 or length < rows:
        raise ValueError(
            f"{name} must have shape [1, n, T] with n odd and T at least Tq = {rows}, got {list(func.shape)}"
        )
    if window != UNMASKED:
        raise ValueError(f"{name} is the whole mask, so window_size must be {UNMASKED}, got {window}")
    return Intervals(F.pad(func[0, :, :rows].T, (1, 0)).unflatten(1, (ends // 2 + 1, 2)))
