"""The causal range of keys of each packed query."""

import torch
from torch import Tensor


def causal_ranges(cu_seqlens: Tensor, starts: Tensor, ends: Tensor, offset: int) -> None:
    cu = cu_seqlens.clamp(0, torch.iinfo(torch.int32).max).int().contiguous()
    positions = torch.arange(offset, offset + len(starts), dtype=torch.int32, device=cu.device)
    # The last offset at or before each position, which skips empty documents.
    starts.copy_(cu[torch.searchsorted(cu, positions, right=True).sub_(1).clamp_(min=0)])
    # Before the first offset and from the last one on, this leaves the range empty.
    ends.copy_(positions.add_(1).clamp_(starts, cu[-1:]))
