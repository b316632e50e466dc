"""Recognising a call that differs from an earlier one only in its tensors' contents and addresses.

The layers of a model make such calls. They need no second validation, and most of their launch is known.
A key has every argument of its call, so no option can be left out of it.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms
from torch.compiler import is_compiling

from keen_attn.ops.metadata import checks_enabled
from keen_attn.ops.modes import PLAIN, any_autocast, any_mode
from keen_attn.options import Tensors

_P = ParamSpec("_P")
_T = TypeVar("_T")

_CONSTANTS = frozenset({type(None), bool, int, float, str})
_MOST = 1024  # calls that are remembered. Then all are forgotten

known: dict[Any, Any] = {}
forget = known.clear


def key_of(key: list[Any], values: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """`key` with these values and PyTorch's settings. It also lists the `tensors` among the values.

    It is None if the call must go the long way, as it must with a value that might change unseen.
    """
    try:
        for x in values:
            if (kind := type(x)) in PLAIN:
                address = x.data_ptr()  # 0 where there is no memory
                key += x.shape, x.stride(), x.dtype, x.device, address and address & 15 | 16
                key += x.requires_grad, x.is_neg()
                tensors.append(x)
            elif kind in _CONSTANTS:
                key += kind, x
            elif isinstance(x, (tuple, list)) and (inner := key_of([kind], x, tensors)):
                key.append(inner)
            else:
                return None
    except RuntimeError:  # a tensor without strides or storage
        return None
    if any_autocast() and tensors and not tensors[0].is_meta:
        device = tensors[0].device.type
        key.append(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device))
    return None if checks_enabled() else (*key, _get_deterministic_algorithms())


def keep(key: Any, value: Any) -> None:
    if len(known) >= _MOST:
        forget()
    if key is not None:
        known[key] = value


class _Pending(threading.local):
    calls: tuple[tuple[Any, list[Tensor]], ...] = ()  # the key and the tensors of each public call under way


_pending = _Pending()


def repeatable(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a function that returns an operator's results as they are, if it gives that its own tensors.

    It may reach the operator through another such function.
    """

    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if is_compiling() or any_mode():
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        key = key_of([function, torch.is_grad_enabled(), *kwargs], (*args, *kwargs.values()), tensors)
        if (found := known.get(key)) is not None:
            run, places, twins = found
            if not twins or twins == _twins(tensors):
                named = {name: tensors[place] for name, place in places}
                if _pending.calls:
                    remember(run, named)
                return run(named)
        _pending.calls += ((key, tensors),)
        try:
            return function(*args, **kwargs)
        finally:
            _pending.calls = ()

    # The compiler counts its recompilations for each code object.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(wrapper)


def _twins(tensors: list[Tensor]) -> list[int]:
    """Where each first occurs. A call with one tensor twice does not show which place an operand takes."""
    ids = list(map(id, tensors))
    return list(map(ids.index, ids))


def decline() -> None:
    """Have no public call under way remembered, since it does more than its key and its operator show."""
    if not is_compiling():
        _pending.calls = ()


def remember(run: Callable[[Tensors], Any], tensors: Tensors) -> None:
    """Have `run` serve the repeats of each public call under way whose own tensors these are."""
    calls, _pending.calls = _pending.calls, ()
    for key, given in calls:
        place_of = {id(x): place for place, x in enumerate(given)}
        if place_of.keys() == set(map(id, tensors.values())):
            places = [(name, place_of[id(x)]) for name, x in tensors.items()]
            keep(key, (run, places, len(place_of) < len(given) and _twins(given)))
