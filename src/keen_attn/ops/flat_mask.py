"""From a call's mask arguments to a `FlatMask`, and from that to operator arguments and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from keen_attn.masks import UNBOUNDED, FlatMask, Intervals, Targets
from keen_attn.ops.arguments import INTEGERS, LONGEST, broadcasts_to, check_flag, check_int, check_tensor

Window = tuple[int | None, int | None]

NO_MASK = FlatMask()
_CAUSAL = FlatMask(right=0)


def flatten_mask(causal: bool, window: Window | None, mask: object, q: Tensor, batch: int) -> FlatMask:
    """Validate the mask arguments of a call on packed queries `q` in `batch` sequences."""
    check_flag("causal", causal)
    if mask is None and window is None:
        return _CAUSAL if causal else NO_MASK
    if isinstance(mask, Targets):
        if causal or window is not None:
            raise ValueError(
                "mask=Targets(...) has its own causality and needs causal=False and window=None, "
                f"got causal={causal} and window={window}"
            )
        return _flatten_targets(mask, batch, q.device)

    left = right = UNBOUNDED
    if window is not None:
        if not isinstance(window, (tuple, list)):
            raise TypeError(f"window must be a pair (left, right) or None, got {type(window).__name__}")
        if len(window) != 2:
            raise ValueError(f"window must be a pair (left, right), got {len(window)} values")
        left, right = _width("window[0]", window[0]), _width("window[1]", window[1])
    if causal:
        right = 0
    if mask is None:
        return FlatMask(left, right)

    if not isinstance(mask, Intervals):
        raise TypeError(f"mask must be Intervals, Targets or None, got {type(mask).__name__}")
    bounds, rows = mask.bounds, q.shape[0]
    shape = check_tensor("mask.bounds", bounds, ("Tq", "n", "2"), INTEGERS, q.device)
    if shape[0] != rows or shape[2] != 2:
        raise ValueError(f"mask.bounds must have shape [Tq, n, 2] with Tq = {rows}, got {list(shape)}")
    # No interval means the same as one empty interval, and spares the backends a case.
    return FlatMask(left, right, bounds if shape[1] > 0 else bounds.new_zeros(rows, 1, 2))


def flatten_padded_mask(
    causal: bool, window: Window | None, mask: object, q: Tensor, k: Tensor
) -> tuple[FlatMask, Tensor | None]:
    """`flatten_mask` for `[B, H, S, D]` operands. A boolean mask comes back beside the flat one."""
    batch, heads, rows, _ = q.shape
    if mask is None or isinstance(mask, Targets):
        return flatten_mask(causal, window, mask, q, batch), None
    band = flatten_mask(causal, window, None, q, batch)

    if isinstance(mask, Intervals):
        bounds = mask.bounds
        shape = check_tensor("mask.bounds", bounds, ("B or 1", "Sq", "n", "2"), INTEGERS, q.device)
        if (shape[0] != batch and shape[0] != 1) or shape[1] != rows or shape[3] != 2:
            raise ValueError(
                f"mask.bounds must have shape [B or 1, Sq, n, 2] with B = {batch} and Sq = {rows}, "
                f"got {list(shape)}"
            )
        if shape[2] == 0:
            bounds = bounds.new_zeros(1, rows, 1, 2)
        return FlatMask(band.left, band.right, bounds), None

    if not isinstance(mask, Tensor):
        raise TypeError(
            f"mask must be a bool tensor, a BlockMask, Intervals, Targets or None, got {type(mask).__name__}"
        )
    scores = batch, heads, rows, k.shape[2]
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(f"mask must broadcast to [B, H, Sq, Sk] = {list(scores)}, got {list(mask.shape)}")
    check_tensor("mask", mask, ("",) * mask.ndim, (torch.bool,), q.device)
    return band, mask


def _width(name: str, x: int | None) -> int:
    width = UNBOUNDED if x is None else check_int(name, x, UNBOUNDED)
    return width if width < LONGEST else UNBOUNDED


def _count(name: str, x: Tensor | int | None, batch: int, device: torch.device) -> Tensor | int:
    if not isinstance(x, Tensor):
        return 0 if x is None else check_int(name, x, 0)
    length = check_tensor(name, x, ("B",), INTEGERS, device)[0]
    if length != batch:
        raise ValueError(f"{name} must have a count for each of the {batch} sequences, got {length}")
    return x


def _flatten_targets(mask: Targets, batch: int, device: torch.device) -> FlatMask:
    targets = _count("mask.num_targets", mask.num_targets, batch, device)
    contexts = _count("mask.num_contexts", mask.num_contexts, batch, device)
    group_size = check_int("mask.group_size", mask.group_size, 1)
    reach = check_int("mask.max_attn_len", mask.max_attn_len, 0)
    exempt = check_int("mask.min_full_attn_len", mask.min_full_attn_len, 0)
    if group_size != 1 and (reach > 0 or exempt > 0):
        raise ValueError(f"mask.max_attn_len and mask.min_full_attn_len need group_size=1, got {group_size}")
    return FlatMask(UNBOUNDED, UNBOUNDED, None, True, targets, contexts, group_size, reach, exempt)


# A PyTorch operator takes tensors and numbers, not a named tuple that mixes them.
MASK_AXES = {"bounds": "b...", "num_targets": "b", "num_contexts": "b"}
MASK_SCHEMA = dict.fromkeys(MASK_AXES, "Tensor?") | {"mask_numbers": "SymInt[]"}


def split_mask(mask: FlatMask) -> tuple[Tensor | None, Tensor | None, Tensor | None, list[int]]:
    """The mask as the arguments of `MASK_SCHEMA`."""
    left, right, bounds, is_targets, targets, contexts, group_size, reach, exempt = mask
    target_tensor, target_int = (targets, 0) if isinstance(targets, Tensor) else (None, targets)
    context_tensor, context_int = (contexts, 0) if isinstance(contexts, Tensor) else (None, contexts)
    numbers = [left, right, int(is_targets), target_int, context_int, group_size, reach, exempt]
    return bounds, target_tensor, context_tensor, numbers


def join_mask(
    bounds: Tensor | None, num_targets: Tensor | None, num_contexts: Tensor | None, numbers: Sequence[int]
) -> FlatMask:
    """The inverse of `split_mask`."""
    left, right, is_targets, target_int, context_int, group_size, reach, exempt = numbers
    targets = target_int if num_targets is None else num_targets
    contexts = context_int if num_contexts is None else num_contexts
    return FlatMask(left, right, bounds, bool(is_targets), targets, contexts, group_size, reach, exempt)
