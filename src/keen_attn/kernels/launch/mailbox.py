"""How kernels tell the host of bad metadata: through pinned memory, which a later call reads at no cost."""

import ctypes
import functools
import warnings

import torch
from torch import Tensor

from keen_attn.errors import MetadataWarning
from keen_attn.kernels.specs.faults import Fault

_CAUSES = {
    Fault.QUERY_OFFSETS: "cu_seqlens_q or cu_seqlens is negative, falls, or passes the rows of q",
    Fault.KEY_OFFSETS: "cu_seqlens_k or seqlens_k is negative, or the former falls or passes the rows of k",
    Fault.PAGE_OFFSETS: "page_indptr is negative, falls, or passes the end of page_ids",
    Fault.COUNTS: "mask.num_targets or mask.num_contexts is negative, or more than the sequence has",
    Fault.TOO_FEW_PAGES: "page_indptr gives too few pages for the cached keys, or seqlens_k passes them",
    Fault.PAGE_IDS: "page_ids or block_table names a page outside the cache",
    Fault.BIAS_SIZE: "bias has fewer rows or columns than the sequence has queries or keys",
}


class Mailbox:
    """Two words: a `Fault` or 0, and the first sequence that has it."""

    def __init__(self) -> None:
        self.address = 0
        self._words: ctypes.Array[ctypes.c_int32] | list[int] = [0, 0]

    @functools.cached_property
    def _memory(self) -> Tensor:
        return torch.zeros(2, dtype=torch.int32, device="cpu", pin_memory=torch.cuda.is_available())

    def open(self) -> int:
        """The address for kernels. It stays 0 while a graph is captured, which forbids pinning memory."""
        if not self.address and not (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
            self.address = self._memory.data_ptr()
            self._words = (ctypes.c_int32 * 2).from_address(self.address)
        return self.address

    def check(self) -> None:
        """Warn of a fault that a kernel has found since the last check."""
        if fault := self._words[0]:
            self._words[0] = 0
            warnings.warn(
                f"an earlier keen_attn call had bad metadata at sequence {self._words[1]}, so the sequences "
                f"that it affects got NaN or no keys: {_CAUSES[Fault(fault)]}. Set KEEN_ATTN_CHECK=1 to have "
                "such a call raise",
                MetadataWarning,
                stacklevel=2,
            )


mailbox = Mailbox()
