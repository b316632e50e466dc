"""Which family of kernels a call on a real Blackwell gets."""

import os
from typing import Any

from torch import Tensor

from keen_attn.errors import UnsupportedError, warn_once
from keen_attn.first_use import verdicts
from keen_attn.first_use.process import SWITCH
from keen_attn.first_use.trial import with_forward
from keen_attn.kernels.launch.attention import make_spec
from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime.devices import Device
from keen_attn.runtime.streams import is_capturing
from keen_attn.runtime.targets import BLACKWELL, WARP_LEVEL

# A choice stands for the life of the process, even if a verdict comes later. The families round scores
# differently, and a softmax backward needs the very scores of its forward.
_choices: dict[tuple[Any, ...], Device] = {}


def applies(device: Device) -> bool:
    """Whether the GPU's kernels are checked before their first use."""
    return device.target in BLACKWELL and device.arch in BLACKWELL and os.environ.get(SWITCH) != "0"


def _index(q: Tensor) -> int | None:
    """A simulated GPU has its tensors on the CPU, and nothing to check."""
    return q.get_device() if q.is_cuda else None


def admit(device: Device, backend: str, q: Tensor, variant: Variant) -> Device:
    """`device` if it may run that kernel, and otherwise the same GPU with the warp-level family."""
    if device.target not in BLACKWELL or (index := _index(q)) is None:
        return device
    key = index, backend, (spec := make_spec(variant, device.arch))
    if (chosen := _choices.get(key)) is not None:
        return chosen
    if applies(device):
        if objection := _objection(spec.variant, index, is_capturing(q.device)):
            if backend == "cute":
                raise UnsupportedError(f"backend='cute' cannot run this call: {objection}")
            warn_once("the slower warp-level kernels", [objection])
            device = device._replace(arch=WARP_LEVEL)
    return _choices.setdefault(key, device)  # another thread may have chosen meanwhile


def _objection(wanted: Variant, index: int, capturing: bool) -> str | None:
    for trial in with_forward(wanted):
        verdict = verdicts.recall(trial, index) if capturing else verdicts.obtain(trial, index)
        kernel = f"Blackwell's {trial}"
        if verdict is None:
            return (
                f"{kernel} has not had its first-use check, which cannot start inside a CUDA graph's "
                "capture. Make the same call once before capturing"
            )
        if verdict.outcome == "failed":
            return (
                f"{kernel} failed its first-use check ({verdict.detail}). Please report that, with the "
                "output of `keen-attn check`"
            )
        if verdict.outcome == "undecided":
            return (
                f"the first-use check of {kernel} could not be run ({verdict.detail}). "
                f"{SWITCH}=0 runs kernels unchecked"
            )
    return None
