"""Where outputs go: in tensors that the caller gives, or in new ones laid out like an input."""

from collections.abc import Mapping

import torch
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


def empty_in_order(x: Tensor, width: int) -> Tensor:
    """A dense tensor with `x`'s shape but for the last size, and its order of dimensions in memory.

    A broadcast `x` has no such order, and gives a contiguous tensor. Strides of dimensions of size 1 decide
    nothing, since a compiler may change them between tracing and running.
    """
    shape, strides = x.shape, x.stride()
    sizes = *shape[:-1], width
    if x.is_contiguous():
        return x.new_empty(*sizes)
    order = [axis for axis, size in enumerate(shape) if size != 1]
    if any(strides[axis] == 0 for axis in order):
        return x.new_empty(*sizes)
    order.sort(key=strides.__getitem__, reverse=True)
    for axis in range(len(shape)):
        if axis not in order:
            order.insert(len(order) if axis == len(shape) - 1 else 0, axis)
    return torch.empty_permuted(sizes, order, dtype=x.dtype, device=x.device)
