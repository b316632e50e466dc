"""What a user's function gets for its score and indices: objects that record what it does with them.

They are not tensors, so an operation that escaped the recording would fail, and could not give a wrong value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from keen_attn.ops.tracing.graph import Graph, Term, is_integer, is_number, is_real, name_of
from keen_attn.ops.tracing.lowering import lower
from keen_attn.ops.tracing.pointwise import refusal

_REFLECTING = "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()
_FACTORIES = "tensor", "as_tensor", "scalar_tensor", "full", "zeros", "ones"


def trace(graph: Graph, function: Callable[..., Any], arguments: list[Term]) -> Any:
    """What `function` returns for stand-ins of those terms."""
    stand_ins = [StandIn(graph, x) for x in arguments]
    with _Recording(graph):
        return function(*stand_ins)


class StandIn(Term):
    """It acts as a tensor of no dimensions."""

    __slots__ = "graph", "constant"
    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that NumPy's numbers leave their operators to this class
    shape, ndim = torch.Size(), 0

    def __init__(self, graph: Graph, term: Term, constant: Any = None) -> None:
        """A `constant` is the number that the user made this tensor of."""
        self.graph, self.place, self.kind, self.constant = graph, term.place, term.kind, constant

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """Its presence makes PyTorch's functions accept a stand-in. The mode takes their calls first."""
        raise refusal(getattr(function, "__name__", "another function"))

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.kind)

    @property
    def device(self) -> torch.device:
        return self.graph.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(_call, self.graph, name, self)

    def where(self, condition: Any, other: Any) -> Any:
        return _call(self.graph, "where", condition, self, other)

    def __getitem__(self, index: Any) -> NoReturn:
        raise refusal("indexing of a score or an index")

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a score_mod or mask_mod cannot use Python control flow (if, and, or, not, min, max) on a score "
            "or an index; use torch.where, &, |, ~, torch.minimum or torch.maximum"
        )

    def item(self) -> NoReturn:
        raise TypeError(
            "a score_mod or mask_mod cannot make a Python number of a score or an index, as item(), the "
            "functions of math and indexing a list do; use torch's functions, and index tensors"
        )

    __float__ = __int__ = __index__ = item


def _operator(name: str) -> Callable[..., Any]:
    def method(self: StandIn, *others: Any) -> Any:
        return _call(self.graph, name, self, *others)

    return method


for _name in [
    *"lt le gt ge eq ne neg pos abs invert matmul".split(),
    *(prefix + name for name in _REFLECTING for prefix in ("", "r", "i")),
]:
    setattr(StandIn, f"__{_name}__", _operator(f"__{_name}__"))


class _Part:
    """A captured tensor that still lacks some indices. `None` marks their places."""

    def __init__(self, graph: Graph, table: Tensor, indices: list[Any]) -> None:
        self.graph, self.table, self.indices = graph, table, indices

    def __repr__(self) -> str:
        return f"a tensor of shape {list(self.table.shape)} with too few indices"

    def __getitem__(self, index: Any) -> Any:
        given = list(index) if isinstance(index, tuple) else [index]
        gaps = [axis for axis, x in enumerate(self.indices) if x is None]
        spare, indices, place = len(gaps) - len(given), list(self.indices), 0
        for x in given:
            if x is Ellipsis:
                place += max(spare + 1, 0)
                continue
            if place >= len(gaps):
                raise ValueError(f"too many indices for a captured tensor of shape {list(self.table.shape)}")
            if not isinstance(x, slice):
                indices[gaps[place]] = self.graph.term(x)
            elif x.start is not None or x.stop is not None or x.step is not None:
                raise refusal("a slice beside a traced index")
            place += 1
        if any(x is None for x in indices):
            return _Part(self.graph, self.table, indices)
        return StandIn(self.graph, self.graph.load(self.table, indices))


def _call(graph: Graph, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Record a PyTorch function, method or operator."""
    in_place = kwargs.get("inplace", False)
    if name.startswith("__"):
        name = name[2:-2]
        if name[1:] in _REFLECTING:
            in_place, args = name[0] == "i", (args if name[0] == "i" else (args[1], args[0]))
            name = name[1:]
    elif name.endswith("_"):
        name, in_place = name[:-1], True

    operands = [*args, *kwargs.values()]
    if all(x.constant is not None for x in operands if isinstance(x, StandIn)):
        if any(isinstance(x, Tensor) and x.ndim > 0 for x in operands):
            return _run_for_real(name, args, kwargs)
    result = lower(graph, name, args, kwargs)
    if not in_place:
        return StandIn(graph, result)
    target = args[0]
    if not isinstance(target, StandIn):
        raise TypeError(f"a score_mod or mask_mod cannot change a captured tensor in place, got {name}_")
    if is_real(result.kind) and not is_real(target.kind):
        raise TypeError(f"{name}_ in a score_mod or mask_mod cannot write floats into torch.{target.kind}")
    target.place, target.constant = graph.cast(result, target.kind).place, None
    return target


def _run_for_real(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """An operation on whole captured tensors, with some constants that were taken for stand-ins."""

    def real(x: Any) -> Any:
        if not isinstance(x, StandIn):
            return x
        return torch.ops.aten.full((), x.constant, dtype=x.dtype, device=x.device)

    function = getattr(torch, name) if hasattr(torch, name) else getattr(Tensor, f"__{name}__")
    return function(*[real(x) for x in args], **{key: real(x) for key, x in kwargs.items()})


def _constant(graph: Graph, name: str, args: Any, kwargs: dict[str, Any]) -> StandIn | None:
    """A new tensor of one number becomes that number, which needs no copy to the device."""
    if name in ("full", "zeros", "ones"):
        size = args[0] if args else kwargs.get("size")
        if not isinstance(size, (tuple, list)) or len(size) > 0:
            return None
        value = {"zeros": 0.0, "ones": 1.0}.get(name, args[1] if len(args) > 1 else kwargs.get("fill_value"))
    else:
        value = args[0] if args else None
    if isinstance(value, StandIn):
        return StandIn(graph, lower(graph, "to", (value,), kwargs))
    if not is_number(value) or kwargs.get("requires_grad"):
        return None
    if kwargs.get("dtype") is not None:
        kind = name_of(kwargs["dtype"])
    elif is_integer(value) and name != "scalar_tensor":
        kind = "bool" if isinstance(value, bool) else "int64"
    else:
        kind = "float32"
    return StandIn(graph, graph.cast(value, kind), value)


def _holds_stand_in(values: Any) -> bool:
    for x in values:
        if isinstance(x, (StandIn, _Part)) or (isinstance(x, (tuple, list)) and _holds_stand_in(x)):
            return True
    return False


class _Recording(TorchFunctionMode):
    """Takes PyTorch's functions, and the methods of captured tensors, where they meet a stand-in."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, graph, name = kwargs or {}, self.graph, function.__name__.split(".")[0]
        if name in _FACTORIES and (constant := _constant(graph, name, args, kwargs)) is not None:
            return constant
        if not _holds_stand_in([*args, *kwargs.values()]):
            return function(*args, **kwargs)
        if name == "__getitem__":
            return _Part(graph, args[0], [None] * args[0].ndim)[args[1]]
        if function is Tensor.where:
            return StandIn(graph, graph.term(args[0])).where(*args[1:], **kwargs)
        return _call(graph, name, *args, **kwargs)
