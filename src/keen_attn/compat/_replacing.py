"""Putting this library's functions in the place of another library's, once they are seen to match."""

import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from keen_attn.errors import UnsupportedError


class Replacement(NamedTuple):
    """`function` stands for the one of its name in `home`, which `caller` has imported by that name."""

    function: Callable[..., Any]
    home: str
    caller: str


def mismatch(library: str, finding: str) -> UnsupportedError:
    return UnsupportedError(
        f"keen_attn does not know this version of {library}, and changed nothing: {finding}"
    )


def load(library: str, name: str) -> ModuleType:
    """Import a module. A missing library or dependency stays an `ImportError`."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and "." in error.name and f"{name}.".startswith(f"{error.name}."):
            raise mismatch(library, f"it has no module {name}") from error
        raise


def replace(library: str, replacements: list[Replacement]) -> None:
    """Replace all or none, in every module that has imported them under their own names."""
    originals = [_original(library, each) for each in replacements]
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    namespaces = [object.__getattribute__(module, "__dict__") for module in modules]  # wakes no lazy module
    for (function, _, _), original in zip(replacements, originals, strict=True):
        for names in namespaces:
            if names.get(function.__name__) is original:
                names[function.__name__] = function


def _original(library: str, replacement: Replacement) -> Any:
    function, home, caller = replacement
    name = function.__name__
    original = getattr(load(library, home), name, None)
    if not callable(original):
        raise mismatch(library, f"{home} has no function {name}")
    if getattr(load(library, caller), name, None) is not original:
        raise mismatch(library, f"{caller} does not import {name} from {home}")
    found, expected = _parameters(original), _parameters(function)
    if found != expected:
        raise mismatch(library, f"{home}.{name} takes ({', '.join(found)}), not ({', '.join(expected)})")
    return original


def _parameters(function: Any) -> list[str]:
    if hasattr(function, "_opoverload"):  # from `torch.library.custom_op`, whose call takes anything
        return [argument.name for argument in function._opoverload._schema.arguments]
    return list(inspect.signature(function).parameters)
