"""Making a PyTorch operator of a function. All follows from its annotations.

A plain eager call goes straight to the function, since the dispatcher takes longer than launching a kernel.
Compiled graphs are cached on disk by operator name. So raise the version in a name with any change to its
schema, to an output's layout or to what its forward saves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.kernels.launch.arguments import Launch
from keen_attn.ops import flops, repeats, sharded
from keen_attn.ops.modes import needs_operator
from keen_attn.ops.outputs import claim, deliver
from keen_attn.ops.parameters import Parameters
from keen_attn.options import Tensors


class Operator:
    """`allocate` makes the outputs from a call's arguments, which may be fake. `run` then fills them.

    `run` takes the call's `Tensors`, outputs included, and its other arguments. It may leave the work to
    a `Launch` that it returns, which then serves every call with these layouts and options.
    `outputs` has the names, each with the axes of an `Operand` if DTensors are served. Where `allocate` gives
    None, the operator gives a tensor with no elements.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Launch | None],
        allocate: Callable[..., Any],
        **outputs: str | None,
    ) -> None:
        self.run, self.allocate, self.outputs, self.parameters = run, allocate, outputs, Parameters(allocate)
        self.lone_output = "".join(outputs) * (len(outputs) == 1)
        returns = ", ".join(["Tensor"] * len(outputs))
        self.registered = torch.library.custom_op(
            f"keen_attn::{name}",
            lambda *flat: _without_none(self.call_flat(flat)),
            mutates_args=(),
            schema=f"({self.parameters.schema}) -> " + (f"({returns})" if len(outputs) > 1 else returns),
        )
        self.registered.register_fake(lambda *flat: _without_none(allocate(*self.parameters.nest(flat))))
        flops.register(name, self.parameters.names)

    def __call__(self, *arguments: Any, **given: Tensor | None) -> Any:
        """`run` overwrites any outputs that are `given`, with no autograd."""
        flat = self.parameters.flatten(arguments)
        if is_compiling() or needs_operator(*flat[: self.parameters.tensor_count], *given.values()):
            if not given:
                return self.registered(*flat)
            with torch.no_grad():
                results = self.registered(*flat)
                if self.lone_output:
                    return deliver(results, given.get(self.lone_output))
                return tuple(deliver(results[i], given.get(name)) for i, name in enumerate(self.outputs))
        outputs = {name: x for name, x in given.items() if x is not None}
        call, tensors = Call(self, flat, bool(outputs)), self.parameters.named(flat) | outputs
        repeats.remember(call.run, tensors)
        return call.run(tensors, arguments)

    def call_flat(self, flat: tuple[Any, ...]) -> Any:
        """For a graph or a backward, whose arguments are valid."""
        return self.find_call(flat).run(self.parameters.named(flat))

    def find_call(self, flat: tuple[Any, ...]) -> "Call":
        key = repeats.key_of([self], flat, [])
        if (call := repeats.known.get(key)) is None:
            repeats.keep(key, call := Call(self, flat))
        return call

    def on_shards(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """For DTensors: call `function` with each rank's part of the arguments."""
        axes = [each for each in self.outputs.values() if each is not None]
        return sharded.run(function, self.parameters, arguments, axes)


class Call:
    """An operator's work for any tensors with the layouts of the first that it gets."""

    launch: Launch | None = None
    layouts: list[Any] | None = None  # of the outputs to make, each with an input that tells the device
    saves: Any = None  # for autograd to note what this call saves

    def __init__(self, operator: Operator, flat: tuple[Any, ...], overwrites: bool = False) -> None:
        self.operator, self.overwrites = operator, overwrites
        self.constants = flat[operator.parameters.tensor_count :]

    def flat(self, tensors: Tensors) -> tuple[Any, ...]:
        return *map(tensors.get, self.operator.parameters.tensor_fields), *self.constants

    def run(self, tensors: Tensors, arguments: tuple[Any, ...] = ()) -> Any:
        """It adds the outputs to `tensors`. A first call may bring the `arguments` that hold those."""
        operator = self.operator
        if self.overwrites:
            inputs = zip(operator.parameters.tensor_names, self.flat(tensors), strict=False)
            claim({name: tensors.get(name) for name in operator.outputs}, dict(inputs))
        if (launch := self.launch) is None:
            arguments = arguments or operator.parameters.nest(self.flat(tensors))
            if self.layouts is None:
                self.layouts = self._allocate(arguments, tensors)
        for name, like, shape, strides, dtype in self.layouts or ():
            if name not in tensors:  # naming a dtype takes a fifth longer
                make = tensors[like].new_empty_strided
                tensors[name] = make(shape, strides) if dtype is None else make(shape, strides, dtype=dtype)
        if launch is None:
            self.launch = launch = operator.run(tensors, *arguments[operator.parameters.operand_count :])
        if launch is not None:
            launch(tensors)
        name = operator.lone_output
        return tensors[name] if name else tuple(map(tensors.get, operator.outputs))

    def _allocate(self, arguments: tuple[Any, ...], tensors: Tensors) -> list[Any]:
        """Beside given outputs, `allocate` only tells the layouts of the others."""
        operator, layouts, (lead, like) = self.operator, [], next(iter(tensors.items()))
        if self.overwrites:
            if tensors.keys() >= operator.outputs.keys():
                return []
            on_meta = {name: x.to("meta") for name, x in tensors.items()}
            arguments = operator.parameters.nest(self.flat(on_meta))
        made = operator.allocate(*arguments)
        for name, x in zip(operator.outputs, (made,) if operator.lone_output else made, strict=True):
            if x is not None and name not in tensors:
                layouts.append(
                    (name, lead, (*x.shape,), x.stride(), None if x.dtype == like.dtype else x.dtype)
                )
                if not self.overwrites:
                    tensors[name] = x
        return layouts


def _without_none(results: Any) -> Any:
    if not isinstance(results, tuple):
        return results
    return tuple(results[0].new_empty(0) if x is None else x for x in results)
