"""A spec as the compiler takes it. It imports no PyTorch, so a process that compiles starts quickly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keen_attn.kernels.specs import KernelSpec


@dataclass(frozen=True)
class Program:
    """Only a compilation imports the traced code."""

    spec: KernelSpec

    def build(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        from keen_attn.kernels.launch.builders import BUILDERS

        return BUILDERS[type(self.spec)](self.spec)

    def __str__(self) -> str:
        return str(self.spec)
