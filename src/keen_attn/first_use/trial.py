"""What is checked, where, and with what result."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import torch

from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime.devices import describe, driver_version


def with_forward(variant: Variant) -> tuple[Variant, ...]:
    """The kernels that a trial of it takes: a softmax backward reads what its forward saves."""
    forward = dataclasses.replace(variant, backward=False, learned=())
    return (forward, variant) if variant.softmax and variant.backward else (variant,)


class Gpu(NamedTuple):
    """GPUs that agree in all of this share their verdicts."""

    name: str
    target: str
    sm_count: int
    arch: str
    driver: str


@functools.cache
def identify(index: int) -> Gpu:
    return Gpu(torch.cuda.get_device_name(index), *describe(index), driver_version())


class Verdict(NamedTuple):
    # "undecided" says nothing of the kernel, so the cache never holds it.
    outcome: Literal["passed", "failed", "undecided"]
    detail: str
