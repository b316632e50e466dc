"""The compiled functions of HSTU and softmax attention. A *family* launches their sweeps."""

from collections.abc import Callable
from typing import Any

from keen_attn.kernels.passes import hstu, softmax
from keen_attn.kernels.sm80 import launch as warp_level
from keen_attn.kernels.sm90 import launch as hopper
from keen_attn.kernels.sm100 import launch as blackwell
from keen_attn.kernels.specs import AttentionSpec

_FAMILIES: dict[str, Any] = {"sm80": warp_level, "sm90": hopper, "sm100": blackwell}


def build(spec: AttentionSpec) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    return (softmax if spec.softmax else hstu).build(spec, _FAMILIES[spec.sweeps[0].family])
