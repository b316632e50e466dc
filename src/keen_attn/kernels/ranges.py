"""Launching `causal_ranges`, whose one kernel serves every GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from keen_attn.kernels.faults import mailbox
from keen_attn.kernels.launching import ints
from keen_attn.runtime.compile import load
from keen_attn.runtime.devices import Device


@dataclass(frozen=True)
class RangesSpec:
    def build(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        from keen_attn.kernels.common.ranges import build

        return build()

    def __str__(self) -> str:
        return "causal ranges"


def causal_ranges(device: Device, cu_seqlens: Tensor, starts: Tensor, ends: Tensor, offset: int) -> None:
    mailbox.check()
    if len(starts):
        numbers = *ints(cu_seqlens), len(cu_seqlens) - 1, offset, device.sm_count, mailbox.open()
        load(RangesSpec(), device.target)(starts, ends, numbers)
