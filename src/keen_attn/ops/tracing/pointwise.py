"""Recording any other pointwise operation under its aten name. Only the torch backend runs those."""

import functools
from typing import Any

import torch

from keen_attn.eager.expression import overload_of
from keen_attn.ops.modes import constant_to_dynamo
from keen_attn.ops.tracing.graph import Graph, Term, is_number, is_real, name_of


def refusal(name: str) -> TypeError:
    return TypeError(
        f"a score_mod or mask_mod may only index captured tensors and use pointwise operations, got {name}"
    )


def record(graph: Graph, name: str, args: Any, kwargs: dict[str, Any]) -> Term:
    parameters = _parameters(name)
    if not parameters:
        raise refusal(name)
    given = {key: x for key, x in kwargs.items() if key != "inplace" and x is not None}
    operands = []
    for i, (key, takes_tensor, default) in enumerate(parameters):
        x = args[i] if i < len(args) else given.pop("input" if i == 0 else key, default)
        if x is None:
            break
        if not takes_tensor and not is_number(x):
            raise TypeError(f"{name} in a score_mod or mask_mod needs a Python number for {key}")
        operands.append(x)
    if given or len(args) > len(operands):
        raise TypeError(f"a score_mod or mask_mod cannot give {name} {', '.join(given) or 'those arguments'}")
    terms = graph.promote(operands)
    kind = _result(name, terms[0].kind, len(terms))
    return graph.node(name, kind, graph.promote(terms, kind) if is_real(kind) else terms)


@constant_to_dynamo
def _parameters(name: str) -> tuple[tuple[str, bool, Any], ...]:
    """Each one's name, whether it is a tensor, and its default. There are none unless it is pointwise."""
    overload = overload_of(name)
    arguments = () if overload is None else overload._schema.arguments
    return tuple((x.name, "Tensor" in str(x.type), x.default_value) for x in arguments if not x.kwarg_only)


@constant_to_dynamo
def _result(name: str, kind: str, count: int) -> str:
    return _probe(name, kind, count)


@functools.cache
def _probe(name: str, kind: str, count: int) -> str:
    one = torch.ones((), dtype=getattr(torch, kind), device="cpu")
    arguments = [one if takes_tensor else 1 for _, takes_tensor, _ in _parameters(name)[:count]]
    return name_of(overload_of(name)(*arguments).dtype)
