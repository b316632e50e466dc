"""Outputs that the caller gives."""

from collections.abc import Mapping

from torch import Tensor
from torch.autograd.graph import increment_version

from keen_attn.runtime.overlap import check_disjoint


def claim(outputs: Mapping[str, Tensor | None], inputs: Mapping[str, object]) -> None:
    """Check that given outputs are free to overwrite, and tell autograd, which cannot see a kernel write."""
    check_disjoint(outputs, inputs)
    increment_version([x for x in outputs.values() if x is not None])


def deliver(result: Tensor, given: Tensor | None) -> Tensor:
    """An operator's result, in the given output if there is one."""
    return result if given is None else given.copy_(result)
