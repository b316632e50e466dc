"""Proving that given outputs share no element with anything else in a call."""

from collections.abc import Mapping

from torch import Tensor

# Slices of one dense buffer settle in about ten steps. Past this many, a layout counts as exotic.
_SEARCH_STEPS = 4096


def check_disjoint(outputs: Mapping[str, Tensor | None], inputs: Mapping[str, object]) -> None:
    """Raise `ValueError` unless each output is disjoint from itself, the other outputs and the inputs.

    All tensors are on one device. Values that are not tensors are ignored.
    """
    others = [(name, x, *_span(x)) for name, x in inputs.items() if isinstance(x, Tensor)]
    for name, output in outputs.items():
        if output is None or not output.numel():
            continue
        if not output.is_contiguous() and _may_repeat(output):
            raise ValueError(
                f"{name} must not overlap itself, got shape {tuple(output.shape)} with strides "
                f"{output.stride()}, which cannot be proved to keep its elements apart"
            )
        start, end = _span(output)
        for other_name, other, other_start, other_end in others:
            if max(start, other_start) < min(end, other_end) and _may_meet(output, other):
                raise ValueError(
                    f"{name} must not overlap {other_name}, got views of the same memory "
                    "that cannot be proved disjoint"
                )
        others.append((name, output, start, end))


def _axes(x: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, last index) of each axis that moves. The bytes of an element are one more axis."""
    width = x.element_size()
    axes = [(stride * width, size - 1) for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return [(1, width - 1), *axes]


def _span(x: Tensor) -> tuple[int, int]:
    """The address of the first byte, and of the one after the last."""
    start = x.data_ptr()
    if x.is_contiguous():  # which every empty tensor is
        return start, start + x.nbytes
    return start, start + sum(stride * last for stride, last in _axes(x)) + 1


def _may_repeat(x: Tensor) -> bool:
    """False when each axis steps over everything that the finer axes reach."""
    reach = 0
    for stride, last in sorted(_axes(x)):
        if stride <= reach:
            return True
        reach += stride * last
    return False


def _may_meet(a: Tensor, b: Tensor) -> bool:
    """False when no byte belongs to both.

    Walking `a` up from its first byte and `b` down from its last, they meet when the steps of both add up to
    the distance between those bytes. This searches for such steps, coarsest axis first.
    """
    axes: list[tuple[int, int, int]] = []  # stride, last index, reach of the finer axes
    reach = 0
    for stride, last in sorted(_axes(a) + _axes(b)):
        if not stride:
            continue
        if axes and stride % axes[-1][0] == 0 and stride // axes[-1][0] <= axes[-1][1] + 1:
            fine, fine_last, fine_reach = axes.pop()  # together the two leave no gap, so they are one axis
            axes.append((fine, fine_last + stride // fine * last, fine_reach))
        else:
            axes.append((stride, last, reach))
        reach += stride * last

    distances = {_span(b)[1] - 1 - a.data_ptr()}
    steps = 0
    for stride, last, finer in reversed(axes):
        remaining: set[int] = set()
        for distance in distances:
            counts = range(max(0, -((finer - distance) // stride)), min(last, distance // stride) + 1)
            steps += len(counts)
            if steps > _SEARCH_STEPS:
                return True
            remaining.update(distance - count * stride for count in counts)
        distances = remaining
    return bool(distances)
