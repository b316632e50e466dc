"""Finding what Dynamo did with a stand-in behind the recording's back.

It puts Python's `abs` of a tensor in its graph without asking any mode. The result of that, or of any other
such operation, must not pass for a captured tensor. It also inlines the forward of an `autograd.Function`,
since no stand-in requires a gradient, and that must not pass for the whole of the function.
"""

import operator
import threading
from typing import Any

from torch import Tensor

from keen_attn.ops.modes import constant_to_dynamo

_found = threading.local()


def escape_of(x: Tensor, stand_ins: list[Tensor]) -> tuple[str, int]:
    """The operation that made `x` out of a stand-in, and for `abs` that one's place. It is "" if none did."""
    from torch._dynamo.comptime import comptime

    comptime(_look)
    return _answer()


def _look(context: Any) -> None:
    node = source = context.get_local("x").as_proxy().node
    nodes = [proxy.node for proxy in context.get_local("stand_ins").as_proxy()]
    derived: set[Any] = set()
    fresh = set(nodes)
    while fresh:
        fresh = {user for each in fresh for user in each.users} - derived
        derived |= fresh
    while source.target is operator.abs:
        source = source.args[0]
    name = getattr(node.target, "__name__", str(node.target)) if node in derived else ""
    _found.answer = name, nodes.index(source) if source in nodes else -1


def inlined_functions() -> int:
    """How many `autograd.Function`s the graph has had so far that it does not differentiate."""
    from torch._dynamo.comptime import comptime

    comptime(_count)
    return _answer()


def _count(context: Any) -> None:
    from torch._dynamo.variables.misc import AutogradFunctionContextVariable as Context
    from torch._functorch.autograd_function import autograd_function_apply

    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    applied = sum(type(x) is Context for x in output.side_effects.id_to_variable.values())
    whole = output.graph.find_nodes(op="call_function", target=autograd_function_apply)
    _found.answer = applied - len(whole)


@constant_to_dynamo
def _answer() -> Any:
    return _found.answer
