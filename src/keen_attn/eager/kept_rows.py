"""Writing only some rows into a cache, with no wait for the GPU."""

import torch
from torch import Tensor


def repeat_kept(is_kept: Tensor) -> Tensor:
    """For each of one or more rows, the row to write in its place: itself, or else the first that is kept.

    Leaving rows out would take their count on the host, while repeating a write changes nothing. If no row
    is kept, all get row 0.
    """
    return torch.arange(is_kept.shape[0], device=is_kept.device).where(is_kept, is_kept.byte().argmax())
