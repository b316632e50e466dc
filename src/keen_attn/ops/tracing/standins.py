"""Calling a user's function on stand-ins for its score and indices, and recording what it does with them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from keen_attn.ops.modes import constant_to_dynamo, inside_autograd_function
from keen_attn.ops.tracing.escapes import escape_of, inlined_functions
from keen_attn.ops.tracing.graph import Graph, Term, is_integer, is_number, is_real, name_of, too_few_indices
from keen_attn.ops.tracing.lowering import VIEWS, lower
from keen_attn.ops.tracing.pointwise import refusal

_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()
_FACTORIES = "tensor", "as_tensor", "scalar_tensor", "full", "zeros", "ones"
_QUESTIONS = "dim", "size", "numel", "is_floating_point", "repr", "format", "hash"
_READINGS = "item", "tolist", "numpy", "__float__", "__int__", "__index__"
_OWN_BACKWARD = (
    "a score_mod or mask_mod cannot apply a torch.autograd.Function, since its backward would be lost; write "
    "it with detach(), as in x + (x.round() - x).detach(), or apply it to a whole tensor beforehand"
)


def trace(graph: Graph, function: Callable[..., Any], arguments: list[Term]) -> Any:
    """What `function` returns for those terms, as an operand of the graph if it is one."""
    if not is_dynamo_compiling():
        return _trace(graph, function, arguments)
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as unchecked

    before = inlined_functions()
    # Inside a checkpoint, Dynamo would take entering a mode for a side effect, though it is left again.
    result = unchecked(_trace, graph, function, arguments)
    if torch.is_grad_enabled() and inlined_functions() > before:
        raise TypeError(_OWN_BACKWARD)
    return result


def _trace(graph: Graph, function: Callable[..., Any], arguments: list[Term]) -> Any:
    recording = _Recording(graph)
    stand_ins = [recording.stand_in(x) for x in arguments]
    with recording:
        result = function(*stand_ins)
    return recording.operand(result)


class _Part:
    """A captured tensor that still lacks some indices. `None` marks their places."""

    def __init__(self, table: Tensor, indices: list[Term | None]) -> None:
        self.table, self.indices = table, indices


class _Entry:
    """What a stand-in stands for, and any number that the user made it of."""

    def __init__(self, stand_in: Tensor, meaning: Term | _Part, constant: Any = None) -> None:
        self.stand_in, self.meaning, self.constant = stand_in, meaning, constant
        self.has_changed = False
        # In PyTorch, those with one `memory` might share theirs, so a write to one leaves the others unknown.
        self.memory, self.is_unknown = stand_in, False


class _Recording(TorchFunctionMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        # Stand-ins need no memory, but Dynamo answers for their device without asking a mode.
        self.graph, self.home = graph, graph.device if is_dynamo_compiling() else "meta"
        self.entries: list[_Entry] = []  # newest first. The Dynamo of torch 2.11 cannot key them by `id`
        self.has_gradients = torch.is_grad_enabled()

    def stand_in(self, x: Term, constant: Any = None) -> Tensor:
        made = torch.empty((), dtype=getattr(torch, x.kind), device=self.home)
        self.entries.insert(0, _Entry(made, x, constant))
        return made

    def find(self, x: Any) -> _Entry | None:
        if isinstance(x, Tensor):
            for entry in self.entries:
                if entry.stand_in is x:
                    return entry
            if is_dynamo_compiling():
                return self._recover(x)
        return None

    def _recover(self, x: Tensor) -> _Entry | None:
        name, place = escape_of(x, [entry.stand_in for entry in self.entries])
        if not name:
            return None
        if place < 0:
            raise refusal(name)
        source = self.entries[place]
        if source.has_changed:  # perhaps since then
            raise ValueError(
                "under torch.compile, a score_mod must write x.abs() for an x that it changes in place"
            )
        self.entries.insert(0, _Entry(x, lower(self.graph, "abs", [self.operand(source.stand_in)], {})))
        return self.entries[0]

    def operand(self, x: Any) -> Any:
        if (entry := self.find(x)) is None:
            return x
        if isinstance(entry.meaning, _Part):
            raise too_few_indices(entry.meaning.table)
        if entry.is_unknown:
            raise ValueError(
                "a score_mod or mask_mod changed a value in place, and then used another name for it, such "
                "as one from to() or detach(); clone() it first"
            )
        return entry.meaning

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (spelled, name, is_reflected, in_place) = kwargs or {}, _spelling(function)
        if name in _FACTORIES and (constant := self._constant(name, args, kwargs)) is not None:
            return constant
        given = []
        for x in (*args, *kwargs.values()):
            given += list(x) if isinstance(x, (tuple, list)) else [x]
        found = [entry for entry in map(self.find, given) if entry is not None]
        if not found or name in _QUESTIONS:
            return function(*args, **kwargs)
        if name == "get":
            return self._attribute(function.__self__.__name__, args[0])
        if self._gradients_are_off() and not is_dynamo_compiling() and inside_autograd_function():
            raise TypeError(_OWN_BACKWARD)
        if name == "getitem":
            return self._index(args[0], args[1])
        if name == "embedding":
            return self._embed(*args, **kwargs)
        if name in ("to", "type_as") and self.find(args[0]) is None:
            return args[0].to(self.graph.device, found[0].stand_in.dtype)
        if found[0].constant is not None and all(entry.constant is not None for entry in found):
            if not in_place or self.find(args[0]) is None:  # the result may be needed as a real tensor
                return function(*map(self._real, args), **{key: self._real(x) for key, x in kwargs.items()})
        _check_traceable(spelled)

        operands = [self.operand(x) for x in args]
        keywords = {key: self.operand(x) for key, x in kwargs.items()}
        if name == "Tensor.where":
            name, operands = "where", [operands[1] if args[1:] else keywords.pop("condition"), *operands[::2]]
        result = lower(self.graph, name, operands[::-1] if is_reflected else operands, keywords)
        if in_place or kwargs.get("inplace"):
            return self._overwrite(name, args[0], result)
        return self._result(result, args[0] if name in VIEWS and args else None)

    def _gradients_are_off(self) -> bool:
        """Whether the user's function has turned them off."""
        return self.has_gradients and not torch.is_grad_enabled()

    def _result(self, term: Term, viewed: Any = None) -> Tensor:
        made = self.stand_in(lower(self.graph, "detach", [term], {}) if self._gradients_are_off() else term)
        if (source := self.find(viewed)) is not None and viewed.dtype == made.dtype:
            self.entries[0].memory = source.memory
        return made

    def _attribute(self, name: str, x: Tensor) -> Any:
        if name == "device":
            return self.graph.device
        if isinstance(value := getattr(x, name), Tensor):
            raise refusal(name)
        return value

    def _real(self, x: Any) -> Any:
        if (entry := self.find(x)) is None:
            return x
        return torch.full((), entry.constant, dtype=x.dtype, device=self.graph.device)

    def _overwrite(self, name: str, target: Tensor, result: Term) -> Tensor:
        if (entry := self.find(target)) is None:
            raise ValueError(f"a score_mod or mask_mod cannot change a captured tensor in place, got {name}_")
        kind = name_of(target.dtype)
        if is_real(result.kind) and not is_real(kind):
            raise ValueError(f"{name}_ in a score_mod or mask_mod cannot write floats into {target.dtype}")
        if self._gradients_are_off() and is_real(kind):  # PyTorch would keep the gradient of the old value
            raise ValueError(f"a score_mod or mask_mod cannot work in place under no_grad, got {name}_")
        for other in self.entries:
            other.is_unknown = other.is_unknown or (other.memory is entry.memory and other is not entry)
        entry.meaning, entry.constant, entry.has_changed = self.graph.cast(result, kind), None, True
        return target

    def _embed(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        if padding_idx is not None or max_norm is not None or scale_grad_by_freq or sparse:
            raise refusal("an embedding with padding_idx, max_norm, scale_grad_by_freq or sparse")
        return self._index(weight, input)

    def _index(self, x: Tensor, index: Any) -> Tensor:
        part = _Part(x, [None] * x.ndim) if (entry := self.find(x)) is None else entry.meaning
        if not isinstance(part, _Part):
            raise refusal("indexing of a score or an index")
        given, table, indices = (
            index if isinstance(index, tuple) else (index,),
            part.table,
            list(part.indices),
        )
        gaps, place = [axis for axis, each in enumerate(indices) if each is None], 0
        for each in given:
            if each is Ellipsis:
                place += max(len(gaps) - len(given) + 1, 0)
                continue
            if place >= len(gaps):
                raise ValueError(f"too many indices for a captured tensor of shape {list(table.shape)}")
            if not isinstance(each, slice):
                indices[gaps[place]] = self.graph.term(self.operand(each))
            elif each.start is not None or each.stop is not None or each.step is not None:
                raise refusal("a slice beside a traced index")
            place += 1
        shape = [table.shape[axis] for axis, each in enumerate(indices) if each is None]
        if not shape:
            return self._result(self.graph.load(table, indices))
        made = torch.empty(shape, dtype=table.dtype, device=self.home)
        self.entries.insert(0, _Entry(made, _Part(table, indices)))
        return made

    def _constant(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """A new tensor of one number becomes that number, which needs no copy to the device."""
        value = args[0] if args else None
        if name in ("full", "zeros", "ones"):
            size = value if args else kwargs.get("size")
            if not isinstance(size, (tuple, list)) or len(size) > 0:
                return None
            value = {"zeros": 0.0, "ones": 1.0}.get(name, args[1] if args[1:] else kwargs.get("fill_value"))
        if self.find(value) is not None:
            term = lower(self.graph, "to", [self.operand(value)], kwargs)
            if name == "tensor":  # which copies the value alone
                term = lower(self.graph, "detach", [term], {})
            return self._result(term, value if name == "as_tensor" else None)
        if not is_number(value) or kwargs.get("requires_grad"):
            return None
        if kwargs.get("dtype") is not None:
            kind = name_of(kwargs["dtype"])
        elif is_integer(value) and name != "scalar_tensor":
            kind = "bool" if isinstance(value, bool) else "int64"
        else:
            kind = "float32"
        term = self.graph.cast(value, kind)
        return self.stand_in(term, value) if term.kind == kind else None


@constant_to_dynamo
def _spelling(function: Any) -> tuple[str, str, bool, bool]:
    """Its name, that of the plain operation, whether it swaps its operands, and whether it works in place."""
    spelled = getattr(function, "__name__", "").split(".")[0]
    name = spelled.strip("_")
    if function is Tensor.where:
        return spelled, "Tensor.where", False, False
    # An export names operators by Python's `operator` module.
    if spelled.startswith("__") or getattr(function, "__module__", None) == "_operator":
        if name[1:] in _OPERATORS and name[0] in "ri":
            return spelled, name[1:], name[0] == "r", name[0] == "i"
        return spelled, name, False, False
    return spelled, name, False, spelled.endswith("_")


def _check_traceable(spelled: str) -> None:
    if spelled == "__bool__":
        raise TypeError(
            "a score_mod or mask_mod cannot use Python control flow (if, and, or, not, min, max) on a score "
            "or an index; use torch.where, &, |, ~, torch.minimum or torch.maximum"
        )
    if spelled in _READINGS:
        raise TypeError(
            f"a score_mod or mask_mod cannot make a Python number of a score or an index, got {spelled}; "
            "use torch's functions in place of math's, and index tensors in place of lists"
        )
