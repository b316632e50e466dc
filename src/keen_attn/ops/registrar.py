"""Making a PyTorch operator of a function, and giving it autograd. All follows from its annotations.

A plain eager call goes straight to the function, since the dispatcher takes longer than launching a kernel.
Compiled graphs are cached on disk by operator name. So raise the version in a name with any change to its
schema, to an output's layout or to what its forward saves.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.errors import UnsupportedError
from keen_attn.ops import sharded
from keen_attn.ops.derivatives import first_order
from keen_attn.ops.modes import has_tangent, needs_operator
from keen_attn.ops.outputs import claim, deliver
from keen_attn.ops.parameters import Parameters


class Operator:
    """`run` needs real tensors, and `fake` only allocates its results.

    `outputs` names those, each with the axes of an `Operand` if DTensors are served. Where `run` gives None,
    the operator gives a tensor with no elements.
    """

    def __init__(
        self, name: str, run: Callable[..., Any], fake: Callable[..., Any], **outputs: str | None
    ) -> None:
        self.run, self.outputs, self.parameters = run, outputs, Parameters(run)
        returns = ", ".join(["Tensor"] * len(outputs))
        self.registered = torch.library.custom_op(
            f"keen_attn::{name}",
            lambda *flat: _without_none(self.run(*self.parameters.nest(flat))),
            mutates_args=(),
            schema=f"({self.parameters.schema}) -> " + (f"({returns})" if len(outputs) > 1 else returns),
        )
        self.registered.register_fake(lambda *flat: _without_none(fake(*self.parameters.nest(flat))))

    def __call__(self, *arguments: Any, given: tuple[Tensor | None, ...] = ()) -> Any:
        """`given` has a tensor or None for each output. `run` overwrites those, with no autograd."""
        if is_compiling() or needs_operator(*self.parameters.tensors(arguments), *given):
            flat = self.parameters.flatten(arguments)
            if not given:
                return self.registered(*flat)
            with torch.no_grad():
                if len(given) == 1:
                    return deliver(self.registered(*flat), given[0])
                return tuple(deliver(result, given[i]) for i, result in enumerate(self.registered(*flat)))
        for output in given:
            if output is not None:
                outputs = dict(zip(self.outputs, given, strict=True))
                inputs = zip(self.parameters.tensor_names, self.parameters.tensors(arguments), strict=True)
                claim(outputs, dict(inputs))
                return self.run(*arguments, **outputs)
        return self.run(*arguments)

    def on_shards(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """For DTensors: call `function` with each rank's part of the arguments."""
        axes = [each for each in self.outputs.values() if each is not None]
        return sharded.run(function, self.parameters, arguments, axes)


def _without_none(results: Any) -> Any:
    if not isinstance(results, tuple):
        return results
    return tuple(results[0].new_empty(0) if x is None else x for x in results)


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

        known = [*forward.parameters.names, *forward.outputs, *facts]
        wanted = [known.index(name) for name in backward.parameters.names[self.results :]]
        self._wanted, self._saved_count = itemgetter(*wanted), backward.parameters.tensor_count - self.results
        self._learned_among = itemgetter(*(wanted.index(i) for i in self.learned))
        self._differentiate = first_order(self._gradients)
        forward.registered.register_autograd(self._operators_backward, setup_context=self._operators_save)

        class Eager(torch.autograd.Function):
            """The operator's autograd without the dispatcher."""

            @staticmethod
            def forward(ctx: Any, arguments: tuple[Any, ...], *learned: Tensor | None) -> Any:
                outputs = self.forward.run(*arguments)
                self._save(ctx, self.forward.parameters.flatten(arguments), outputs)
                return self._public(outputs)

            @staticmethod
            def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
                return None, *self._differentiate(ctx, *grads)

        self._eager = Eager

    def __call__(self, *given: Any) -> Any:
        learned, training = [given[i] for i in self.learned], False
        if has_tangent(*learned):
            raise UnsupportedError(f"{self.title} has no forward-mode derivative")
        if torch.is_grad_enabled():
            for x in learned:
                training = training or (x is not None and x.requires_grad)
        arguments = (*given, training) if self.has_training else given
        parameters = self.forward.parameters
        if is_compiling() or needs_operator(*parameters.tensors(arguments)):
            if sharded.is_sharded(*given):
                return self.forward.on_shards(self, given)
            return self._public(self.forward.registered(*parameters.flatten(arguments)))
        if training:
            return self._eager.apply(arguments, *learned)
        return self._public(self.forward.run(*arguments))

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
        if needs_operator(*saved, *grads):
            found = self.backward.registered(*grads, *kept)
            inputs = self._learned_among(kept)
            return tuple(None if x is None else gradient for x, gradient in zip(inputs, found, strict=True))
        return self.backward.run(*self.backward.parameters.nest(grads + kept))

    def _operators_save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if not isinstance(output, Tensor):
            ctx.mark_non_differentiable(*output[self.results :])
        self._save(ctx, inputs, output)

    def _operators_backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = dict(zip(self.learned, self._differentiate(ctx, *grads[: self.results]), strict=True))
        return tuple(found.get(i) for i in range(len(ctx.needs_input_grad)))
