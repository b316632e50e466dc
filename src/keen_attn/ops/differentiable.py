"""Autograd for a forward operator and its backward, both through the dispatcher and without it."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.errors import UnsupportedError
from keen_attn.ops import repeats, sharded
from keen_attn.ops.derivatives import first_order
from keen_attn.ops.modes import any_mode, has_tangent, needs_operator, vectorized
from keen_attn.ops.registrar import Call, Operator
from keen_attn.options import Tensors


class _Saves:
    """What a `Call` of a forward saves, and the latest backward that followed it, with that one's key."""

    latest: tuple[Any, Call] | None = None

    def __init__(self, names: list[str], constants: tuple[Any, ...]) -> None:
        self.names, self.constants = names, constants


def _finished(finish: Callable[[Any], Any], step: Callable[..., Any], *arguments: Any) -> Any:
    return finish(step(*arguments))


class Differentiable:
    """A forward operator with autograd. Its outputs without axes are saved for the backward alone.

    The backward takes a gradient for each of the others, and then by name any of the forward's inputs and
    outputs, and any `facts` about its inputs. Just those are saved. It returns a gradient for each operand
    that `learns`. A forward that saves only when it has to ends its parameters with `training`.
    Metadata is saved as operands are, so that autograd notices if it changes before the backward.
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
        self._differentiate = first_order(self._operators_gradients)
        differentiate = first_order(self._eager_gradients)
        forward.registered.register_autograd(self._operators_backward, setup_context=self._operators_save)

        class Eager(torch.autograd.Function):
            """The operator's autograd without the dispatcher."""

            @staticmethod
            def forward(ctx: Any, work: tuple[Call, Tensors, Any], *learned: Tensor | None) -> Any:
                call, tensors, arguments = work
                outputs = call.run(tensors, arguments)
                ctx.saves = call.saves = call.saves or self._saves(call.flat(tensors), outputs)
                ctx.save_for_backward(*map(tensors.get, call.saves.names))
                ctx.set_materialize_grads(False)
                return self._public(outputs)

            @staticmethod
            def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
                return None, *differentiate(ctx, *grads)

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
        call = Call(self.forward, flat) if self._is_plain else self.forward.find_call(flat)
        run: Any = call.run if self.forward.lone_output and not training else partial(step, call)
        run = run if finish is None else partial(_finished, finish, run)
        repeats.remember(run, tensors)
        return run(tensors, arguments)

    def _infer(self, call: Call, tensors: Tensors, arguments: tuple[Any, ...] = ()) -> Any:
        return self._public(call.run(tensors, arguments))

    def _train(self, call: Call, tensors: Tensors, arguments: tuple[Any, ...] = ()) -> Any:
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

    def _saves(self, inputs: Any, outputs: Any) -> _Saves:
        kept, names = self._inputs_of_backward(inputs, outputs), self.backward.parameters.tensor_fields
        present = [name for name, x in zip(names[self.results :], kept, strict=False) if x is not None]
        return _Saves(present, kept[self._saved_count :])

    def _eager_gradients(self, ctx: Any, saved: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """A hook may have changed the layouts of saved tensors, so they are in the key."""
        saves, names = ctx.saves, self.backward.parameters.tensor_fields
        tensors = dict(zip(saves.names, saved, strict=True))
        key = None if is_compiling() or any_mode() else repeats.key_of([], grads + saved, [])
        if key and (latest := saves.latest) and latest[0] == key:
            for name, x in zip(names, grads, strict=False):
                if x is not None:
                    tensors[name] = x
            return latest[1].run(tensors)
        kept = *map(tensors.get, names[self.results :]), *saves.constants
        return self._gradients(kept, grads, saves, key)

    def _operators_gradients(self, ctx: Any, saved: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kept = *saved, *ctx.constants
        if ctx.repeats:
            kept = self._inputs_of_backward(kept, self.forward.registered(*kept[:-1], True))
        return self._gradients(kept, grads)

    def _gradients(self, kept: Any, grads: Any, saves: _Saves | None = None, key: Any = None) -> Any:
        if grads[0] is None and grads[-1] is None:
            return (None,) * len(self.learned)
        if needs_operator(*kept[: self._saved_count], *grads) or vectorized(*grads):
            found = self.backward.registered(*grads, *kept)
            pairs = zip(self._learned_among(kept), found, strict=True)
            return tuple(gradient if x is not None and x.requires_grad else None for x, gradient in pairs)
        call = self.backward.find_call(grads + kept)
        if saves is not None:
            saves.latest = key, call
        return call.run(self.backward.parameters.named(grads + kept))

    def _operators_save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if not isinstance(output, Tensor):
            ctx.mark_non_differentiable(*output[self.results :])
        # An exported program may be traced without gradients and run with them. Its forward is then repeated.
        ctx.repeats = self.has_training and not inputs[-1]
        kept = inputs if ctx.repeats else self._inputs_of_backward(inputs, output)
        count = self.forward.parameters.tensor_count if ctx.repeats else self._saved_count
        ctx.save_for_backward(*kept[:count])
        ctx.constants = kept[count:]
        ctx.set_materialize_grads(False)

    def _operators_backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = dict(zip(self.learned, self._differentiate(ctx, *grads[: self.results]), strict=True))
        return tuple(found.get(i) for i in range(len(ctx.needs_input_grad)))
