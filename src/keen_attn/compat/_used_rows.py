"""Packed sequences that use only their first rows, as `seqused_q` and `seqused_k` say.

Each becomes three sequences: the used rows, the unused queries without keys, and the unused keys without
queries. Nothing is copied, and the unused rows get zeros and affect nothing.
"""

import torch
from torch import Tensor

from keen_attn.compat._shared import first_wrong
from keen_attn.ops.arguments import INTEGERS, check_offset_pair, check_shaped

PARTS = 3


def split_offsets(
    cu_q: Tensor, cu_k: Tensor, seqused_q: Tensor | None, seqused_k: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The offsets of those `PARTS * B` sequences."""
    _, cu_k = check_offset_pair(cu_q, cu_k, device)
    used_q, used_k = _used_ends("q", cu_q, seqused_q), _used_ends("k", cu_k, seqused_k)
    return _interleaved(cu_q, used_q, cu_q[1:]), _interleaved(cu_k, used_k, used_k)


def split_counts(name: str, counts: Tensor | None, offsets: Tensor) -> Tensor | None:
    """The counts of a mask, which go to the used rows. `offsets` are from `split_offsets`."""
    if counts is None:
        return None
    check_shaped(name, counts, ("B",), (offsets.shape[0] // PARTS,), offsets, INTEGERS)
    return torch.nn.functional.pad(counts[:, None], (0, PARTS - 1)).flatten()


def _used_ends(side: str, offsets: Tensor, used: Tensor | None) -> Tensor:
    if used is None:
        return offsets[1:]
    check_shaped(f"seqused_{side}", used, ("B",), (offsets.shape[0] - 1,), offsets, INTEGERS)
    lengths = offsets.diff()
    if (b := first_wrong((used < 0) | (used > lengths))) is not None:
        raise ValueError(
            f"seqused_{side} must be from 0 to the {int(lengths[b])} rows that cu_seqlens_{side} gives "
            f"sequence {b}, got {int(used[b])}"
        )
    return offsets[:-1] + used  # a wrong count makes the offsets fall, which a kernel notices


def _interleaved(offsets: Tensor, first_ends: Tensor, second_ends: Tensor) -> Tensor:
    return torch.cat([offsets[:1], torch.stack([first_ends, second_ends, offsets[1:]], 1).flatten()])
