"""The facts about a GPU that choosing and launching a kernel need."""

from functools import cache
from typing import NamedTuple

import torch


class Device(NamedTuple):
    target: str  # the compiler's name for the architecture: "sm_80", "sm_90a"
    sm_count: int


@cache
def describe(index: int) -> Device:
    """Describe CUDA device `index`."""
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:  # AMD's version numbers would read as NVIDIA's
        target = properties.gcnArchName
    else:
        target = f"sm_{properties.major}{properties.minor}{'a' if properties.major >= 9 else ''}"
    return Device(target, properties.multi_processor_count)
