"""Launching `causal_ranges`, whose one kernel serves every GPU."""

from torch import Tensor

from keen_attn.kernels.launch.arguments import ints
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.launch.mailbox import mailbox
from keen_attn.kernels.specs.indexer import RangesSpec
from keen_attn.runtime.devices import Device

_SPEC = RangesSpec()


def causal_ranges(device: Device, cu_seqlens: Tensor, starts: Tensor, ends: Tensor, offset: int) -> None:
    mailbox.check()
    if len(starts):
        numbers = *ints(cu_seqlens), len(cu_seqlens) - 1, offset, device.sm_count, mailbox.open()
        load(_SPEC, device)(starts, ends, numbers)
