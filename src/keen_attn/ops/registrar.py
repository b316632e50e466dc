"""Making a PyTorch operator of a function, and giving it autograd. All follows from its annotations.

A plain eager call goes straight to the function, since the dispatcher takes longer than launching a kernel.
Compiled graphs are cached on disk by operator name. So raise the version in a name with any change to its
schema, to an output's layout or to what its forward saves.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.errors import UnsupportedError
from keen_attn.kernels.launch.arguments import Launch
from keen_attn.ops import flops, repeats, sharded
from keen_attn.ops.derivatives import first_order
from keen_attn.ops.modes import has_tangent, needs_operator, vectorized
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
        call, tensors = _Call(self, flat, bool(outputs)), self.parameters.named(flat) | outputs
        repeats.remember(call.run, tensors)
        return call.run(tensors, arguments)

    def call_flat(self, flat: tuple[Any, ...]) -> Any:
        """For a graph or a backward, whose arguments are valid."""
        return self.find_call(flat).run(self.parameters.named(flat))

    def find_call(self, flat: tuple[Any, ...]) -> "_Call":
        key = repeats.key_of([self], flat, [])
        if (call := repeats.known.get(key)) is None:
            repeats.keep(key, call := _Call(self, flat))
        return call

    def on_shards(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """For DTensors: call `function` with each rank's part of the arguments."""
        axes = [each for each in self.outputs.values() if each is not None]
        return sharded.run(function, self.parameters, arguments, axes)


class _Call:
    """An operator's work for any tensors with the layouts of the first that it gets."""

    launch: Launch | None = None
    layouts: list[Any] | None = None  # of the outputs to make, each with an input that tells the device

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


def _finished(finish: Callable[[Any], Any], step: Callable[..., Any], *arguments: Any) -> Any:
    return finish(step(*arguments))


class Differentiable:
    """A forward operator with autograd. Its outputs without axes are saved for the backward alone.

    The backward takes a gradient for each of the others, and then by name any of the forward's inputs and
    outputs, and any `facts` about its inputs. Just those are saved. It returns a gradient for each operand
    that `learns`. A forward that saves only when it has to ends its parameters with `training`.
    """

    def __init__(
        self, title: str, forward: Operator, backward: Operator, **facts: Callable[..., Any]
    ) -> None:
        self.title, self.forward, self.backward, self.facts = title, forward, backward, facts
        self.results = sum(axes is not None for axes in forward.outputs.values())
        self.learned, self.has_training = forward.parameters.learned, "training" in forward.parameters.names

        self._is_plain = "expression" not in forward.parameters.names
        self._learned_names = [forward.parameters.names[i] for i in self.learned]
        known = [*forward.parameters.names, *forward.outputs, *facts]
        wanted = [known.index(name) for name in backward.parameters.names[self.results :]]
        self._wanted, self._saved_count = itemgetter(*wanted), backward.parameters.tensor_count - self.results
        self._learned_among = itemgetter(*(wanted.index(i) for i in self.learned))
        self._differentiate = first_order(self._gradients)
        forward.registered.register_autograd(self._operators_backward, setup_context=self._operators_save)

        class Eager(torch.autograd.Function):
            """The operator's autograd without the dispatcher."""

            @staticmethod
            def forward(ctx: Any, work: tuple[_Call, Tensors, Any], *learned: Tensor | None) -> Any:
                call, tensors, arguments = work
                outputs = call.run(tensors, arguments)
                self._save(ctx, call.flat(tensors), outputs)
                return self._public(outputs)

            @staticmethod
            def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
                return None, *self._differentiate(ctx, *grads)

        self._eager = Eager

    def __call__(self, *given: Any, finish: Callable[[Any], Any] | None = None) -> Any:
        """`finish` turns the results into the public function's, and does so for its repeats too."""
        parameters = self.forward.parameters
        flat = parameters.flatten(given)
        learned, training = [flat[i] for i in self.learned], False
        if has_tangent(*learned):
            raise UnsupportedError(f"{self.title} has no forward-mode derivative")
        if torch.is_grad_enabled():
            for x in learned:
                training = training or (x is not None and x.requires_grad)
        arguments, flat = ((*given, training), (*flat, training)) if self.has_training else (given, flat)
        if is_compiling() or needs_operator(*flat[: parameters.tensor_count]):
            if sharded.is_sharded(*given, *learned):
                results = self.forward.on_shards(self, given)
            else:
                results = self._public(self.forward.registered(*flat))
            return results if finish is None else finish(results)
        tensors, step = parameters.named(flat), self._train if training else self._infer
        # A public call that is not remembered may still find the launch of an earlier one.
        call = _Call(self.forward, flat) if self._is_plain else self.forward.find_call(flat)
        run: Any = call.run if self.forward.lone_output and not training else partial(step, call)
        run = run if finish is None else partial(_finished, finish, run)
        repeats.remember(run, tensors)
        return run(tensors, arguments)

    def _infer(self, call: _Call, tensors: Tensors, arguments: tuple[Any, ...] = ()) -> Any:
        return self._public(call.run(tensors, arguments))

    def _train(self, call: _Call, tensors: Tensors, arguments: tuple[Any, ...] = ()) -> Any:
        return self._eager.apply((call, tensors, arguments), *map(tensors.get, self._learned_names))

    def _public(self, outputs: Any) -> Any:
        if isinstance(outputs, Tensor):
            return outputs
        return outputs[0] if self.results == 1 else outputs[: self.results]

    def _inputs_of_backward(self, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        known = [*inputs, outputs] if isinstance(outputs, Tensor) else [*inputs, *outputs]
        if self.facts:
            named = dict(zip(self.forward.parameters.names, inputs, strict=True))
            known += [find(**named) for find in self.facts.values()]
        return self._wanted(known)

    def _save(self, ctx: Any, inputs: Any, outputs: Any) -> None:
        """Metadata is saved too, so that autograd notices if it changes before the backward."""
        # An exported program may be traced without gradients and run with them. Its forward is then repeated.
        ctx.repeats = self.has_training and not inputs[-1]
        kept = inputs if ctx.repeats else self._inputs_of_backward(inputs, outputs)
        count = self.forward.parameters.tensor_count if ctx.repeats else self._saved_count
        ctx.save_for_backward(*kept[:count])
        ctx.constants = kept[count:]
        ctx.set_materialize_grads(False)

    def _gradients(self, ctx: Any, saved: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None and grads[-1] is None:
            return (None,) * len(self.learned)
        kept = *saved, *ctx.constants
        if ctx.repeats:
            kept = self._inputs_of_backward(kept, self.forward.registered(*kept[:-1], True))
        if needs_operator(*saved, *grads) or vectorized(*grads):
            found = self.backward.registered(*grads, *kept)
            pairs = zip(self._learned_among(kept), found, strict=True)
            return tuple(gradient if x is not None and x.requires_grad else None for x, gradient in pairs)
        return self.backward.call_flat(grads + kept)

    def _operators_save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if not isinstance(output, Tensor):
            ctx.mark_non_differentiable(*output[self.results :])
        self._save(ctx, inputs, output)

    def _operators_backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = dict(zip(self.learned, self._differentiate(ctx, *grads[: self.results]), strict=True))
        return tuple(found.get(i) for i in range(len(ctx.needs_input_grad)))
