"""From a frozen spec to a callable kernel: out of memory, else off the disk, else through the compiler."""

import dataclasses
import enum
import hashlib
import inspect
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from keen_attn.errors import UnsupportedError
from keen_attn.runtime import cache, dsl
from keen_attn.runtime.dsl import missing_toolchain, unusable_toolchain

__all__ = [
    "Spec",
    "Translated",
    "cache_folder",
    "is_cached",
    "load",
    "missing_toolchain",
    "object_code",
    "precompile",
    "source_is_current",
    "unusable_toolchain",
]

KERNELS = Path(__file__).parent.parent / "kernels"


class Spec(Protocol):
    """A frozen dataclass of plain values, tuples and such dataclasses, which fully describes a kernel."""

    def build(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Import the DSL, and return a `@cute.jit` function with the fake arguments to trace it with."""


@runtime_checkable
class Translated(Spec, Protocol):
    """A spec that is compiled to the PTX of another architecture, and makes its target's code of that."""

    @property
    def arch(self) -> str: ...

    def assemble(self, ptx: str) -> bytes: ...


_loaded: dict[tuple[Spec, str], Callable[..., Any]] = {}
_lock = threading.RLock()


def load(spec: Spec, target: str) -> Callable[..., Any]:
    """The tvm-ffi function of `spec` on `target`, such as "sm_90a". A repeated call is one dict look-up."""
    if (function := _loaded.get((spec, target))) is not None:
        return function
    with _lock:
        if (spec, target) not in _loaded:
            _loaded[spec, target] = dsl.load_object(object_code(spec, target), _symbol(spec, target))
        return _loaded[spec, target]


def precompile(spec: Spec, target: str) -> None:
    """Put `spec` in the disk cache. This needs no GPU."""
    object_code(spec, target)


def is_cached(spec: Spec, target: str) -> bool:
    """Whether the disk cache holds a sound entry for `spec`. This needs the toolchain."""
    return cache.holds(_entry(_symbol(spec, target)))


def object_code(spec: Spec, target: str) -> bytes:
    """The object file of `spec`: its host code, with the GPU code embedded."""
    if problem := missing_toolchain():
        raise UnsupportedError(problem)
    if not re.fullmatch(r"sm_\d+[af]?", target):
        raise ValueError(f"target is {target!r}, but must be a GPU architecture such as 'sm_90a'")
    symbol = _symbol(spec, target)

    def make() -> bytes:
        # As a warning it shows on stderr with no handler installed, and explains a pause of seconds.
        cache.logger.warning("keen-attn: compiling %s for %s", spec, target)
        if isinstance(spec, Translated):
            return dsl.compile_object(spec.build, spec.arch, symbol, spec.assemble)
        return dsl.compile_object(spec.build, target, symbol)

    return cache.fetch(_entry(symbol), make, keep=source_is_current)


def source_is_current() -> bool:
    """After an edit or an upgrade under a running process, nobody knows which source was traced."""
    return _source_digest() == _source_at_import


def cache_folder() -> str:
    """There is one for each toolchain and source, so that stale entries can be deleted together."""
    return _digest(dsl.identity(), _source_at_import)


def _entry(symbol: str) -> str:
    return f"{cache_folder()}/{symbol}.o"


def _symbol(spec: Spec, target: str) -> str:
    """Name the function and its cache entry."""
    # The kernel of a spec from outside the library is not under KERNELS, so take the spec's own file.
    file = Path(getattr(inspect.getmodule(type(spec)), "__file__", None) or "")
    source = file.read_bytes() if file.is_file() and not file.is_relative_to(KERNELS.parent) else b""
    return f"{type(spec).__name__}_{target}_{_digest(_describe(spec), source)}"


def _describe(value: Any) -> object:
    """Reduce a spec to plain values. Its own repr may leave fields out, or hold an address."""
    if value is None or isinstance(value, (int, float, str, enum.Enum)):
        return value
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    kind = type(value)
    if dataclasses.is_dataclass(kind) and value.__dataclass_params__.frozen:
        fields = {field.name: _describe(getattr(value, field.name)) for field in dataclasses.fields(kind)}
        return kind.__module__, kind.__qualname__, fields
    raise TypeError(
        f"a kernel spec is a frozen dataclass of numbers, strings, tuples and such dataclasses, got {value!r}"
    )


def _source_digest() -> str:
    # Editors leave dangling links with names such as .#file.py.
    files = sorted(path for path in KERNELS.rglob("*.py") if path.is_file())
    sources = [(path.relative_to(KERNELS).as_posix(), path.read_bytes()) for path in files]
    # The compiler's options are in dsl.py.
    return _digest(sources, Path(dsl.__file__).read_bytes())


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


_source_at_import = _source_digest()
