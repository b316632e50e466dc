"""Evaluating and differentiating an expression over a block of scores."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from keen_attn.expressions import Expression, Node

# These are pointwise too, though some versions of PyTorch do not mark them so.
_UNTAGGED = "detach", "hardsigmoid", "hardswish", "leaky_relu", "log_sigmoid", "softshrink"
_DIVISIONS = "floor_divide", "trunc_divide", "remainder", "fmod"
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "floor_divide": functools.partial(torch.div, rounding_mode="floor"),  # which has a derivative
    "trunc_divide": functools.partial(torch.div, rounding_mode="trunc"),
    "where": torch.where,
    # As in the kernels, a value at its bound keeps its gradient. PyTorch's releases differ in that.
    "clamp_min": lambda x, low: torch.where((x >= low) | x.isnan(), x, low),
    "clamp_max": lambda x, high: torch.where((x <= high) | x.isnan(), x, high),
    "soft_cap": lambda x, cap: torch.tanh(x / cap) * cap,
}


@functools.cache
def overload_of(name: str) -> Any:
    """The form of a pointwise aten operation that takes the most tensors. None for any other name."""
    packet: Any = getattr(torch.ops.aten, name, None)
    best, most = None, 0
    for each in packet.overloads() if hasattr(packet, "overloads") else ():
        overload = getattr(packet, each)
        schema, tags = overload._schema, overload.tags
        tensors = sum("Tensor" in str(x.type) for x in schema.arguments)
        is_pure = not schema.is_mutable and torch.Tag.nondeterministic_seeded not in tags
        if is_pure and len(schema.returns) == 1 and (torch.Tag.pointwise in tags or name in _UNTAGGED):
            best, most = (overload, tensors) if tensors > most else (best, most)
    return best


def _apply(node: Node, arguments: Sequence[Tensor]) -> Tensor:
    if node.operation in _DIVISIONS and not node.is_real:  # a hidden position may divide by zero
        arguments = arguments[0], arguments[1].masked_fill(arguments[1] == 0, 1)
    if node.operation in _FUNCTIONS:
        return _FUNCTIONS[node.operation](*arguments)
    overload = overload_of(node.operation)
    pairs = zip(arguments, overload._schema.arguments, strict=False)
    return overload(*(x if "Tensor" in str(parameter.type) else x.item() for x, parameter in pairs))


@contextmanager
def _autograd() -> Iterator[None]:
    """Autograd is off inside an operator, and a checkpoint's hooks must not see what is saved here."""
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        torch.enable_grad(),
    ):
        yield


class Evaluation:
    """The values of an expression's nodes. Each has only the dimensions that it varies along.

    Floats that follow from the score keep its dtype if that is wider than theirs, so that a large score loses
    nothing to a bias. All others have exactly their own, so that a bucket's edge is where PyTorch puts it.
    """

    def __init__(
        self,
        expression: Expression,
        inputs: dict[str, Tensor],
        numbers: dict[str, Sequence[Any]],
        tables: Sequence[Tensor],
    ) -> None:
        self.nodes, self.tables, score = expression.nodes, tables, inputs["score"]
        self.values: list[Tensor] = []
        self._arguments: list[Sequence[Tensor]] = []
        is_wide = [False] * len(self.nodes)
        for place, node in enumerate(self.nodes):
            operation, dtype = node.operation, getattr(torch, node.dtype)
            arguments = [self.values[x] for x in node.arguments]
            if operation in inputs:
                value = inputs[operation]
            elif operation in numbers:
                value = score.new_tensor(numbers[operation][node.slot], dtype=dtype)
            elif operation == "table":
                table = tables[node.slot]
                arguments = [_inside(x, size) for x, size in zip(arguments, table.shape, strict=True)]
                value = table[tuple(arguments)] if table.itemsize > 1 else _bytes(table, arguments)
            elif operation == "cast":
                value = arguments[0].to(dtype)
            elif operation in ("modified", "seen", "bias"):
                value = arguments[0]
            else:
                if any(is_wide[x] for x in node.arguments):
                    arguments = [x.to(score.dtype) if x.is_floating_point() else x for x in arguments]
                value = _apply(node, arguments)
            is_wide[place] = value.dtype == score.dtype != dtype
            self.values.append(value)
            self._arguments.append(arguments)

    def result(self, operation: str) -> Tensor | None:
        """Of the `modified` or `seen` node, if there is one."""
        return next((self.values[i] for i, x in enumerate(self.nodes) if x.operation == operation), None)

    def differentiate(self, gradient: Tensor, sums: dict[int, Tensor]) -> Tensor:
        """The score's gradient, from that of the modified score. It adds the tables' to their flat `sums`.

        A gradient of zero stays zero whatever the slope, so no NaN leaks from a hidden position, or from the
        branch of a `where` that was not taken. Hence no gradient is summed before it reaches its table.
        """
        learns: list[bool] = []
        for node in self.nodes:
            is_source = node.operation == "score" or (node.operation == "table" and node.slot in sums)
            follows = node.operation != "detach" and any(learns[x] for x in node.arguments)
            learns.append(node.is_real and (is_source or follows))
        pending = {
            i: gradient for i, node in enumerate(self.nodes) if node.operation == "modified" and learns[i]
        }
        while pending:
            place = max(pending)
            node, incoming = self.nodes[place], pending.pop(place)
            if node.operation == "score":  # which is the first node
                return incoming
            if node.operation == "table":
                _add_at(sums[node.slot], self.tables[node.slot].shape, self._arguments[place], incoming)
                continue
            wanted = [i for i, x in enumerate(node.arguments) if learns[x]]
            for i, part in zip(wanted, self._pull(place, wanted, incoming), strict=True):
                source = node.arguments[i]
                pending[source] = pending[source] + part if source in pending else part
        return torch.zeros_like(gradient)

    def _pull(self, place: int, wanted: list[int], gradient: Tensor) -> list[Tensor]:
        """The gradients of some arguments of one node."""
        node, arguments = self.nodes[place], list(self._arguments[place])
        if node.operation in ("modified", "bias", "cast", "add"):
            return [gradient] * len(wanted)
        with _autograd():
            for i in wanted:
                arguments[i] = arguments[i].detach().expand(gradient.shape).requires_grad_()
            value = _apply(node, arguments)
            parts = torch.autograd.grad(value, [arguments[i] for i in wanted], gradient.to(value.dtype))
        return [part.to(gradient.dtype).masked_fill(gradient == 0, 0) for part in parts]


def _inside(index: Tensor, size: int) -> Tensor:
    index = index.long()
    index = torch.where(index < 0, index + size, index)
    return index.masked_fill_((index < 0) | (index >= size), size - 1)


def _bytes(table: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Not every device can index 8-bit floats."""
    return table.view(torch.uint8)[tuple(indices)].view(table.dtype)


def _add_at(total: Tensor, shape: Sequence[int], indices: Sequence[Tensor], gradient: Tensor) -> None:
    flat = gradient.new_zeros((), dtype=torch.int64)
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index if size > 1 else flat
    flat, part = flat.flatten(), gradient.sum_to_size(flat.shape).flatten().to(total.dtype)
    # Of these two, each device has one that adds in a fixed order.
    if total.is_cpu:
        total.index_add_(0, flat, part)
    else:
        total.index_put_((flat,), part, accumulate=True)
